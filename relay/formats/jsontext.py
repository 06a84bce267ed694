"""Checks JSON and takes it apart as text, so that numbers keep every digit."""

import json
import re

from relay.errors import BadEvent
from relay.formats.framing import is_framed

# Checks the grammar without building numbers, of which Python refuses some that PostgreSQL takes.
SCANNER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=int)
_PUNCTUATION = re.compile(r"[\s:,]*")
_NUL_ESCAPE = re.compile(rb"(?<!\\)(\\\\)*\\u0000")


def members(text: str) -> dict[str, str]:
    """The text of each member of a JSON object; none for any other JSON value. Raises ValueError."""
    if not isinstance(SCANNER.decode(text), dict):
        return {}
    found, position = {}, text.index("{") + 1
    while text[position := _skip(text, position)] != "}":
        name, position = SCANNER.raw_decode(text, position)
        start = _skip(text, position)
        _, position = SCANNER.raw_decode(text, start)
        found[name] = text[start:position]
    return found


def _skip(text: str, position: int) -> int:
    match = _PUNCTUATION.match(text, position)
    return match.end() if match else position


def scalar(text: str) -> str | None:
    """A JSON string's content, or the text of any other JSON value but null."""
    return None if text == "null" else json.loads(text) if text.startswith('"') else text


def check_jsonb(raw: bytes) -> None:
    """Raises BadEvent only for what PostgreSQL is sure to refuse."""
    try:
        SCANNER.decode(raw.decode())
    except ValueError as error:
        raise not_json(error, raw) from None
    except RecursionError:
        return
    if _NUL_ESCAPE.search(raw):
        raise BadEvent('the value holds \\u0000, which jsonb cannot store. format = "bytes" can')


def not_json(error: BaseException, raw: bytes | None) -> BadEvent:
    if raw and is_framed(raw):
        return BadEvent(
            "the value is not JSON: it begins as a schema registry's records do. "
            'Set format = "registry" and registry.url'
        )
    return BadEvent(f'the value is not JSON ({error}). For other content, set format = "bytes"')


def field(raw: bytes, path: list[str]) -> str | None:
    """The value at a path in a JSON document, as text. None if it is null or absent."""
    text = raw.decode("utf-8-sig")
    for name in path:
        text = (_elements(text) if text.lstrip().startswith("[") else members(text)).get(name, "null")
    return scalar(text)


def _elements(text: str) -> dict[str, str]:
    """The text of each element of a JSON array, by its number."""
    found, position = {}, text.index("[") + 1
    for number in range(len(SCANNER.decode(text))):
        start = _skip(text, position)
        _, position = SCANNER.raw_decode(text, start)
        found[str(number)] = text[start:position]
    return found
