"""`relay replay`: has published events sent again."""

from contextlib import closing
from dataclasses import asdict
from datetime import datetime

import click

from relay.cli.databases import (
    all_databases,
    require_span,
    say_unreachable,
    since_option,
    text,
    until_option,
    with_option,
)
from relay.cli.output import (
    execute_option,
    exit_for_attention,
    json_option,
    progress,
    say,
    say_json,
    say_preview,
    say_table,
)
from relay.ops.replay import Plan, Replay
from relay.outbox.store.history import Selection

_REPEATS = (
    "Each is sent with its old id. Sinks drop repeats, so it takes effect only where it has not yet; other "
    "consumers see it again. To have a sink apply events again, use `relay offsets reset --reprocess`."
)
_OTHER_SINKS = (
    "A sink with a retention may have pruned these ids, and would apply the events again. Name each sink's "
    "database with --with to check."
)


@click.command()
@click.argument("ids", nargs=-1, type=text, metavar="[EVENT_ID]...")
@click.option("--aggregate", type=text, metavar="ID", help="Only this aggregate's.")
@click.option("--topic", "topics", multiple=True, type=text, help="Only this topic's; may be repeated.")
@since_option
@until_option
@with_option
@click.option("--reason", help="For the audit log.")
@execute_option
@json_option
def replay(
    ids: tuple[str, ...],
    aggregate: str | None,
    topics: tuple[str, ...],
    since: datetime | None,
    until: datetime | None,
    others: tuple[str, ...],
    reason: str | None,
    execute: bool,
    as_json: bool,
) -> None:
    """Publish events again, in order: by id, aggregate, topic or time of creation.

    The rows become pending, and a publisher sends them. Sinks drop the ones that they already have.
    """
    if not (ids or aggregate is not None or topics or since or until):
        raise click.UsageError("Say which events: ids, --aggregate, --topic, --since or --until.")
    require_span(since, until)
    selection, done = Selection(ids, aggregate, topics, since, until), None
    with (
        all_databases(others) as databases,
        closing(Replay(databases[0], selection)) as work,
        progress() as bar,
    ):
        task = bar.add_task("Listing", total=None)
        plan = work.plan(databases)
        if plan.events and not others:
            plan.warnings.append(_OTHER_SINKS)
        if execute:
            bar.update(task, description="Replaying", total=plan.events)
            done = work.execute(plan, reason, lambda rows: bar.advance(task, rows))
    if done is not None and done < plan.events:
        plan.warnings.append(
            f"{plan.events - done:,} row(s) were changed or pruned meanwhile, and were left out."
        )
    if as_json:
        say_json({**asdict(plan), "executed": execute, "replayed": done or 0})
    else:
        _report(plan, done)
    if plan.unreached or (done is not None and done < plan.events):
        exit_for_attention()


def _report(plan: Plan, done: int | None) -> None:
    if plan.events:
        headings = ["Sequence", "Event", "Topic", "Aggregate", "Type"]
        say_table(headings, [list(row.values()) for row in plan.sample])
        if plan.events > len(plan.sample):
            say(f"And {plan.events - len(plan.sample):,} more.")
        if done is None:
            say(f"{plan.events:,} event(s) of {plan.outbox} would be published again.")
        else:
            say(f"{done:,} event(s) of {plan.outbox} are pending again. A running publisher sends them now.")
        say(_REPEATS)
    else:
        say(f"No published event of {plan.outbox} matches.")
    for warning in plan.warnings:
        say(f"Warning: {warning}")
    say_unreachable(plan.unreached)
    if plan.events and done is None:
        say_preview()
