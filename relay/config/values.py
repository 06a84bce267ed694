"""The kinds of value that settings take."""

import re
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo

from relay.config.patterns import is_pattern, pattern_problem

# A capital M is left out: it could mean minutes or months.
_UNITS = {
    name: seconds
    for seconds, names in [
        (0.001, "ms millisecond milliseconds"),
        (1, "s S sec secs second seconds"),
        (60, "m min mins minute minutes"),
        (3600, "h H hr hrs hour hours"),
        (86400, "d D day days"),
        (604800, "w W week weeks"),
    ]
    for name in names.split()
}
_AMOUNT = r"(\d{1,12}(?:\.\d+)?)\s*([A-Za-z]+)\s*"
_TOPIC = re.compile(r"[A-Za-z0-9._-]{1,249}")

TOPIC_RULE = "a topic name has 1 to 249 ASCII letters, digits, '.', '_' or '-'"


def is_legal_topic(name: str) -> bool:
    return bool(_TOPIC.fullmatch(name)) and name not in (".", "..")


def parse_duration(value: object) -> float:
    """Seconds, from a number of them or from numbers with units, such as 1h30m or 7 days."""
    text = re.sub(r"^[\d.]+$", r"\g<0>s", str(value).strip())
    amounts = [(number, unit.lower() if unit[1:] else unit) for number, unit in re.findall(_AMOUNT, text)]
    if not re.fullmatch(f"({_AMOUNT})+", text) or any(unit not in _UNITS for _, unit in amounts):
        raise ValueError("write a number and a unit (ms, s, m, h, d or w), such as 30s or 7d")
    return sum(float(number) * _UNITS[unit] for number, unit in amounts)


def parse_retention(value: object) -> float:
    # A bare 7 is far more likely to mean days than seconds, and guessing would delete data.
    if not str(value).strip()[-1:].isalpha():
        raise ValueError("write the unit too, such as 7d or 12h")
    return parse_duration(value)


def keyword(pattern: str) -> BeforeValidator:
    """Accepts `pattern` in any letter case at the start of a text. The rest is the user's, and stays."""

    def lower(value: object) -> object:
        if not isinstance(text := _text(value), str):
            return text
        return re.sub(f"^{pattern}", lambda match: match[0].lower(), text, flags=re.IGNORECASE)

    return BeforeValidator(lower)


def _split(value: object) -> object:
    return [part.strip() for part in value.split(",") if part.strip()] if isinstance(value, str) else value


def _join(value: object) -> object:
    parts = _split(value)
    return ",".join(map(str, parts)) if isinstance(parts, list) else value


def _text(value: object) -> object:
    if isinstance(value, bool):
        return str(value).lower()
    return str(value) if isinstance(value, int | float) else value


def topic_or_pattern(entry: str) -> str:
    """Returns an entry of a sink's `topics`, or raises ValueError."""
    if problem := pattern_problem(entry):
        raise ValueError(f"{entry!r} is not allowed: {problem}")
    if not (is_pattern(entry) or is_legal_topic(entry)):
        raise ValueError(f"{entry!r} is not allowed: {TOPIC_RULE}")
    return entry


def _without_wildcard(path: str) -> str:
    if not path.startswith("header.") and re.search(r"(^|\.)\*(\.|$)|\[\*\](\.|$)", path):
        raise ValueError(
            "a path leads to one value, and has no wildcard. Pick an element by its number, as in items.0.sku, "
            "or give each element a row with an upsert's children"
        )
    return path


def _beside_settings_file(path: Path, info: ValidationInfo) -> Path:
    directory: Path = (info.context or {}).get("directory", Path())
    return directory / path


Duration = Annotated[float, BeforeValidator(parse_duration), Field(ge=0)]
Timeout = Annotated[float, BeforeValidator(parse_duration), Field(ge=1, le=86400)]
Retention = Annotated[float, BeforeValidator(parse_retention), Field(gt=0)]
Names = Annotated[list[str], BeforeValidator(_split)]
Topics = Annotated[list[Annotated[str, AfterValidator(topic_or_pattern)]], BeforeValidator(_split)]
NO_WILDCARD = AfterValidator(_without_wildcard)
JsonPath = Annotated[str, NO_WILDCARD]
Addresses = Annotated[str, BeforeValidator(_join)]
Text = Annotated[str, BeforeValidator(_text)]
Texts = Annotated[list[Text], BeforeValidator(lambda value: value if isinstance(value, list) else [value])]
File = Annotated[Path, AfterValidator(_beside_settings_file)]
