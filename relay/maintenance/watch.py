"""Watches for outbox rows that the publisher never sees: those deleted by others, or hidden by row security."""

import time
from threading import Event, Lock

import structlog

from relay.config import Settings
from relay.errors import EXIT_ATTENTION, RelayError
from relay.outbox.store import Store, StoreLink, StoreSource, deletes
from relay.outbox.store.row_security import estimate_hidden, find_restriction
from relay.outbox.store.tables import command_for
from relay.runtime import metrics
from relay.runtime.loop import Loop

log = structlog.get_logger()

_INTERVAL = 5.0
_REMINDER_INTERVAL = 300.0


class CannotDrain(RelayError):
    """Row security keeps sent rows pending, so a drain might never end."""

    exit_code = EXIT_ATTENTION


class UnseenRowsLoop:
    """Measures deleted and hidden rows, and logs warnings. A lock lets a drain share its connection."""

    name = "outbox-watch"

    def __init__(self, settings: Settings, link: StoreSource, *, drain: bool = False) -> None:
        self._settings, self._link = settings, link
        self._deletes: tuple[Store, deletes.Deletes] | None = None
        self._drain = drain
        self._lock = Lock()
        self._logged: dict[str, float] = {}
        self._stalled = False

    def step(self) -> float:
        was_stalled = self._stalled
        problems = self.look()
        if self._drain and was_stalled and self._stalled:
            raise CannotDrain(f"Not drained: {problems[0]}")
        return _INTERVAL

    def look(self) -> list[str]:
        """Returns a line for each problem."""
        with self._lock:
            store, settings = self._link.open(), self._settings
            if self._deletes is None or self._deletes[0] is not store:
                self._deletes = store, deletes.Deletes(store)
            conn, table = store.conn, store.mapping.table
            restriction = find_restriction(conn, settings, table)
            hidden = estimate_hidden(conn, settings, table) if restriction else 0
            metrics.set_outbox(metrics.HIDDEN_ROWS, settings.outbox, hidden)
            self._stalled = bool(restriction and restriction.stalls)
            lost = self._deletes[1].record()
            metrics.set_outbox(metrics.FOREIGN_DELETES, settings.outbox, lost)

            found = {}
            if restriction:
                found["hidden_rows"] = hidden, restriction.problem, restriction.fix
            if lost:
                found["foreign_deletes"] = lost, deletes.explain(lost), command_for(store, deletes.CLEAR)
            self._log(store.name, found)
            return [f"{store.name}: {problem}: {fix}" for _, problem, fix in found.values()]

    def _log(self, outbox: str, found: dict[str, tuple[int, str, str]]) -> None:
        now = time.monotonic()
        self._logged = {
            event: at
            for event, at in self._logged.items()
            if event in found and now - at < _REMINDER_INTERVAL
        }
        for event, (rows, problem, fix) in found.items():
            if event not in self._logged:
                self._logged[event] = now
                log.warning(event, outbox=outbox, rows=rows, problem=problem, fix=fix)

    def close(self) -> None:
        with self._lock:
            self._link.close()

    recover = close


class WatchService:
    """Runs beside a publisher, and makes its drain end with exit code 3 if rows are lost or hidden."""

    linger = 0.0

    def __init__(self, settings: Settings, *, drain: bool) -> None:
        self._watch = UnseenRowsLoop(settings, StoreLink(settings), drain=drain)
        self.loops: list[Loop] = [self._watch]
        self.stopping = Event()

    def leftovers(self) -> list[str]:
        return self._watch.look()
