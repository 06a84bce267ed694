"""Debezium's change events, as the JSON converter or an Avro converter writes them."""

import base64
import codecs
import hashlib
import uuid
from contextlib import suppress
from typing import Any

import msgspec

from relay.config import RegistrySettings, SinkSettings
from relay.errors import BadEvent
from relay.formats import values
from relay.formats.base import Format, WireEvent
from relay.formats.connect_types import decoder_of
from relay.formats.framing import hold_key_of, is_framed
from relay.formats.registry import FramedReader
from relay.formats.text import as_text
from relay.formats.values import Logical

_OPERATIONS = {"c": "create", "r": "read", "u": "update", "d": "delete", "t": "truncate", "m": "message"}
_MEMBERS = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode

# What stands in an update for a TOAST value that has not changed, in each type that a column can have.
_UNCHANGED = "__debezium_unavailable_value"
_UNCHANGED_BYTES = _UNCHANGED.encode()
_UNCHANGED_SCALARS = {
    _UNCHANGED,
    _UNCHANGED_BYTES,
    base64.b64encode(_UNCHANGED_BYTES).decode(),
    str(uuid.UUID(bytes=hashlib.md5(_UNCHANGED_BYTES, usedforsecurity=False).digest(), version=3)),
    f'{{"{_UNCHANGED}":"{_UNCHANGED}"}}',
}


class Debezium(Format):
    """The payload is the row after the change. A delete is a tombstone, and an unchanged TOAST value is left out."""

    key_has_payload_names = True

    def configure(self, registry: RegistrySettings, sink: SinkSettings | None) -> None:
        self._framed = FramedReader(registry) if registry.url else None
        self._keeps_types, self._decodes_keys = bool(sink and sink.upsert), not sink or sink.decode_keys

    def decode(self, event: WireEvent, key: bytes | None) -> None:
        if key and is_framed(key):
            event.hold_key = hold_key_of(key)
            if self._framed and self._decodes_keys:
                self._framed.read_key(event, key)
        elif key and self._decodes_keys:
            with suppress(ValueError, RecursionError):  # the string converter's, which stays as it is
                event.typed_key = _from_json(key)
                event.aggregate_id = as_text(values.key_text(event.typed_key))
        change = None if event.raw is None else self._read(event.raw)
        if change is None:
            event.raw = None
        else:
            self._unwrap(event, change)

    def correction(self, original: bytes | None, payload: bytes) -> bytes:
        self.decode(WireEvent("", raw=(payload := payload.removeprefix(codecs.BOM_UTF8))), None)
        return payload

    def _read(self, value: bytes) -> Any:
        if not is_framed(value):
            return _from_json(value)
        if not self._framed:
            raise BadEvent("the value begins as a schema registry's records do. Set registry.url")
        return self._framed.read(value, only="AVRO")

    def _unwrap(self, event: WireEvent, change: Any) -> None:
        operation = _OPERATIONS.get(str(change.get("op"))) if isinstance(change, dict) else None
        if operation is None:
            raise BadEvent(
                "the value is not a Debezium change event. If the connector unwraps its events, "
                'set format = "connect" or "registry"'
            )
        event.type = event.type or operation
        if isinstance(source := change.get("source"), dict):
            event.aggregate_type = event.aggregate_type or as_text(values.text_of(source.get("table")))
            if isinstance(millis := source.get("ts_ms"), int):
                event.headers.setdefault("occurredAt", str(values.timestamp(millis, values.MILLIS).json))
        if operation == "delete":
            event.raw = None
            # With a key, the rest of `before` may be mere zeros. Without one, the table must log the whole row.
            if event.typed_key is None:
                event.typed_key = change.get("before")
        elif isinstance(row := change.get("after"), dict):
            values.set_payload(event, _without_unchanged(row, operation), keep_types=self._keeps_types)
        else:
            raise BadEvent(
                f"the change is a {operation}, which has no row. Do what it calls for, and discard it"
            )


def _from_json(text: bytes) -> Any:
    """What the JSON converter wrote, decoded by its schema if it has one."""
    if text.lstrip().startswith(b"{") and (members := _MEMBERS(text)).keys() == {"schema", "payload"}:
        decode, value = decoder_of(bytes(members["schema"])), values.loads(members["payload"])
        return decode(value) if decode else value
    return values.loads(text)


def _without_unchanged(row: dict[str, Any], operation: str) -> dict[str, Any]:
    unchanged = [name for name, value in row.items() if _is_unchanged(value)]
    if unchanged and operation != "update":
        raise BadEvent(
            f"the row's key has changed, and the event lacks its large value of {', '.join(unchanged)}. Retry it with "
            "the whole change event and that value in it, and give the source table REPLICA IDENTITY FULL"
        )
    return {name: value for name, value in row.items() if name not in unchanged} if unchanged else row


def _is_unchanged(value: Any) -> bool:
    if isinstance(value, list):
        if len(value) == 1:
            return _is_unchanged(value[0])
        return len(value) == len(_UNCHANGED) and list(_UNCHANGED_BYTES) == [
            item.number if isinstance(item, Logical) else item for item in value
        ]
    if isinstance(value, Logical):
        value = value.text
    return (
        value in _UNCHANGED_SCALARS if isinstance(value, str | bytes) else value == {_UNCHANGED: _UNCHANGED}
    )
