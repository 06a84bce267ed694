"""`relay wait` and `relay retire`: the two ends of replacing a sink with another."""

from contextlib import closing
from dataclasses import asdict

import click

from relay.cli.common import DurationType, load_settings
from relay.cli.databases import command_prefix, text
from relay.cli.output import execute_option, exit_for_attention, json_option, say, say_json, say_preview
from relay.errors import RelayError
from relay.kafka.cluster import Cluster
from relay.ops.catch_up import CatchUp
from relay.ops.database import RelayDatabase
from relay.ops.retire import Retirement
from relay.runtime.logs import printable

_KAFKA_TIMEOUT = 10.0


@click.command()
@click.argument("name")
@click.option(
    "--timeout", type=DurationType(), default="5m", show_default=True, help="Give up after this long."
)
@click.option(
    "--max-age",
    type=DurationType(),
    default="5s",
    show_default=True,
    help="How far behind live traffic the sink may still be.",
)
@json_option
def wait(name: str, timeout: float, max_age: float, as_json: bool) -> None:
    """Wait until a sink has caught up with its topics.

    Exits 0 once every event that Kafka had at the start has taken effect, and the sink keeps up with new ones.
    Exits 3 if it cannot get there, as with a parked event or a gap, and 1 at the timeout.
    """
    with closing(RelayDatabase(load_settings(sink=name), command_prefix())) as db:
        catch_up = CatchUp(db, Cluster(db.settings, _KAFKA_TIMEOUT), name)
        progress = catch_up.wait(timeout, max_age, lambda note: click.echo(printable(note), err=True))
    if as_json:
        say_json({"sink": name, "caught_up": progress.caught_up, **asdict(progress)})
    elif progress.caught_up:
        say(f"Sink {name} has caught up.")
    else:
        for problem in progress.problems:
            say(f"Sink {name} has not caught up: {problem}")
    if progress.problems:
        exit_for_attention()
    if not progress.caught_up:
        raise RelayError(
            f"Sink {name} has not caught up after {timeout:g} s: waiting for {progress.waiting_for}.",
            fix=f"`{db.command('status')}` shows whether it runs.",
        )


@click.command()
@click.argument("name")
@click.option("--group", type=text, help="Its consumer group, if its settings are gone and named another.")
@click.option("--keep-group", is_flag=True, help="Do not delete its consumer group.")
@click.option("--discard", is_flag=True, help="Also delete events that have not taken effect.")
@click.option("--reason", type=text, help="For the audit log.")
@execute_option
@json_option
def retire(
    name: str,
    group: str | None,
    keep_group: bool,
    discard: bool,
    reason: str | None,
    execute: bool,
    as_json: bool,
) -> None:
    """Remove a stopped sink's offsets, dedup records, holds and consumer group.

    What its handler wrote stays. The sink cannot be started again by mistake.
    """
    settings = load_settings({("sinks", name, "group"): group}, sink=name)
    with closing(RelayDatabase(settings, no_timeout=True)) as db:
        retirement = Retirement(db, Cluster(settings, _KAFKA_TIMEOUT), name, keep_group=keep_group)
        if execute:
            retirement.execute(discard=discard, reason=reason)
    contents, group, kept = retirement.contents, retirement.group, retirement.group_kept
    if as_json:
        say_json({"sink": name, "executed": execute, **asdict(contents), "group": group, "group_kept": kept})
        return
    removes = "Removed" if execute else "Would remove"
    say(
        f"{removes} {contents.offsets:,} offset(s) and {contents.dedup_records:,} dedup record(s) of sink {name}."
    )
    needs = "" if discard else " That needs --discard."
    if contents.set_aside:
        say(f"{removes} {contents.set_aside:,} parked, held or queued event(s).{needs}")
    if contents.unprocessed:
        say(f"{removes} {contents.unprocessed:,} stored event(s) that are not processed.{needs}")
    say(f"Group {group} stays: {kept}." if kept else f"{removes} group {group}.")
    if retirement.is_group_unproven:
        say(
            f"Group {group} has no offsets of a sink. Unless they have expired, sink {name} uses another group, "
            "and may be running in it."
        )
    if not execute:
        say_preview()
    elif settings.sinks[name].topics:
        say(f"Now take sink {name} out of the settings: a daemon that has it exits with 78.")
