"""Describes the API, commands and settings of whichever `relay` package is imported.

Each description is {name: fact}, so a compatible version has all of the released one's items.
As a command, prints them as JSON.
"""

import importlib
import inspect
import json
from typing import Literal, get_args, get_origin

import click
from pydantic import BaseModel

# The only private names that these tests import.
from relay.cli import main
from relay.config import Settings

PUBLIC_MODULES = ("relay", "relay.idempotency", "relay.saga")
ANY_NAME = "NAME"
_ENDS = ("gt", "ge", "le")


def api():
    for module in map(importlib.import_module, PUBLIC_MODULES):
        for name in module.__all__:
            yield from _export(f"{module.__name__}.{name}", getattr(module, name))


def _export(name, value):
    if not inspect.isclass(value):
        yield from _signature(name, value)
        return
    for base in value.__mro__:
        if base.__module__ == "builtins":
            yield f"{name} is a {base.__name__}", True
    for constructor in (value.__new__, value.__init__):
        if inspect.isfunction(constructor):
            yield from _signature(name, constructor)
    for attribute, member in inspect.getmembers(value):
        if not attribute.startswith("_"):
            yield f"{name}.{attribute}", True
            if inspect.isfunction(member):
                yield from _signature(f"{name}.{attribute}", member)


def _signature(name, function):
    parameters = inspect.signature(function).parameters.values()
    yield f"{name}() is async", inspect.iscoroutinefunction(function)
    yield f"{name}() requires", [each.name for each in parameters if each.default is each.empty]
    for position, each in enumerate(parameters):
        place = None if each.kind is each.KEYWORD_ONLY else position
        yield (
            f"{name}({each.name})",
            {"kind": each.kind.name, "position": place, "default": repr(each.default)},
        )


def commands(command=main, path="relay"):
    context = click.Context(command)
    yield f"{path} requires", [each.opts for each in command.params if each.required]
    arguments = [each for each in command.params if isinstance(each, click.Argument)]
    for parameter in command.params:
        if str(parameter.metavar).startswith("[") and isinstance(parameter, click.Option):
            assert command.make_parser(context).parse_args(parameter.opts[:1])
            parameter = click.Option(
                parameter.opts, is_flag=True
            )  # its value is optional, so it is a flag too
        info = parameter.to_info_dict()
        facts = {key: repr(info.get(key)) for key in ("default", "nargs", "multiple", "is_flag", "envvar")}
        flags = parameter.opts + parameter.secondary_opts
        for flag in [f"ARGUMENT {arguments.index(parameter)}"] if parameter in arguments else flags:
            yield f"{path} {flag}", facts | {"type": parameter.type.name}
            for choice in getattr(parameter.type, "choices", ()):
                yield f"{path} {flag} {choice}", True
    if isinstance(command, click.Group):
        for name in command.list_commands(context):
            yield from commands(command.get_command(context, name), f"{path} {name}")


def _fields(model=Settings, prefix=""):
    """Yields (dotted key, field) for each setting."""
    for name, field in model.model_fields.items():
        key = prefix + (field.alias or name)
        kinds = (field.annotation, *get_args(field.annotation))
        sections = [kind for kind in kinds if get_origin(kind) is None and _is_section(kind)]
        if sections and not key.endswith("upsert.columns"):  # each of those is one value
            named = f"{ANY_NAME}." if get_origin(field.annotation) is dict else ""
            yield from _fields(sections[0], f"{key}.{named}")
        else:
            yield key, field


def _is_section(kind):
    return inspect.isclass(kind) and issubclass(kind, BaseModel)


def defaults():
    for key, field in _fields():
        yield key, "required" if field.is_required() else repr(field.get_default(call_default_factory=True))


def allowed_values():
    """Each setting's choices, or the ends of its range."""
    for key, field in _fields():
        choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
        limits = {end: getattr(rule, end) for rule in field.metadata for end in _ENDS if hasattr(rule, end)}
        ends = [limit for limit in limits.values() if "gt" not in limits or limit > limits["gt"]]
        if values := [*choices, *ends]:
            yield key, values


def validate(key, value):
    """Raises if the settings refuse this value."""
    for part in reversed(key.split(".")):
        value = {part: value}
    Settings.model_validate(value)


if __name__ == "__main__":
    print(json.dumps({part.__name__: dict(part()) for part in (api, commands, defaults, allowed_values)}))
