"""Turns the figures of `relay status` into findings: what needs attention, why, and the command that helps."""

import shlex
from collections.abc import Iterator
from dataclasses import dataclass

from relay.ops.database import RelayDatabase
from relay.ops.skipped import explain_skipped
from relay.ops.status import SinkStatus, Status, StoppedAggregates
from relay.outbox.candidacy import RESET
from relay.outbox.store import RESTART, SEQUENCE_WENT_BACK, deletes


@dataclass(frozen=True)
class StatusFinding:
    """One thing that needs attention. Its fields are keys of `relay status --json`."""

    kind: str
    subject: str
    why: str
    fix: str


def findings(db: RelayDatabase, status: Status, max_age: float) -> Iterator[StatusFinding]:
    for missed in status.unreached:
        yield StatusFinding("unreachable", missed.server, missed.error, db.command("doctor"))
    outbox = status.outbox
    stopped = outbox.owner.stopped if outbox and outbox.owner else None
    if outbox and stopped:
        yield StatusFinding("transactions_stopped", f"outbox {outbox.name}", stopped, db.command(*RESET))
    if outbox and outbox.sequence_went_back:
        yield StatusFinding(
            "sequence_went_back", f"outbox {outbox.name}", SEQUENCE_WENT_BACK, db.command(*RESTART)
        )
    elif outbox and not stopped and (outbox.oldest_ready_age or 0) > max_age:
        why = f"an event has waited {outbox.oldest_ready_age:,.0f} s, and nothing holds it: "
        if any(missed.server == "kafka" for missed in status.unreached):
            why += "Kafka cannot be reached"
        elif any(pin.paused for pin in status.pins):
            why += "a topic is paused for a repartition"
        else:
            why += "no publisher runs, or it is behind"
        yield StatusFinding("backlog", f"outbox {outbox.name}", why, db.command("publish"))
    if outbox and outbox.foreign_deletes:
        why = deletes.explain(outbox.foreign_deletes)
        yield StatusFinding("foreign_deletes", f"outbox {outbox.name}", why, db.command(*deletes.CLEAR))
    if outbox and (restriction := outbox.row_security):
        yield StatusFinding("hidden_rows", f"outbox {outbox.name}", restriction.problem, restriction.fix)
    for stop in status.stops:
        if stop.state != "locked" or stop.age > max_age:
            yield _of_stop(db, stop)
    for pin in status.pins:
        if pin.mismatch:
            why = f"it has {pin.partitions} partitions, and the publisher keeps to the first {pin.pinned}"
            yield StatusFinding(
                "pin_mismatch", f"topic {pin.topic}", why, db.command("topic", "repartition", pin.topic)
            )
    for sink in status.sinks:
        yield from _of_sink(db, sink, max_age)
    for saga in status.sagas:
        if saga.stuck:
            fix = db.command("saga", "list", "--status", "stuck")
            yield StatusFinding(
                "stuck_saga", f"saga {saga.name}", f"{saga.stuck:,} wait for an operator", fix
            )
        if saga.postponed:
            why = f"{saga.postponed:,} are tried again until their timers work. One error: {saga.timer_error}"
            yield StatusFinding("postponed_saga", f"saga {saga.name}", why, db.command("doctor"))
        if saga.overdue:
            why = f"{saga.overdue:,} are overdue: no sink with sagas = true runs, or it is behind"
            yield StatusFinding("overdue_saga", f"saga {saga.name}", why, db.command("run"))


def _of_stop(db: RelayDatabase, stop: StoppedAggregates) -> StatusFinding:
    subject, count = f"outbox {stop.outbox}", f"{stop.aggregates:,}"
    if stop.state == "parked":
        why = f"{count} parked event(s). The oldest: {stop.error}"
        return StatusFinding("parked", subject, why, db.command("parked", "list", "--outbox"))
    if stop.state == "locked":
        why = f"another transaction has locked rows of {count} aggregate(s) for {stop.age:,.0f} s"
        return StatusFinding("locked", subject, why, LOCKED_FIX)
    where = stop.topic if stop.partition is None else f"partition {stop.partition} of {stop.topic}"
    why = f"{count} aggregate(s) wait for {where}: {stop.error}"
    return StatusFinding("waiting", subject, why, waiting_fix(db, stop.topic or "", stop.error))


LOCKED_FIX = (
    "SELECT pid, xact_start, query FROM pg_stat_activity WHERE backend_xid IS NOT NULL ORDER BY xact_start;"
)


def waiting_fix(db: RelayDatabase, topic: str, error: str) -> str:
    if "schema registry" in error:
        return db.command("doctor")
    action = "--create" if "does not exist" in error else "--describe"
    brokers = db.settings.kafka.brokers or "BROKERS"
    return shlex.join(["kafka-topics.sh", "--bootstrap-server", brokers, action, "--topic", topic])


def start_command(db: RelayDatabase, sink: str) -> str:
    """The command that starts a sink.

    It never uses --topic: a sink started without its settings has no handler, and would record events as done.
    """
    command = db.command("sink", sink)
    if sink in db.settings.sinks:
        return command
    return f"{command}  # with its own settings: --topic alone would run it without its handler"


def gap_command(db: RelayDatabase, sink: str, topic: str, partition: int) -> str:
    return db.command(
        "offsets", "reset", sink, "--to-earliest", "--topic", topic, "--partition", str(partition)
    )


def _of_sink(db: RelayDatabase, sink: SinkStatus, max_age: float) -> Iterator[StatusFinding]:
    subject = f"sink {sink.name}"
    for error in sink.topic_errors:
        yield StatusFinding("topic", subject, error, db.command("doctor"))
    for part in sink.partitions:
        if part.gap:
            why = f"partition {part.partition} of {part.topic} is stopped: {part.gap}"
            yield StatusFinding("gap", subject, why, gap_command(db, sink.name, part.topic, part.partition))
    if sink.parked:
        why = f"{sink.parked:,} parked event(s), which hold {sink.held:,} more. The oldest: {sink.error}"
        yield StatusFinding("parked", subject, why, db.command("parked", "list", "--sink", sink.name))
    if sink.waiting:
        why = f"{sink.waiting:,} aggregate(s) wait, and are tried again. The oldest: {sink.waiting_error}"
        yield StatusFinding("waiting", subject, why, db.command("parked", "list", "--sink", sink.name))
    for why, fix in explain_skipped(db, sink.name, sink.skipped):
        yield StatusFinding("skipped", subject, why, fix)
    releasing = (sink.queued or 0) + (0 if sink.parked or sink.waiting else sink.held or 0)
    if sink.members == 0 and (sink.lag or releasing):
        why = f"{(sink.lag or 0) + releasing:,} event(s) wait, and group {sink.group} has no member"
        yield StatusFinding("no_members", subject, why, start_command(db, sink.name))
    elif (sink.oldest_age or 0) > max_age and any(part.lag and not part.gap for part in sink.partitions):
        why = (
            f"{sink.lag:,} record(s) are unread, the oldest for {sink.oldest_age:,.0f} s: the sink is slow, or it "
            "waits out an outage that its log names"
        )
        yield StatusFinding("lag", subject, why, db.command("offsets", "show", sink.name))
    if sink.members != 0 and sink.queued and (sink.queued_age or 0) > max_age:
        why = (
            f"{sink.queued:,} event(s) wait for their call, the oldest for {sink.queued_age:,.0f} s: the endpoint is "
            "down, as the sink's log would say, or too slow for the sink's concurrency"
        )
        yield StatusFinding("calls", subject, why, db.command("parked", "list", "--sink", sink.name))
