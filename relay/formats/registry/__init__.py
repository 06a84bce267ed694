"""Records whose schemas are in a registry with Confluent's API: Avro, Protobuf and JSON Schema.

Only `client` and the codecs need the [registry] extra, and they are loaded when a registry is first used.
"""

import re
from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from typing import Any

from relay.config import OutboxSettings, RegistrySettings, SinkSettings
from relay.errors import BadEvent, ConfigError
from relay.formats import cloudevents, values
from relay.formats.base import Format, MustWait, OutboxRow, WireEvent
from relay.formats.framing import FRAME_BYTES, hold_key_of, is_framed, schema_id_of
from relay.formats.registry.codec import Codec, Misfit
from relay.formats.registry.schemas import Subject, UnusableSchema, schemas_of
from relay.formats.text import as_text
from relay.postgres.catalog import Column

_LONG_KEY_BYTES = 8  # as Java's LongSerializer writes, which can look framed
_SUBJECT_FIELDS = ("topic", "aggregate_type", "event_type")


class FramedReader:
    """Decodes keys and values by the schema id that each begins with. Raises SchemaNeeded for a new id."""

    def __init__(self, settings: RegistrySettings) -> None:
        self._schemas = schemas_of(settings)

    def codec_of(self, framed: bytes) -> Codec:
        try:
            return self._schemas.get(schema_id_of(framed))
        except UnusableSchema as error:
            raise BadEvent(str(error)) from None

    def read(self, framed: bytes, only: str | None = None) -> Any:
        codec = self.codec_of(framed)
        if only and codec.kind != only:
            raise BadEvent(f"schema {codec.id} is {codec.kind}, and this format reads only {only}")
        try:
            return codec.read(framed)
        except Misfit as misfit:
            raise BadEvent(misfit.explain("payload", codec.id)) from None

    def read_key(self, event: WireEvent, key: bytes) -> None:
        try:
            event.typed_key = self.read(key)
        except BadEvent as error:
            raise BadEvent(
                f"the key cannot be read: {error}. If the keys have no schema, set decode_keys = false"
            ) from None
        event.aggregate_id = as_text(values.key_text(event.typed_key))


class Registered(Format):
    """Writes a JSON payload by its subject's latest schema, and reads any record back as JSON."""

    key_writer = "a schema registry's serializer"

    def configure(self, registry: RegistrySettings, sink: SinkSettings | None) -> None:
        self._schemas, self._framed = schemas_of(registry), FramedReader(registry)
        self._keeps_types, self._decodes_keys = bool(sink and sink.upsert), not sink or sink.decode_keys

    def prepare(self, settings: OutboxSettings, outbox: str, columns: Mapping[str, Column]) -> None:
        self._subject_of = lru_cache(maxsize=4096)(subject_template(settings, columns))
        self._takes_bytes = "payload" in columns and columns["payload"].type == "bytea"

    def encode_row(self, row: OutboxRow) -> bytes | None:
        payload = row.payload
        if payload is None:
            return None
        subject = self._subject_of(row.topic, row.aggregate_type, row.event_type)
        codec = self._codec_of(subject)
        if codec.is_bytes and self._takes_bytes:
            return codec.frame + payload
        try:
            return codec.write(payload, row.event_type)
        except Misfit as misfit:
            self._schemas.confirm_latest(subject, codec)
            raise BadEvent(misfit.explain("payload", codec.id, subject.name)) from None

    def key_for_topic(self, key: bytes, topic: bytes) -> bytes:
        """A key keeps its subject's oldest schema: another id would change its hash, and so its partition."""
        subject = Subject(f"{topic.decode()}-key", oldest=True)
        codec = self._codec_of(subject)
        if codec.is_bytes:
            return codec.frame + key
        try:
            forms = [values.dumps(key.decode()), key]
        except UnicodeDecodeError:
            raise BadEvent(
                f"the aggregate id is not text, so it does not fit subject {subject.name}"
            ) from None
        if codec.only_field:
            forms = [b"{%s:%s}" % (values.dumps(codec.only_field), form) for form in forms] + [key]
        misfits = []
        for form in forms:
            try:
                return codec.write(form, None)
            except Misfit as misfit:
                misfits.append(misfit)
        raise BadEvent(misfits[-1 if key.startswith(b"{") else 0].explain("key", codec.id, subject.name))

    def decode(self, event: WireEvent, key: bytes | None) -> None:
        if key and is_framed(key):
            event.hold_key = hold_key_of(key)
            if self._decodes_keys:
                self._framed.read_key(event, key)
        if event.raw is None:
            return
        if not is_framed(event.raw):
            raise BadEvent(
                'the value does not begin with a zero byte and a schema\'s id. For JSON, set format = "json"'
            )
        values.set_payload(event, self._framed.read(event.raw), keep_types=self._keeps_types)
        if not event.as_json:
            cloudevents.decode_binary(event, as_bytes=False)

    def correction(self, original: bytes | None, payload: bytes) -> bytes:
        """JSON is written with the schema of the record that it replaces."""
        if is_framed(payload):
            self._framed.read(payload)
            return payload
        if not (original and is_framed(original)):
            raise BadEvent("the record names no schema, so give a value as a registry's serializer writes it")
        codec = self._framed.codec_of(original)
        try:
            return codec.write(payload, codec.message_in(original[FRAME_BYTES:]))
        except Misfit as misfit:
            raise BadEvent(misfit.explain("payload", codec.id)) from None

    def recognises_key(self, key: bytes) -> bool:
        return is_framed(key) and len(key) != _LONG_KEY_BYTES

    def _codec_of(self, subject: Subject) -> Codec:
        try:
            return self._schemas.get(subject)
        except UnusableSchema as error:
            raise MustWait(str(error)) from None


def subject_template(settings: OutboxSettings, columns: Mapping[str, Column]) -> Callable[..., Subject]:
    """A function from a row's topic, aggregate type and event type to its subject. May raise ConfigError."""
    known = {name: name for name in _SUBJECT_FIELDS if name == "topic" or name in columns}
    known = {columns[name].name: name for name in known if name in columns} | known
    pieces = re.split(r"\{([^{}]*)\}", settings.subject)
    if unknown := [name for name in pieces[1::2] if name not in known]:
        raise ConfigError(
            f"there is no field {{{unknown[0]}}}.",
            setting="outbox.subject",
            fix="There are: " + ", ".join(f"{{{name}}}" for name in known) + ".",
        )
    pieces[1::2] = [known[name] for name in pieces[1::2]]
    return partial(_subject, pieces)


def _subject(pieces: list[str], *fields: bytes | None) -> Subject:
    given, parts = dict(zip(_SUBJECT_FIELDS, fields, strict=True)), pieces.copy()
    if missing := [name for name in pieces[1::2] if not given[name]]:
        raise BadEvent(f"the row has no {missing[0]}, which outbox.subject needs")
    parts[1::2] = [(given[name] or b"").decode(errors="replace") for name in pieces[1::2]]
    return Subject("".join(parts))
