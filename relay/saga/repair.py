"""The work behind `relay saga`. It only changes a saga's state: a daemon sends the commands that follow."""

import json
from collections.abc import Sequence
from typing import Any

from relay.config import DatabaseSettings
from relay.errors import RelayError
from relay.postgres import audit
from relay.postgres.connection import Connection, opening
from relay.postgres.migrations import require_migrated
from relay.saga import machine
from relay.saga.machine import Transition
from relay.saga.store import Instance, SagaStore

_TIMELINE = ("at", "what", "step", "action", "attempt", "detail")


def summary(instance: Instance) -> dict[str, Any]:
    state, step = instance.state, machine.current_step(instance.saga, instance.state)
    return {
        **instance.key,
        "definition": instance.saga.version,
        "status": state.status,
        "step": step and step.name,
        "action": step and state.action,
        "attempt": step and state.attempt,
        "started_at": instance.started_at,
        "due_at": state.due_at,
        "finished_at": instance.finished_at,
        "cause": state.cause,
        "error": state.error,
    }


class Sagas:
    """Finds sagas for an operator, and retries or resolves stuck ones with an audit record."""

    def __init__(self, conn: Connection, settings: DatabaseSettings) -> None:
        require_migrated(conn, settings)
        self._conn, self._settings, self._store = conn, settings, SagaStore(settings)

    def newest(self, saga: str | None, statuses: Sequence[str], limit: int | None) -> list[Instance]:
        return self._store.newest(self._conn, saga, statuses, limit)

    def one(self, saga_id: str, saga: str | None) -> Instance:
        found = self._store.find(self._conn, saga_id, saga)
        if not found:
            raise RelayError(f"No saga has the id {saga_id}.", fix="See `relay saga list --all`.")
        if len(found) > 1:
            names = " and ".join(instance.saga.name for instance in found)
            raise RelayError(f"{names} both have the id {saga_id}.", fix="Choose with --saga.")
        return found[0]

    def stuck(self, saga_id: str, saga: str | None) -> Instance:
        instance = self.one(saga_id, saga)
        if instance.state.status != "stuck":
            raise RelayError(f"{saga_id} is {instance.state.status}. Only a stuck saga needs an operator.")
        return instance

    def data(self, instance: Instance) -> Any:
        return json.loads(self._conn.value(self._store.queries["data"], **instance.key))

    def timeline(self, instance: Instance) -> list[dict[str, Any]]:
        rows = self._conn.run(self._store.queries["timeline"], **instance.key)
        return [dict(zip(_TIMELINE, row, strict=True)) for row in rows]

    def retry(self, stuck: Instance) -> bool:
        """Restarts a stuck saga's step. Returns False if the saga has changed since it was read."""
        return self._save("saga retry", stuck, machine.retry(stuck.saga, stuck.state, stuck.read_at))

    def resolution(self, stuck: Instance, *, succeeded: bool, reason: str) -> Transition:
        if machine.current_step(stuck.saga, stuck.state) is None:
            raise RelayError(
                "Every step has its outcome.",
                fix="Fix what made the outbox refuse the saga's last event, then run `relay saga retry`.",
            )
        if not (succeeded or machine.may_decline(stuck.saga, stuck.state)):
            raise RelayError(
                "A compensation, or a step after the pivot, cannot be declined.",
                fix="Do its work by hand, and resolve it --as succeeded.",
            )
        return machine.resolve(stuck.saga, stuck.state, succeeded=succeeded, reason=reason, now=stuck.read_at)

    def resolve(self, stuck: Instance, resolution: Transition, reason: str, data: str | None) -> None:
        """Saves a `resolution`. `data` is the text of a JSON object to add to the saga's data."""
        if not self._save("saga resolve", stuck, resolution, reason, data):
            raise RelayError(
                f"{stuck.saga_id} has just moved, so nothing was changed.", fix="See `relay saga show`."
            )

    def _save(
        self,
        action: str,
        read: Instance,
        transition: Transition,
        reason: str | None = None,
        data: str | None = None,
    ) -> bool:
        with self._conn.atomic(opening(self._settings.timeout)):
            if not self._store.save(self._conn, read, transition, data and f'{{"data": {data}}}'):
                return False
            detail = {**summary(read), "decision": transition.notes[0].detail, "data": data}
            audit.record(self._conn, self._settings, action, read.saga_id, reason, detail)
        return True
