"""`relay replay`: has published events sent again."""

from contextlib import ExitStack, closing, nullcontext
from dataclasses import asdict
from datetime import datetime

import click

from relay.cli.common import outbox_option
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
from relay.ops.database import TenantDatabase
from relay.ops.outbox_failures import OutboxFailures
from relay.ops.replay import Plan, Replay, require_found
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
@outbox_option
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
    selection, failures = Selection(ids, aggregate, topics, since, until), OutboxFailures()
    with all_databases(others) as databases, ExitStack() as stack, progress() as bar:
        main, task = databases[0], bar.add_task("Listing", total=None)
        is_many, tenants, plans = main.settings.outbox.is_many, main.tenants, {}
        for db in tenants if is_many else [main]:
            with failures.noting(db.table.name, db.conn) if isinstance(db, TenantDatabase) else nullcontext():
                work = stack.enter_context(closing(Replay(db, selection)))
                plans[work] = work.plan(databases)
        if not failures.errors:
            require_found(set(ids).intersection(*(work.unfound for work in plans)))
        plans = {work: plan for work, plan in plans.items() if plan.events or not is_many}
        bar.update(task, description="Replaying", total=sum(plan.events for plan in plans.values()))
        done = [
            work.execute(plan, reason, lambda rows: bar.advance(task, rows)) if execute else None
            for work, plan in plans.items()
        ]
    results = list(zip(plans.values(), done, strict=True))
    for plan, count in results:
        plan.warnings += [_OTHER_SINKS] if plan.events and not others else []
        if count is not None and count < plan.events:
            plan.warnings.append(
                f"{plan.events - count:,} row(s) were changed or pruned meanwhile, and were left out."
            )
    if as_json:
        public = [{**asdict(plan), "executed": execute, "replayed": count or 0} for plan, count in results]
        say_json(public if is_many else public[0])
    else:
        for plan, count in results or [(Plan(main.settings.outbox.label), None)]:
            _report(plan, count)
    failures.raise_if_any(len(tenants))
    if any(plan.unreached or (count is not None and count < plan.events) for plan, count in results):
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
