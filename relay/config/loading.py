"""Loads the settings and explains the invalid ones. Flags override the environment, which overrides the file."""

import difflib
import os
import pkgutil
import re
import sys
import tomllib
import unicodedata
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, get_args, get_origin

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from relay.config.model import Settings, SinkSettings
from relay.errors import ConfigError, InvalidSettings, secrets
from relay.errors.text import describe

Key = tuple[str, ...]

_PROPERTY = "RELAY_KAFKA_PROPERTY_"
_RIVALS: list[list[Key]] = [
    [("database", "url"), ("database", "url_file")],
    [("database", "password_file"), ("database", "password_command")],
    [("kafka", "properties"), ("kafka", "property_files")],
]
_PATTERN_HINTS = {
    "listen": 'write HOST:PORT, such as 127.0.0.1:9470, or "off"',
    "event_id": "write header.NAME or payload.PATH",
    "aggregate_id": "write header.NAME or payload.PATH",
    "[key]": "a sink's name has letters, digits, '.', ':', '_' or '-'",
}


def load(
    file: Path | None = None,
    flags: Mapping[Key, object] | None = None,
    *,
    sink: str | None = None,
    environment: Mapping[str, str] = os.environ,
) -> Settings:
    """Returns the settings, or raises ConfigError.

    A flag whose value is None was not given. `sink` names a sink that need not be in the file.
    """
    values = _read_file(file) if file else {}
    if sink:
        _table(values, ("sinks", sink))
    for layer in (dict(_from_environment(environment, list(_table(values, ("sinks",))))), flags or {}):
        given = {key: value for key, value in layer.items() if value is not None}
        for key in given:
            _remove_rivals(values, key)
        for key, value in given.items():
            _table(values, key[:-1])[key[-1]] = value
    try:
        settings = Settings.model_validate(values, context={"directory": file.parent if file else Path()})
    except ValidationError as error:
        raise InvalidSettings([_explain(each) for each in error.errors()]) from None
    settings._file = file
    return settings


def read_secret(path: Path, setting: str) -> str:
    try:
        return secrets.remember(path.read_text("utf-8-sig").strip())
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}", setting=setting) from None
    except UnicodeError:
        raise ConfigError(f"{path} is not UTF-8 text", setting=setting) from None


def import_callable(name: str, setting: str, directory: Path) -> Callable[..., Any]:
    for folder in (str(directory.resolve()), os.getcwd()):
        if folder not in sys.path:
            sys.path.append(folder)
    try:
        found: object = pkgutil.resolve_name(name)
    except Exception as error:
        raise ConfigError(
            f"cannot import {name!r} ({describe(error)}).",
            setting=setting,
            fix="Write it as module:function, and install the module or put it beside the settings file.",
        ) from None
    if not callable(found):
        raise ConfigError(f"{name!r} is not a function.", setting=setting, fix="Write it as module:function.")
    return found


def _read_file(file: Path) -> dict[str, Any]:
    try:
        text = file.read_text("utf-8-sig")
        return tomllib.loads(text)
    except OSError as error:
        raise ConfigError(f"cannot read the settings file {file}: {error.strerror}") from None
    except UnicodeError:
        raise ConfigError(f"{file} is not UTF-8 text.", fix="Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise ConfigError(f"{file} is not valid TOML: {error}.", fix=_syntax_hint(text, str(error))) from None


def _syntax_hint(text: str, error: str) -> str | None:
    """Guesses the fix for a TOML syntax error. It never quotes the line, which may hold a secret."""
    place = re.search(r"line (\d+), column (\d+)", error)
    line = text.split("\n")[int(place[1]) - 1] if place else ""
    found = line[int(place[2]) - 1 :][:1] if place else ""
    if not found.isascii():
        return (
            f"The character there is {unicodedata.name(found, 'not ASCII')}: type it again in a plain editor."
        )
    if line.startswith("```"):
        return "Remove the lines of backticks."
    if "\\" in line:
        return "Put a value with backslashes in single quotes."
    if re.match(r"\s*[\w.-]+\s*:", line):
        return 'Write key = "value", not key: value.'
    if re.match(r"""[^=]*=\s*(?!["'\[{])\S""", line):
        return 'Text and durations go in quotes, as in "7d"; true and false are in lower case.'
    return None


def _table(values: dict[str, Any], key: Key) -> dict[str, Any]:
    for part in key:
        values = values.setdefault(part, {})
        if not isinstance(values, dict):
            raise ConfigError(
                "this is a section.", setting=part, fix=f"Write it as [{'.'.join(key)}], with keys below it."
            )
    return values


def _remove_rivals(values: dict[str, Any], key: Key) -> None:
    """Removes the other ways of setting the same secret, so that the higher layer wins whichever way it uses."""
    for rivals in _RIVALS:
        if key[:2] not in rivals:
            continue
        for rival in rivals:
            *path, name = (*rival, *key[2:])
            table = _table(values, tuple(path))
            table.pop(name, None)
            # TOML reads an unquoted sasl.password as a table in a table.
            *outer, last = name.split(".")
            for part in outer:
                table = inner if isinstance(inner := table.get(part), dict) else {}
            table.pop(last, None)


def variable_of(key: Key) -> str:
    return re.sub(r"\W", "_", "_".join(("relay", *key))).upper()


def known_variables(settings: Settings) -> list[str]:
    sinks = (key for sink in settings.sinks for key in keys_of(SinkSettings, ("sinks", sink)))
    return [
        "RELAY_CONFIG",
        *(variable_of(key) for key, is_table in (*keys_of(Settings), *sinks) if not is_table),
    ]


def keys_of(model: type[BaseModel], prefix: Key = ()) -> Iterator[tuple[Key, bool]]:
    """Each setting under `model`, and whether it is a table of names that the user chooses."""
    for name, field in model.model_fields.items():
        key = (*prefix, field.alias or name)
        if get_origin(field.annotation) is dict:
            yield key, True
        elif section := _section_in(field.annotation):
            yield from keys_of(section, key)
        else:
            yield key, False


def _section_in(annotation: Any) -> type[BaseModel] | None:
    kinds = (annotation, *get_args(annotation))
    return next((kind for kind in kinds if isinstance(kind, type) and issubclass(kind, BaseModel)), None)


def _from_environment(environment: Mapping[str, str], sinks: list[str]) -> Iterator[tuple[Key, object]]:
    named = {variable_of(("sinks", sink, "topics")) for sink in sinks}
    for variable, value in environment.items():
        if value and variable not in named and (match := re.fullmatch(r"RELAY_SINKS_(\w+)_TOPICS", variable)):
            sinks.append(match[1].lower().replace("_", "-"))
        elif variable.startswith(_PROPERTY) and value:
            name = variable.removeprefix(_PROPERTY).lower().replace("_", ".")
            table = "property_files" if name.endswith(".file") else "properties"
            yield ("kafka", table, name.removesuffix(".file")), value
    keys = [*keys_of(Settings), *(key for sink in sinks for key in keys_of(SinkSettings, ("sinks", sink)))]
    for key, is_table in keys:
        # Templates render a value that nobody set as an empty variable.
        if not is_table and (value := environment.get(variable_of(key), "").strip()):
            yield key, value


def _explain(error: ErrorDetails) -> ConfigError:
    key = tuple(map(str, error["loc"]))
    cause, fix = error["msg"].removeprefix("Value error, "), None
    if error["type"] == "extra_forbidden":
        cause, fix = "unknown setting.", _suggestion(key)
    elif error["type"] == "string_pattern_mismatch":
        cause = _PATTERN_HINTS.get(key[-1], cause)
    elif error["type"] in ("model_type", "dict_type"):
        cause, fix = "this is a section.", f"Write it as [{'.'.join(key)}], with keys below it."
    return ConfigError(cause, setting=".".join(key) or None, fix=fix)


def _suggestion(unknown: Key) -> str:
    if unknown[0] == "kafka" and re.search(r"\.|^(sasl|ssl|security)", unknown[-1]):
        return "The clients' own properties go under [kafka.properties]."
    unknown = tuple(
        part for place, part in enumerate(unknown) if unknown[place - 1] != "children" or place < 4
    )
    sink = unknown[:2] if unknown[0] == "sinks" else ("sinks", "NAME")
    leaves = [key for key, _ in (*keys_of(Settings), *keys_of(SinkSettings, sink))]
    known = list(dict.fromkeys(key[:length] for key in leaves for length in range(1, len(key) + 1)))
    siblings = [key[-1] for key in known if key[:-1] == unknown[:-1]]
    near = [(*unknown[:-1], name) for name in difflib.get_close_matches(unknown[-1].lower(), siblings, 1)]
    near += [key for key in known if key[-1] == unknown[-1]]
    return f"Did you mean {'.'.join(near[0])}?" if near else f"Known here: {', '.join(siblings)}."
