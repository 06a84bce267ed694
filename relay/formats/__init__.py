"""Wire formats: how an event is written to a Kafka record, and read from one.

To add a format, write a module here with a subclass of `Format`, and list it in `relay/config/formats.py`.
"""

import pkgutil
from contextlib import suppress
from functools import cache

from relay.config.formats import FORMATS, KEY_FORMATS
from relay.formats.base import Converter, Format, MustWait, RecordHeaders, SchemaNeeded, WireEvent
from relay.formats.cloudevents import ENVELOPE_HEADERS, fill_id_and_type

__all__ = [
    "ENVELOPE_HEADERS",
    "Converter",
    "Format",
    "MustWait",
    "RecordHeaders",
    "SchemaNeeded",
    "WireEvent",
    "fill_id_and_type",
    "format_of_key",
    "load_format",
    "unwrap_key",
]


def load_format(name: str) -> Format:
    """A new instance of the format that a setting names."""
    entry = FORMATS[name]
    implementation: type[Format] = pkgutil.resolve_name(f"{__name__}.{entry.implementation}")
    return implementation(name, is_json=entry.is_json, has_types=entry.has_types)


def format_of_key(key: bytes) -> Format | None:
    """The format that seems to have written a record's key. None for a bare aggregate id."""
    return next((each for each in _key_formats() if each.recognises_key(key)), None)


def unwrap_key(key: bytes | None) -> bytes | None:
    """The aggregate id in a key whose format is not known. A key that no format can decode is returned as it is."""
    if key:
        for each in _key_formats():
            with suppress(ValueError, RecursionError):
                return each.decode_key(key)
    return key


@cache
def _key_formats() -> list[Format]:
    return [each for each in map(load_format, KEY_FORMATS) if not each.is_plain]
