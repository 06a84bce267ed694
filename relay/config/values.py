"""The kinds of value that settings take."""

import re
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo

_UNITS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
_DURATION = re.compile(r"(\d+(?:\.\d+)?) ?(ms|[smhdw])?")
_TOPIC = re.compile(r"[A-Za-z0-9._-]{1,249}")

TOPIC_RULE = "a topic name has 1 to 249 ASCII letters, digits, '.', '_' or '-'"


def is_legal_topic(name: str) -> bool:
    return bool(_TOPIC.fullmatch(name)) and name not in (".", "..")


def parse_duration(value: object) -> float:
    """Seconds, from a number of them or from a number with a unit."""
    match = _DURATION.fullmatch(str(value).strip())
    if not match:
        raise ValueError("write a number and a unit (ms, s, m, h, d or w), such as 30s or 7d")
    return float(match[1]) * _UNITS[match[2] or "s"]


def parse_retention(value: object) -> float:
    # A bare 7 is far more likely to mean days than seconds, and guessing would delete data.
    if not str(value).strip()[-1:].isalpha():
        raise ValueError("write the unit too, such as 7d or 12h")
    return parse_duration(value)


def _split(value: object) -> object:
    return [part.strip() for part in value.split(",") if part.strip()] if isinstance(value, str) else value


def _join(value: object) -> object:
    parts = _split(value)
    return ",".join(map(str, parts)) if isinstance(parts, list) else value


def _text(value: object) -> object:
    if isinstance(value, bool):
        return str(value).lower()
    return str(value) if isinstance(value, int | float) else value


def _topic(name: str) -> str:
    if not is_legal_topic(name):
        raise ValueError(f"{name!r} is not allowed: {TOPIC_RULE}")
    return name


def _beside_settings_file(path: Path, info: ValidationInfo) -> Path:
    directory: Path = (info.context or {}).get("directory", Path())
    return directory / path


Duration = Annotated[float, BeforeValidator(parse_duration), Field(ge=0)]
Timeout = Annotated[float, BeforeValidator(parse_duration), Field(ge=1, le=86400)]
Retention = Annotated[float, BeforeValidator(parse_retention), Field(gt=0)]
Names = Annotated[list[str], BeforeValidator(_split)]
Topics = Annotated[list[Annotated[str, AfterValidator(_topic)]], BeforeValidator(_split)]
Addresses = Annotated[str, BeforeValidator(_join)]
Text = Annotated[str, BeforeValidator(_text)]
Texts = Annotated[list[Text], BeforeValidator(lambda value: value if isinstance(value, list) else [value])]
File = Annotated[Path, AfterValidator(_beside_settings_file)]
