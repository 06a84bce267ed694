"""Decoded values: JSON's, and also bytes, decimals and logical types such as times.

`dumps` writes them as a handler gets them. An upsert takes them as they are, since its column's type says which form
it needs.
"""

import math
import struct
from contextlib import suppress
from datetime import date
from decimal import Decimal
from typing import Any

import msgspec

from relay.errors import BadEvent
from relay.formats import jsontext
from relay.formats.base import WireEvent

MILLIS, MICROS, NANOS = 10**3, 10**6, 10**9

_DAY = 86_400
_DAYS_BEFORE_1970, _DAYS_IN_400_YEARS = 719_162, 146_097
_LARGEST_SCALE = 16_383  # PostgreSQL's


class Logical:
    """A value of a logical type: its JSON, and PostgreSQL's input for each kind of column that needs another form."""

    __slots__ = ("json", "number", "other", "text")

    def __init__(
        self, json: object, *, number: int | None = None, text: str | None = None, other: str | None = None
    ) -> None:
        self.json, self.number, self.text, self.other = json, number, text, other


# A fraction stays its text, so that it keeps every digit.
loads = msgspec.json.Decoder(float_hook=msgspec.Raw).decode
loads_decimals = msgspec.json.Decoder(float_hook=Decimal).decode
dumps = msgspec.json.Encoder(enc_hook=lambda logical: logical.json, decimal_format="number").encode


def set_payload(event: WireEvent, value: Any, *, keep_types: bool) -> None:
    """Makes a decoded value the event's payload. Bytes stay as they are, and count as JSON if they are that."""
    if isinstance(value, bytes):
        event.raw = event.typed = value
        try:
            jsontext.check_jsonb(value)
        except BadEvent:
            event.as_json, event._payload = dumps(value), value
    else:
        event.raw, event.typed = dumps(value), value if keep_types else None


def only_member(key: Any) -> Any:
    """What stands for a key: its member, if it is a struct of one."""
    return next(iter(key.values())) if isinstance(key, dict) and len(key) == 1 else key


def key_text(key: Any) -> str | None:
    """A decoded key as an aggregate id."""
    return text_of(only_member(key))


def text_of(value: Any) -> str | None:
    """A string as it is, None for a null, and the JSON of anything else."""
    return value if isinstance(value, str) else jsontext.scalar(dumps(value).decode())


def decimal(unscaled: bytes, scale: int) -> Decimal:
    if abs(scale) > _LARGEST_SCALE:
        raise BadEvent(f"a decimal has the scale {scale:,}, and the limit is {_LARGEST_SCALE:,}")
    return Decimal(f"{int.from_bytes(unscaled, signed=True)}E{-scale}")


def double(value: float) -> float | str:
    """JSON has no number for NaN or infinity, so those become the strings that PostgreSQL reads."""
    if math.isfinite(value):
        return value
    return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"


def single(value: float) -> float | str:
    """A 32-bit float with the digits that it was written with: 0.1, not 0.10000000149."""
    for digits in (6, 7, 8):
        short = float(f"{value:.{digits}g}")
        with suppress(OverflowError):
            if struct.pack("f", short) == struct.pack("f", value):
                return double(short)
    return double(value)


def day(days: int) -> Logical:
    """From days since 1970."""
    return on_calendar(*_year_and_rest(days), days)


def time_of_day(count: int, per_second: int) -> Logical:
    """From the time since midnight."""
    text = _clock(*divmod(count, per_second), per_second)
    return Logical(text, number=count, other=text)


def timestamp(count: int, per_second: int, zone: str = "Z") -> Logical:
    """From the time since 1970."""
    seconds, fraction = divmod(count, per_second)
    days, seconds = divmod(seconds, _DAY)
    year, rest = _year_and_rest(days)
    return on_calendar(year, f"{rest}T{_clock(seconds, fraction, per_second)}{zone}", count)


def infinity(is_future: bool, count: int) -> Logical:
    text = "infinity" if is_future else "-infinity"
    return Logical(text, number=count, other=text)


def duration(count: int, per_second: int) -> Logical:
    """In ISO 8601, where each part has its own sign."""
    sign, (seconds, fraction) = "-" * (count < 0), divmod(abs(count), per_second)
    minutes, seconds = divmod(seconds, 60)
    hours, minutes = divmod(minutes, 60)
    text = f"PT{sign}{hours}H{sign}{minutes}M{sign}{seconds}{_fraction(fraction, per_second)}S"
    return Logical(text, number=count, other=text)


def on_calendar(year: int, rest: str, count: int | None = None) -> Logical:
    """RFC 3339 has only the years 0 to 9999. ISO 8601 gives the others a sign, and PostgreSQL has BC."""
    if 0 < year <= 9999:
        text = f"{year:04}{rest}"
        return Logical(text, number=count, other=text)
    for_postgres = f"{year}{rest}" if year > 0 else f"{1 - year:04}{rest} BC"
    return Logical(f"{year:+05}{rest}" if year else f"0000{rest}", number=count, other=for_postgres)


def _year_and_rest(days: int) -> tuple[int, str]:
    """Python's dates end in 9999, but the calendar repeats every 400 years."""
    cycles, days = divmod(days + _DAYS_BEFORE_1970, _DAYS_IN_400_YEARS)
    found = date.fromordinal(days + 1)
    return found.year + 400 * cycles, found.isoformat()[4:]


def _clock(seconds: int, fraction: int, per_second: int) -> str:
    return f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}{_fraction(fraction, per_second)}"


def _fraction(fraction: int, per_second: int) -> str:
    """Three, six or nine digits, or none."""
    digits = str(per_second + fraction)[1:].removesuffix("000").removesuffix("000").removesuffix("000")
    return digits and f".{digits}"
