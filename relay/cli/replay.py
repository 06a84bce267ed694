"""`relay replay`: has published events sent again."""

from contextlib import AbstractContextManager, ExitStack, closing, nullcontext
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
from relay.ops.database import RelayDatabase, TenantDatabase
from relay.ops.outbox_failures import OutboxFailures
from relay.ops.replay import Plan, Replay, require_found, require_in_one_outbox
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

    def contained(db: RelayDatabase) -> AbstractContextManager[None]:
        return failures.noting(db.table.name, db.conn) if isinstance(db, TenantDatabase) else nullcontext()

    with all_databases(others) as databases, ExitStack() as stack, progress() as bar:
        main, task = databases[0], bar.add_task("Listing", total=None)
        is_many, tenants, plans = main.settings.outbox.is_many, main.tenants, {}
        for db in tenants if is_many else [main]:
            with contained(db):
                work = stack.enter_context(closing(Replay(db, selection)))
                plans[work] = work.plan(databases)
                if is_many and not plans[work].events:
                    work.close()  # or hundreds of outboxes would each keep a file open
        if not failures.errors:
            require_found(set(ids).intersection(*(work.unfound for work in plans)))
        require_in_one_outbox(ids, plans)
        plans = {work: plan for work, plan in plans.items() if plan.events or not is_many}
        bar.update(task, description="Replaying", total=sum(plan.events for plan in plans.values()))
        results: list[tuple[Plan, int | None]] = []
        for work, plan in plans.items():
            with contained(work.db):
                done = work.execute(plan, reason, lambda rows: bar.advance(task, rows)) if execute else None
                results.append((plan, done))
    for plan, count in results:
        plan.warnings += [_OTHER_SINKS] if plan.events and not others else []
        if count is not None and count < plan.events:
            plan.warnings.append(
                f"{plan.events - count:,} row(s) were changed or pruned meanwhile, and were left out."
            )
    if as_json:
        public = [{**asdict(plan), "executed": execute, "replayed": count or 0} for plan, count in results]
        say_json(public if is_many else public[0])
    elif results or not failures.errors:
        _report(results or [(Plan(main.settings.chosen_outbox or main.settings.outbox.label), None)])
    failures.raise_if_any(len(tenants))
    if any(plan.unreached or (count is not None and count < plan.events) for plan, count in results):
        exit_for_attention()


def _report(results: list[tuple[Plan, int | None]]) -> None:
    """What holds for all of the outboxes is said once."""
    for plan, done in results:
        _report_events(plan, done)
    if any(plan.events for plan, _ in results):
        say(_REPEATS)
    for warning in dict.fromkeys(warning for plan, _ in results for warning in plan.warnings):
        say(f"Warning: {warning}")
    say_unreachable(list(dict.fromkeys(missed for plan, _ in results for missed in plan.unreached)))
    if any(plan.events and done is None for plan, done in results):
        say_preview()


def _report_events(plan: Plan, done: int | None) -> None:
    if not plan.events:
        say(f"No published event of {plan.outbox} matches.")
        return
    headings = ["Sequence", "Event", "Topic", "Aggregate", "Type"]
    say_table(headings, [list(row.values()) for row in plan.sample])
    if plan.events > len(plan.sample):
        say(f"And {plan.events - len(plan.sample):,} more.")
    if done is None:
        say(f"{plan.events:,} event(s) of {plan.outbox} would be published again.")
    else:
        say(f"{done:,} event(s) of {plan.outbox} are pending again. A running publisher sends them now.")
