"""Fetches schemas with Confluent's client. It only reads: the relay registers nothing."""

import logging
import subprocess
from collections.abc import Callable

from confluent_kafka.schema_registry import Schema, SchemaRegistryClient, SchemaRegistryError

from relay.config import RegistrySettings, read_secret
from relay.errors import ConfigError, RegistryUnavailable
from relay.errors.dropped import DroppedClients
from relay.errors.text import describe
from relay.formats.registry.avro import AvroCodec
from relay.formats.registry.codec import Codec, SchemaText
from relay.formats.registry.json_schema import JsonSchemaCodec
from relay.formats.registry.protobuf import ProtobufCodec
from relay.formats.registry.schemas import Request, Subject, UnusableSchema

_CODECS: dict[str, Callable[[SchemaText], Codec]] = {
    "AVRO": AvroCodec,
    "PROTOBUF": ProtobufCodec,
    "JSON": JsonSchemaCodec,
}
# No such subject, version or schema. A 404 with another code comes from a wrong URL or a proxy.
_NOT_FOUND = (40401, 40402, 40403)
_BAD_REQUEST = (400, 414, 422)
# Has a Protobuf schema sent as a descriptor, by a registry that can.
_SERIALIZED = "serialized"

logging.getLogger("httpx2").setLevel(logging.WARNING)  # or it logs each request


class RegistryClient:
    """Turns a request into a codec. After a failure it is built again, and reads its files afresh."""

    def __init__(self, settings: RegistrySettings) -> None:
        self._settings = settings
        self._client: SchemaRegistryClient | None = self._build()
        self._codecs: dict[int, Codec] = {}
        self._dropped = DroppedClients()

    def codec(self, request: Request) -> Codec:
        """Raises UnusableSchema or RegistryUnavailable."""
        self._dropped.free()
        try:
            client = self._client = self._client or self._build()
            schema_id = _id_of(client, request) if isinstance(request, Subject) else request
            if schema_id in self._codecs:
                return self._codecs[schema_id]
            schema = client.get_schema(schema_id, fmt=_SERIALIZED)
            references = _references(client, schema, {}, set())
        except Exception as error:  # the client's errors share no base class
            raise self._failure(request, error) from None
        text = SchemaText(schema_id, schema.schema_type or "AVRO", schema.schema_str or "", references)
        try:
            self._codecs[schema_id] = _CODECS[text.kind](text)
        except (OSError, subprocess.TimeoutExpired) as error:
            raise RegistryUnavailable(
                f"schema {schema_id} of the schema registry could not be compiled here: {error}"
            ) from None
        except Exception as error:
            raise UnusableSchema(
                f"the schema registry's {text.kind} schema {schema_id} cannot be used: {describe(error)}"
            ) from None
        return self._codecs[schema_id]

    def _failure(self, request: Request, error: Exception) -> Exception:
        name = f"subject {request.name[:300]}" if isinstance(request, Subject) else f"schema {request}"
        if not isinstance(error, SchemaRegistryError):
            cause = describe(error)
        elif error.error_code in _NOT_FOUND:
            fix = "Register a schema under it" if isinstance(request, Subject) else "Check registry.url"
            return UnusableSchema(f"the schema registry has no {name}, or lacks one that it refers to. {fix}")
        elif error.http_status_code in _BAD_REQUEST and error.error_code not in (None, error.UNKNOWN):
            return UnusableSchema(f"the schema registry refuses to look for {name}: {describe(error)}")
        else:
            hints = {401: "registry.username and its password", 403: "the user's rights", 404: "registry.url"}
            hint = hints.get(error.http_status_code)
            cause = f"HTTP status {error.http_status_code}" + (f". Check {hint}" if hint else "")
        if client := self._client:
            self._client = None
            self._dropped.add(client)
        return RegistryUnavailable(f"the schema registry did not give {name}: {cause}")

    def _build(self) -> SchemaRegistryClient:
        own = self._settings
        files = {"ca": own.ca_file, "certificate": own.certificate_file, "key": own.key_file}
        properties: dict[str, object] = {"url": own.url, "timeout": own.timeout, "max.retries": 0}
        properties |= {f"ssl.{name}.location": str(path) for name, path in files.items() if path}
        if own.username:
            password = read_secret(own.password_file, "registry.password_file") if own.password_file else ""
            properties["basic.auth.user.info"] = f"{own.username}:{password}"
        try:
            return SchemaRegistryClient(properties)
        except OSError as error:
            given = ", ".join(f"registry.{name}_file" for name, path in files.items() if path)
            raise ConfigError(
                f"{given} cannot be loaded: {describe(error)}.", fix="Name PEM files."
            ) from None


def _id_of(client: SchemaRegistryClient, subject: Subject) -> int:
    version = min(client.get_versions(subject.name)) if subject.oldest else None
    return int(client.get_version(subject.name, version or "latest").schema_id or 0)


def _references(
    client: SchemaRegistryClient, schema: Schema, found: dict[str, str], visited: set[str]
) -> dict[str, str]:
    for reference in schema.references or ():
        if (name := reference.name or "") not in visited:
            visited.add(name)
            other = client.get_version(
                reference.subject or "", reference.version or "latest", True, _SERIALIZED
            )
            _references(client, other.schema, found, visited)
            found[name] = other.schema.schema_str or ""
    return found
