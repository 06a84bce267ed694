"""Envelopes around a payload. They are cut off as text, so numbers reach PostgreSQL with every digit."""

import base64
import re

from relay.errors import BadEvent
from relay.event import TRACE_HEADERS
from relay.formats.jsontext import SCANNER, members, scalar

_JSON_TYPE = re.compile(r"[^;]*[/+]json\s*(;|$)", re.IGNORECASE)
_NUL_ESCAPE = re.compile(rb"(?<!\\)(\\\\)*\\u0000")


def check_jsonb(raw: bytes) -> None:
    """Raises BadEvent only for what PostgreSQL is sure to refuse."""
    try:
        SCANNER.decode(raw.decode())
    except ValueError as error:
        raise not_json(error) from None
    except RecursionError:
        return
    if _NUL_ESCAPE.search(raw):
        raise BadEvent('the value holds \\u0000, which jsonb cannot store. format = "bytes" can')


def not_json(error: BaseException) -> BadEvent:
    return BadEvent(f'the value is not JSON ({error}). For other content, set format = "bytes"')


def field(raw: bytes, path: list[str]) -> str | None:
    text = raw.decode()
    for name in path:
        text = members(text).get(name, "null")
    return scalar(text)


def from_connect(raw: bytes | None) -> bytes | None:
    """What Kafka Connect's JSON converter was given. Debezium gives it a JSON payload as a string."""
    if raw is None:
        return None
    text = raw.decode().strip()
    if not text.startswith('"'):
        envelope = members(text)
        if envelope.keys() == {"schema", "payload"} and _is_schema(envelope["schema"]):
            text = envelope["payload"]
    content = scalar(text)
    return None if content is None else content.encode()


def _is_schema(text: str) -> bool:
    """Without schemas, an expanded payload may have members of the envelope's names."""
    return text == "null" or {"type", "optional"} <= members(text).keys()


def from_cloudevent(raw: bytes, *, as_bytes: bool) -> tuple[dict[str, str | None], bytes]:
    """A structured CloudEvent as the headers and the value of its binary form."""
    attributes = members(raw.decode())
    if not all(scalar(attributes.get(name, "null")) for name in ("id", "source")):
        raise BadEvent("a structured CloudEvent is one JSON object with an id and a source, and this is not")
    content_type = scalar(attributes.pop("datacontenttype", "null")) or "application/json"
    data = attributes.pop("data", None)
    if data and as_bytes and not _JSON_TYPE.match(content_type):
        data = scalar(data)
    value = (data or "").encode()
    if encoded := scalar(attributes.pop("data_base64", "null")):
        try:
            value = base64.b64decode(encoded, validate=True)
        except ValueError:
            raise BadEvent("the CloudEvent's data_base64 is not Base64") from None
    headers = {
        name if name in TRACE_HEADERS else f"ce_{name}": scalar(text) for name, text in attributes.items()
    }
    return {**headers, "content-type": content_type}, value
