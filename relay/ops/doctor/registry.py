"""Checks the schema registry, and the subjects that the publisher needs."""

import re

from relay.config import Settings
from relay.config.formats import FORMATS
from relay.errors import ConfigError, RegistryUnavailable
from relay.formats import load_format
from relay.formats.registry.schemas import Schemas, Subject, UnusableSchema, schemas_of
from relay.ops.doctor.report import AGAIN, Report


def check(report: Report, settings: Settings, written: list[str]) -> None:
    """`written` are the outbox's topics. A subject that depends on more than the topic is not looked for."""
    outbox = settings.outbox
    names = {sink.format for sink in settings.sinks.values()}
    names |= {outbox.format, outbox.key_format} if outbox.enabled else set()
    try:
        for name in names:
            load_format(name).configure(settings.registry, None)
        if not (settings.registry.url and any(FORMATS[name].may_use_registry for name in names)):
            return
        report.ran("registry")
        schemas = schemas_of(settings.registry)
        schemas.fetch(1)  # any answer will do
        for topic in written:
            value = outbox.subject.replace("{topic}", topic)
            if FORMATS[outbox.format].may_use_registry and not re.search(r"\{.*\}", value):
                _check_subject(report, schemas, Subject(value))
            if FORMATS[outbox.key_format].may_use_registry:
                _check_subject(report, schemas, Subject(f"{topic}-key", oldest=True))
    except ConfigError as error:
        report.add_error("registry", error)
    except RegistryUnavailable as error:
        report.add("error", "registry", f"No schema can be fetched: {error}.", AGAIN)


def _check_subject(report: Report, schemas: Schemas, subject: Subject) -> None:
    schemas.fetch(subject)
    try:
        schemas.get(subject)
    except UnusableSchema as error:
        report.add("error", "registry", f"Events would wait: {error}.", AGAIN)
