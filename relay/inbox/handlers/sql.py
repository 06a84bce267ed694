"""The `sql` handler: one statement from the user's file, run for each event."""

import json
import re
from collections.abc import Callable
from pathlib import Path

import psycopg
from psycopg.pq import ExecStatus

from relay.errors import ConfigError
from relay.errors.text import describe
from relay.formats import jsontext
from relay.inbox.consumer.records import Received
from relay.inbox.handlers.base import Handled
from relay.inbox.handlers.usercode import one_by_one
from relay.postgres.connection import Connection
from relay.postgres.errors import is_outage

# Text parameters are left untyped, so that they fit a uuid or an enum column as a literal would.
_PARAMETERS: dict[str, tuple[str, Callable[[Received], object]]] = {
    "event_id": ("", lambda event: event.id),
    "event_type": ("", lambda event: event.type),
    "aggregate_type": ("", lambda event: event.aggregate_type),
    "aggregate_id": ("", lambda event: event.aggregate_id),
    "sequence": ("::bigint", lambda event: event.sequence),
    "occurred_at": ("::timestamptz", lambda event: event.occurred_at),
    "payload": (
        "::jsonb",
        lambda event: None if event.raw is None else (event.as_json or event.raw).decode(),
    ),
    "raw": ("::bytea", lambda event: event.raw),
    "headers": ("::jsonb", lambda event: json.dumps(event.headers)),
    "topic": ("", lambda event: event.topic),
    "partition": ("::integer", lambda event: event.partition),
    "offset": ("::bigint", lambda event: event.offset),
}
_TOKEN = re.compile(r"""--[^\n]*|/\*.*?\*/|'[^']*'|"[^"]*"|%\((\w+)\)s|%%""", re.DOTALL)


class SqlHandler:
    """Runs a file's statement for each event, with the event's fields as its named parameters."""

    def __init__(self, path: Path, setting: str, *, as_bytes: bool) -> None:
        self._path, self._setting = path, setting
        self._getters: list[Callable[[Received], object]] = []
        self._known = {
            name: kind for name, kind in _PARAMETERS.items() if not (as_bytes and name == "payload")
        }
        try:
            self._statement = _TOKEN.sub(self._number, path.read_text("utf-8-sig")).encode()
        except OSError as error:
            raise ConfigError(f"{path} cannot be read: {error.strerror}", setting=setting) from None
        except UnicodeError:
            raise ConfigError(
                f"{path} is not UTF-8 text.", setting=setting, fix="Save it as UTF-8."
            ) from None
        code = _TOKEN.sub(" ", self._statement.decode())
        if not re.match(r"[\s(]*(select|insert|update|delete|merge|with|call)\b", code, re.IGNORECASE):
            raise ConfigError(
                f"{path} must hold one SELECT, INSERT, UPDATE, DELETE, MERGE or CALL.", setting=setting
            )

    def _number(self, token: re.Match[str]) -> str:
        """Replaces %(name)s with $n. Each use gets its own number, and so its own type. A lone % stays."""
        if token[1] is None:
            return token[0].replace("%%", "%")
        if token[1] not in self._known:
            raise ConfigError(
                f"{self._path}: there is no parameter {token[0]}.",
                setting=self._setting,
                fix=f"There are: {', '.join(self._known)}.",
            )
        cast, getter = self._known[token[1]]
        self._getters.append(getter)
        return f"(${len(self._getters)}{cast})" if cast else f"${len(self._getters)}"

    def check(self, conn: Connection) -> None:
        result = conn.pgconn.prepare(b"", self._statement)
        if result.status != ExecStatus.COMMAND_OK:
            error = psycopg.errors.error_from_result(result)
            is_wrong = (error.sqlstate or "").startswith(("42", "3F"))  # a missing table, schema or right
            if conn.closed or (is_outage(error) and not is_wrong):
                raise error
            hints = {
                "42P18": "Give the parameter a type, as in %(event_id)s::text.",
                "42601": "The file holds one statement.",
            }
            raise ConfigError(
                f"{self._path}: {describe(error)}.",
                setting=self._setting,
                fix=hints.get(error.sqlstate or ""),
            )

    def check_payload(self, event: Received) -> None:
        if event.raw is not None and "payload" in self._known and not event.as_json:
            jsontext.check_jsonb(event.raw)

    def apply(self, conn: Connection, events: list[Received], out_of_time: Callable[[], bool]) -> Handled:
        cursor = psycopg.RawCursor(conn)

        def call(event: Received, _conn: Connection) -> None:
            cursor.execute(self._statement, [get(event) for get in self._getters])

        return one_by_one(conn, events, out_of_time, call)
