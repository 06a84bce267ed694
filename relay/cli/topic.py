"""`relay topic`: shows topics' pins, and changes their partition counts."""

import signal
from collections.abc import Collection, Sequence
from dataclasses import asdict

import click

from relay.cli.common import DurationType, load_settings
from relay.cli.databases import all_databases, with_option
from relay.cli.output import (
    execute_option,
    exit_for_attention,
    json_option,
    say,
    say_json,
    say_preview,
    say_table,
)
from relay.kafka.cluster import Cluster
from relay.maintenance.database import KnownSink
from relay.ops.repartition import Repartition
from relay.ops.topics import TopicState, describe_topics
from relay.postgres.connection import connect
from relay.runtime.logs import printable

_MOST_PARTITIONS = 10_000


@click.group()
def topic() -> None:
    """The partition counts that topics are pinned to, and how to change them."""


@topic.command()
@click.argument("names", nargs=-1, metavar="[TOPIC]...")
@with_option
@json_option
def show(names: tuple[str, ...], others: tuple[str, ...], as_json: bool) -> None:
    """Show each topic's pin, partitions and consumer groups.

    Without a TOPIC, shows every topic that has a pin. Exits 3 if a TOPIC cannot be used.
    """
    settings = load_settings()
    with connect(settings.database) as conn:
        states = describe_topics(conn, settings, Cluster(settings), names, _sinks(others))
    if as_json:
        say_json([{**asdict(state), "fix": state.fix} for state in states])
    elif not states:
        say("No topic is pinned. A topic gets its pin when its first event is published.")
    else:
        rows = [(s.topic, s.pinned, s.partitions, _remark(s)) for s in states]
        say_table(["Topic", "Pinned", "Partitions", "State"], rows)
        _say_groups(states)
        if settings.outbox.partitions == "follow":
            say('outbox.partitions is "follow": publishers with these settings ignore the pins.')
    if names and any(state.error for state in states):
        exit_for_attention()


@topic.command()
@click.argument("name", metavar="TOPIC")
@click.option(
    "--to",
    type=click.IntRange(1, _MOST_PARTITIONS),
    metavar="N",
    help="The new count; the topic is grown if it has fewer. Without this, the count that it has.",
)
@click.option(
    "--timeout", type=DurationType(), default="5m", show_default=True, help="Give up after this long."
)
@click.option(
    "--ignore-group", "ignored", multiple=True, metavar="NAME", help="Do not wait for it; may be repeated."
)
@with_option
@execute_option
def repartition(
    name: str,
    to: int | None,
    timeout: float,
    ignored: tuple[str, ...],
    others: tuple[str, ...],
    execute: bool,
) -> None:
    """Move a topic to another partition count without breaking order.

    The topic's events wait in the outbox until its consumer groups have read everything that was published
    under the old count. Other topics keep flowing.
    """
    settings = load_settings()
    with connect(settings.database) as conn:
        move = Repartition(conn, settings, Cluster(settings), name, to, ignored, _sinks(others))
        if move.state.pinned == move.target and not move.grows:
            say(f"{name} is already pinned to {move.target} partitions.")
            return
        _say_plan(move, ignored)
        if not execute:
            say_preview()
            return
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: move.cancel())
        move.run(timeout, lambda text: click.echo(printable(text), err=True))
    say(f"{name} is now pinned to {move.target} partitions, and its events flow again.")


def _sinks(others: Sequence[str]) -> list[KnownSink]:
    """The sinks of all the databases. Only a database knows a sink whose pattern has yet to find a topic."""
    with all_databases(others) as databases:
        return [sink for db in databases for sink in db.sinks().values()]


def _remark(state: TopicState) -> str:
    if state.paused:
        return "paused for a repartition"
    if state.fix:
        return f"differs from its pin: {state.fix}"
    return state.error or ("ok" if state.pinned else "not published to yet")


def _say_groups(states: list[TopicState], ignored: Collection[str] = ()) -> None:
    rows = [
        (s.topic, g.group + " (ignored)" * (g.group in ignored), g.members, g.assigned_partitions, g.lag)
        for s in states
        for g in s.groups
    ]
    if rows:
        say("")
        say_table(["Topic", "Group", "Members", "Assigned", "Lag"], rows)


def _say_plan(move: Repartition, ignored: Collection[str]) -> None:
    state = move.state
    if move.grows:
        say(
            f"Grow {state.topic} from {state.partitions} to {move.target} partitions. This cannot be undone, "
            "and moves the keys of its other producers at once."
        )
    old = f"from {state.pinned} " if state.pinned else ""
    say(f"Pause {state.topic}, wait for its groups to catch up, and move its pin {old}to {move.target}.")
    _say_groups([state], ignored)
    if not state.groups:
        say("Kafka shows no group that reads it.")
    for unknown in sorted(set(ignored) - {group.group for group in state.groups}):
        say(f"--ignore-group {unknown}: no such group reads it.")
    for group in state.groups:
        if not group.members and group.group not in ignored:
            say(
                f"Group {group.group} is not running. Unless it is a sink, see that it starts new partitions "
                "at their beginning (auto.offset.reset=earliest)."
            )
