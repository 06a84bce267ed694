"""Envelopes around a payload. They are cut off as text, so numbers reach PostgreSQL with every digit."""

import base64
import json
import re

from relay.errors import BadEvent
from relay.event import TRACE_HEADERS

# Checks the grammar without building numbers, of which Python refuses some that PostgreSQL takes.
_SCANNER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=int)
_PUNCTUATION = re.compile(r"[\s:,]*")
_NUL_ESCAPE = re.compile(rb"(?<!\\)(\\\\)*\\u0000")


def check_jsonb(raw: bytes) -> None:
    """Raises BadEvent only for what PostgreSQL is sure to refuse."""
    try:
        _SCANNER.decode(raw.decode())
    except ValueError as error:
        raise not_json(error) from None
    except RecursionError:
        return
    if _NUL_ESCAPE.search(raw):
        raise BadEvent('the value holds \\u0000, which jsonb cannot store. format = "bytes" can')


def not_json(error: BaseException) -> BadEvent:
    return BadEvent(f'the value is not JSON ({error}). For other content, set format = "bytes"')


def members(text: str) -> dict[str, str]:
    """The text of each member of a JSON object; none for any other JSON value. Raises ValueError."""
    if not isinstance(_SCANNER.decode(text), dict):
        return {}
    found, position = {}, text.index("{") + 1
    while text[position := _skip(text, position)] != "}":
        name, position = _SCANNER.raw_decode(text, position)
        start = _skip(text, position)
        _, position = _SCANNER.raw_decode(text, start)
        found[name] = text[start:position]
    return found


def _skip(text: str, position: int) -> int:
    match = _PUNCTUATION.match(text, position)
    return match.end() if match else position


def scalar(text: str) -> str | None:
    """A JSON string's content, or the text of any other JSON value but null."""
    return None if text == "null" else json.loads(text) if text.startswith('"') else text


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
    envelope = members(text)
    content = scalar(envelope["payload"] if envelope.keys() == {"schema", "payload"} else text)
    return None if content is None else content.encode()


def from_cloudevent(raw: bytes) -> tuple[dict[str, str | None], bytes]:
    """A structured CloudEvent as the headers and the value of its binary form."""
    attributes = members(raw.decode())
    if not {"id", "source"} <= attributes.keys():
        raise ValueError("a CloudEvent needs an id and a source")
    # An event without data is not a tombstone.
    data = attributes.pop("data", "null").encode()
    if encoded := scalar(attributes.pop("data_base64", "null")):
        data = base64.b64decode(encoded, validate=True)
    content_type = scalar(attributes.pop("datacontenttype", '"application/json"'))
    headers = {
        name if name in TRACE_HEADERS else f"ce_{name}": scalar(text) for name, text in attributes.items()
    }
    return {**headers, "content-type": content_type}, data
