"""What needs attention in a status, why, and the command that helps."""

import shlex
from collections.abc import Iterator
from dataclasses import dataclass

from relay.maintenance.site import Site
from relay.ops.skipped import explain_skipped
from relay.ops.status import SinkStatus, Status, Stop
from relay.outbox.store import deletes


@dataclass(frozen=True)
class Finding:
    kind: str
    subject: str
    why: str
    fix: str


def findings(site: Site, status: Status, max_age: float) -> Iterator[Finding]:
    for missed in status.unreached:
        yield Finding("unreachable", missed.server, missed.error, site.command("doctor"))
    outbox = status.outbox
    if outbox and (outbox.oldest_ready_age or 0) > max_age:
        why = f"an event has waited {outbox.oldest_ready_age:,.0f} s, and nothing holds it: "
        if any(missed.server == "kafka" for missed in status.unreached):
            why += "Kafka cannot be reached"
        elif any(pin.paused for pin in status.pins):
            why += "a topic is paused for a repartition"
        else:
            why += "no publisher runs, or it is behind"
        yield Finding("backlog", f"outbox {outbox.name}", why, site.command("publish"))
    if outbox and outbox.foreign_deletes:
        why = deletes.explain(outbox.foreign_deletes)
        yield Finding("foreign_deletes", f"outbox {outbox.name}", why, site.command(*deletes.CLEAR))
    if outbox and (restriction := outbox.row_security):
        yield Finding("hidden_rows", f"outbox {outbox.name}", restriction.problem, restriction.fix)
    for stop in status.stops:
        if stop.state != "locked" or stop.age > max_age:
            yield _of_stop(site, stop)
    for pin in status.pins:
        if pin.mismatch:
            why = f"it has {pin.partitions} partitions, and the publisher keeps to the first {pin.pinned}"
            yield Finding(
                "pin_mismatch", f"topic {pin.topic}", why, site.command("topic", "repartition", pin.topic)
            )
    for sink in status.sinks:
        yield from _of_sink(site, sink, max_age)
    for saga in status.sagas:
        if saga.stuck:
            fix = site.command("saga", "list", "--status", "stuck")
            yield Finding("stuck_saga", f"saga {saga.name}", f"{saga.stuck:,} wait for an operator", fix)
        if saga.postponed:
            why = f"{saga.postponed:,} are tried again until their timers work. One error: {saga.timer_error}"
            yield Finding("postponed_saga", f"saga {saga.name}", why, site.command("doctor"))
        if saga.overdue:
            why = f"{saga.overdue:,} are overdue: no sink with sagas = true runs, or it is behind"
            yield Finding("overdue_saga", f"saga {saga.name}", why, site.command("run"))


def _of_stop(site: Site, stop: Stop) -> Finding:
    subject, count = f"outbox {stop.outbox}", f"{stop.aggregates:,}"
    if stop.state == "parked":
        why = f"{count} parked event(s). The oldest: {stop.error}"
        return Finding("parked", subject, why, site.command("parked", "list", "--outbox"))
    if stop.state == "locked":
        why = f"another transaction has locked rows of {count} aggregate(s) for {stop.age:,.0f} s"
        return Finding("locked", subject, why, LOCKED_FIX)
    where = stop.topic if stop.partition is None else f"partition {stop.partition} of {stop.topic}"
    why = f"{count} aggregate(s) wait for {where}: {stop.error}"
    return Finding("waiting", subject, why, waiting_fix(site, stop.topic or "", stop.error))


LOCKED_FIX = (
    "SELECT pid, xact_start, query FROM pg_stat_activity WHERE backend_xid IS NOT NULL ORDER BY xact_start;"
)


def waiting_fix(site: Site, topic: str, error: str) -> str:
    action = "--create" if "does not exist" in error else "--describe"
    brokers = site.settings.kafka.brokers or "BROKERS"
    return shlex.join(["kafka-topics.sh", "--bootstrap-server", brokers, action, "--topic", topic])


def start_command(site: Site, sink: str) -> str:
    """Never with --topic: a sink that was started without its handler would use up its events, unhandled."""
    command = site.command("sink", sink)
    if sink in site.settings.sinks:
        return command
    return f"{command}  # with its own settings: --topic alone would run it without its handler"


def gap_command(site: Site, sink: str, topic: str, partition: int) -> str:
    return site.command(
        "offsets", "reset", sink, "--to-earliest", "--topic", topic, "--partition", str(partition)
    )


def _of_sink(site: Site, sink: SinkStatus, max_age: float) -> Iterator[Finding]:
    subject = f"sink {sink.name}"
    for error in sink.topic_errors:
        yield Finding("topic", subject, error, site.command("doctor"))
    for part in sink.partitions:
        if part.gap:
            why = f"partition {part.partition} of {part.topic} is stopped: {part.gap}"
            yield Finding("gap", subject, why, gap_command(site, sink.name, part.topic, part.partition))
    if sink.parked:
        why = f"{sink.parked:,} parked event(s), which hold {sink.held:,} more. The oldest: {sink.error}"
        yield Finding("parked", subject, why, site.command("parked", "list", "--sink", sink.name))
    if sink.waiting:
        why = f"{sink.waiting:,} aggregate(s) wait, and are tried again. The oldest: {sink.waiting_error}"
        yield Finding("waiting", subject, why, site.command("parked", "list", "--sink", sink.name))
    for why, fix in explain_skipped(site, sink.name, sink.skipped):
        yield Finding("skipped", subject, why, fix)
    releasing = 0 if sink.parked or sink.waiting else sink.held
    if sink.members == 0 and (sink.lag or releasing):
        why = f"{(sink.lag or 0) + (releasing or 0):,} event(s) wait, and group {sink.group} has no member"
        yield Finding("no_members", subject, why, start_command(site, sink.name))
    elif (sink.oldest_age or 0) > max_age and any(part.lag and not part.gap for part in sink.partitions):
        why = (
            f"{sink.lag:,} record(s) are unread, the oldest for {sink.oldest_age:,.0f} s: the sink is slow, or it "
            "waits out an outage that its log names"
        )
        yield Finding("lag", subject, why, site.command("offsets", "show", sink.name))
