"""Keeps a daemon's schemas up to date, and reports an unreachable registry as an outage."""

import time
from collections.abc import Collection
from threading import Event

from relay.config import Settings
from relay.config.formats import FORMATS
from relay.formats.registry.schemas import Schemas, schemas_of
from relay.runtime.loop import LONGEST_BACKOFF, Loop, Service

_INTERVAL = 0.5


class SchemaService:
    """One loop. Events that wait for a schema go on by themselves once it has been fetched."""

    name = "schema-registry"
    linger = 0.0

    def __init__(self, schemas: Schemas) -> None:
        self._schemas, self.stopping = schemas, Event()
        self.loops: list[Loop] = [self]

    def step(self) -> float:
        self._schemas.refresh()
        return _INTERVAL

    def leftovers(self) -> list[str] | None:
        """A drain waits out an outage that holds events up, and then for their next probe."""
        return None if time.monotonic() - self._schemas.last_missed < 2 * LONGEST_BACKOFF else []

    def recover(self) -> None:
        pass

    close = recover


def schema_services(settings: Settings, *, publishes: bool, sinks: Collection[str]) -> list[Service]:
    names = [settings.sinks[sink].format for sink in sinks]
    names += [settings.outbox.format, settings.outbox.key_format] if publishes else []
    if settings.registry.url and any(FORMATS[name].may_use_registry for name in names):
        return [SchemaService(schemas_of(settings.registry))]
    return []
