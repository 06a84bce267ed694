"""Applies replies and timers to sagas. The caller's transaction holds each transition and its commands."""

import random
from dataclasses import replace
from datetime import timedelta

import psycopg
import structlog
from psycopg import sql

from relay.config import Settings
from relay.errors import BadEvent, ConfigError
from relay.errors.text import describe
from relay.event import Event
from relay.formats import jsontext
from relay.inbox.consumer.records import Received
from relay.inbox.handlers.python import PythonHandler
from relay.outbox.store.mapping import map_outbox
from relay.postgres.connection import Connection
from relay.postgres.jsonb import dump_json
from relay.postgres.migrations import require_migrated, schema_of
from relay.postgres.queries import Queries
from relay.runtime import metrics
from relay.saga import machine
from relay.saga.contract import AGGREGATE_TYPE, Reply, Request, idempotency_key
from relay.saga.machine import FINISHED, State, Transition
from relay.saga.store import Instance, SagaStore

log = structlog.get_logger()

_LOCKED_PAUSE = timedelta(seconds=2)
# SQLSTATEs with which a constraint, a limit or a trigger's RAISE refuses one row. Any other may be an outage.
_REFUSALS = ("22", "23", "27", "44", "54", "P0")
_WARNINGS = ("failed", "timed out", "stuck")


class Orchestrator(PythonHandler):
    """The handler of a sink with `sagas = true`. It keeps no state of a saga, so threads can share it."""

    def __init__(self, settings: Settings, reply_to: str) -> None:
        super().__init__(self.on_reply)
        self.store = SagaStore(settings.database)
        self._settings, self._reply_to = settings, reply_to

    def check(self, conn: Connection) -> None:
        """Checks the database and finds the outbox's emit function. Call it before any other method."""
        database = self._settings.database
        require_migrated(conn, database)
        outbox, schema = map_outbox(conn, self._settings), schema_of(database)
        if "topic" not in outbox.columns:
            raise ConfigError(
                "Sagas send each command to its step's topic, and the outbox has no column for one.",
                fix="Run this, then `relay migrate`:",
                sql=f"ALTER TABLE {outbox.table.identifier.as_string()} ADD COLUMN topic text;",
            )
        functions: dict[str, str] = dict(
            conn.run(Queries("postgres/schema", schema=schema)["emit_functions"])
        )
        if outbox.name not in functions:
            raise ConfigError(f"Sagas need the outbox {outbox.name} set up.", fix="Run `relay migrate`.")
        emit = sql.Identifier(database.schema_name, functions[outbox.name])
        self._send = Queries("saga/saga", schema=schema, emit=emit)["send"]

    def check_payload(self, event: Received) -> None:
        super().check_payload(event)
        Reply.read(event.payload)
        jsontext.check_jsonb(event.raw or b"")

    def on_reply(self, event: Event, conn: Connection) -> None:
        reply = Reply.read(event.payload)
        while True:
            found = self.store.find(conn, reply.saga_id, reply.saga)
            if not found:
                raise BadEvent(
                    f"this database has no saga {reply.saga} with the id {reply.saga_id}. "
                    "If it finished and was pruned, discard this reply. Otherwise give each database a reply "
                    "topic of its own"
                )
            [read] = found
            heard = machine.on_reply(read.saga, read.state, reply, read.read_at, random.random())
            adds_data = heard.notes[0].what == "succeeded"
            # An ignored or failed reply leaves the timer alone: the next reply in the batch may be the answer.
            moved = heard.state.due_at == read.read_at
            then = _on_timer(read, heard.state) if moved else Transition(heard.state, [])
            whole = Transition(then.state, heard.notes + then.notes)
            if self._apply(conn, read, whole, event.raw.decode() if event.raw and adds_data else None):
                return

    def fire_timer(self, conn: Connection, claimed: Instance | None = None) -> bool:
        """Fires the timer of the `claimed` saga, or else of the one due longest. Returns False if none is due.

        Raises any error that may be an outage.
        """
        read = claimed or self.store.claim_due(conn)
        if read is None:
            return False
        try:
            with conn.transaction():
                self._apply(conn, read, _on_timer(read, read.state))
        except psycopg.errors.LockNotAvailable:  # an open transaction has emitted for the same aggregate id
            self._apply(conn, read, Transition(replace(read.state, due_at=read.read_at + _LOCKED_PAUSE), []))
        except psycopg.Error as error:
            if not (error.sqlstate or "").startswith(_REFUSALS):
                raise
            why = f"the outbox refused its event: {describe(error)}"
            self._apply(conn, read, machine.halt(read.saga, read.state, why))
        return True

    def _apply(
        self, conn: Connection, read: Instance, transition: Transition, reply: str | None = None
    ) -> bool:
        if not self.store.save(conn, read, transition, reply):
            return False
        state, last = transition.state, transition.notes[-1].what if transition.notes else None
        if last == "sent":
            self._send_command(conn, read, state)
        elif last in FINISHED and read.saga.outcome_topic:
            outcome = {**read.key, "outcome": state.status, "cause": state.cause}
            self._emit(conn, read, read.saga.outcome_topic, f"Saga{state.status.title()}", outcome)
        _report(read, transition)
        return True

    def _send_command(self, conn: Connection, read: Instance, state: State) -> None:
        saga, undoing = read.saga, state.action == "undo"
        step = saga.steps[state.position]
        request = Request(
            saga=saga.name,
            saga_id=read.saga_id,
            step=step.name,
            action=state.action,
            attempt=state.attempt,
            key=idempotency_key(saga.name, read.saga_id, step.name, state.action),
            undoes=idempotency_key(saga.name, read.saga_id, step.name, "do") if undoing else None,
            may_decline=machine.may_decline(saga, state),
            reply_to=self._reply_to,
        )
        self._emit(
            conn, read, step.topic, step.compensation if undoing else step.command, request.model_dump()
        )

    def _emit(self, conn: Connection, read: Instance, topic: str, kind: str | None, envelope: object) -> None:
        values = {"aggregate_type": AGGREGATE_TYPE, "event_type": kind, "topic": topic}
        conn.run(self._send, **read.key, **values, envelope=dump_json(envelope))


def _on_timer(read: Instance, state: State) -> Transition:
    return machine.on_timer(read.saga, state, read.read_at, random.random())


def _report(read: Instance, transition: Transition) -> None:
    name, before, after = read.saga.name, read.state, transition.state
    if before.first_sent_at and (before.position, before.action) != (after.position, after.action):
        metrics.SAGA_STEP_TIME.observe(name, [(read.read_at - before.first_sent_at).total_seconds()])
    for what, step, action, attempt, detail in transition.notes:
        if what in FINISHED:
            metrics.SAGAS_FINISHED.labels(name, what).inc()
        elif what == "sent" and attempt != 1:
            metrics.SAGA_RETRIES.labels(name).inc()
        elif what == "sent" and action == "undo":
            metrics.SAGA_COMPENSATIONS.labels(name).inc()
        write = log.warning if what in _WARNINGS else log.info if what in FINISHED else log.debug
        event = f"saga_{what.replace(' ', '_')}"
        write(event, **read.key, step=step, action=action, attempt=attempt, detail=detail)
