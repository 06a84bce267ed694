"""`relay prune`: applies retention once, from the command line."""

import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import asdict, dataclass
from functools import partial

import click
import psycopg
from rich.markup import escape

from relay.cli.common import load_settings, outbox_side_option
from relay.cli.output import exit_for_attention, json_option, progress, say, say_json, say_table, span
from relay.config.values import parse_retention
from relay.errors import RelayError, Unavailable
from relay.errors.text import describe
from relay.kafka.cluster import Cluster
from relay.maintenance.pruning import (
    KEYS_AT_ONCE,
    IdempotencyKeyPruner,
    OutboxPruner,
    Pruner,
    SinkBehind,
    SinkPruner,
    SweepResult,
    saga_pruner,
)
from relay.ops.database import RelayDatabase
from relay.ops.unreachable import Unreachable, read_each_outbox
from relay.postgres import audit

# Seconds to wait for a running sink to pass the end offsets, which takes it a batch or two.
_CATCH_UP = 3.0


@dataclass
class _PruneResult:
    """What was deleted from one table, and why pruning stopped early if it did."""

    what: str
    retention_seconds: float | None
    rows: int = 0
    stopped: str | None = None


@click.command()
@outbox_side_option("Only published rows: of the outbox, or of this one of outbox.tables.")
@click.option("--sink", "sinks", multiple=True, metavar="NAME", help="Only this sink's dedup records.")
@click.option("--sagas", is_flag=True, help="Only finished sagas.")
@click.option(
    "--older-than",
    type=parse_retention,
    metavar="DURATION",
    help="Instead of the retention in the settings, such as 7d. Needs --outbox, --sink or --sagas.",
)
@click.option("--dry-run", is_flag=True, help="Only count.")
@json_option
def prune(
    outbox: bool, sinks: tuple[str, ...], sagas: bool, older_than: float | None, dry_run: bool, as_json: bool
) -> None:
    """Delete published rows, dedup records, finished sagas and idempotency keys past their retention.

    Unpublished, parked and unprocessed rows always stay, and so do the records of a sink that is behind.
    """
    chosen = outbox or sagas or bool(sinks)
    if older_than is not None and not chosen:
        raise click.UsageError("Say what --older-than is for: --outbox, --sagas, or --sink NAME.")
    with closing(RelayDatabase(load_settings())) as db:
        failed: list[Unreachable] = []
        pruners = _pruners(db, outbox, sinks, sagas, older_than, failed)
        outcomes = [_prune(db, pruner, dry_run) for pruner in pruners]
        outcomes += [_PruneResult(each.server, None, stopped=each.error) for each in failed]
        if not chosen and (keys := IdempotencyKeyPruner(db)).allowed():
            outcomes.append(_PruneResult(keys.name, None, keys.count() if dry_run else _expire(keys)))
        for outcome in outcomes:
            if outcome.rows and not dry_run:
                audit.record(db.conn, db.settings.database, "prune", outcome.what, None, asdict(outcome))
    if as_json:
        say_json({"dry_run": dry_run, "pruned": [asdict(outcome) for outcome in outcomes]})
    else:
        rows = [
            (o.what, o.retention_seconds and span(o.retention_seconds), f"{o.rows:,}", o.stopped)
            for o in outcomes
        ]
        say_table(["What", "Retention", "Would delete" if dry_run else "Deleted", "Stopped because"], rows)
        if not (pruners or failed or db.settings.outbox.retention):
            say("No outbox.retention or sinks.NAME.retention is set, so events and dedup records are kept.")
    if any(outcome.stopped for outcome in outcomes):
        exit_for_attention()


def _pruners(
    db: RelayDatabase,
    outbox: bool,
    sinks: tuple[str, ...],
    sagas: bool,
    older_than: float | None,
    failed: list[Unreachable],
) -> list[Pruner]:
    settings, known, cluster = db.settings, db.sinks(), Cluster(db.settings)
    everything = not (outbox or sinks or sagas)

    def retention(own: float | None, setting: str) -> float:
        kept = own if older_than is None else older_than
        if kept is None:
            raise RelayError(
                f"{setting}.retention is not set.",
                setting=f"{setting}.retention",
                fix="Set it, or give --older-than.",
            )
        return kept

    pruners: list[Pruner] = []
    if outbox or (everything and settings.outbox.enabled and settings.outbox.retention):
        if (outbox and not db.tenants) if settings.outbox.is_many else db.outbox is None:
            raise RelayError(f"These settings describe no outbox in {db.name}.")
        kept = retention(settings.outbox.retention, "outbox")
        read_each_outbox(db, failed, lambda store: pruners.append(OutboxPruner(db, store, kept)))
    for name in [name for name, sink in known.items() if sink.settings.retention] if everything else sinks:
        if name not in known:
            raise RelayError(f"There is no sink {name!r}.", fix=f"Known here: {', '.join(known) or 'none'}.")
        pruners.append(
            SinkPruner(db, name, retention(known[name].settings.retention, f"sinks.{name}"), cluster)
        )
    if sagas or (everything and settings.sagas.retention):
        pruners.append(saga_pruner(db, retention(settings.sagas.retention, "sagas")))
    return pruners


def _prune(db: RelayDatabase, pruner: Pruner, dry_run: bool) -> _PruneResult:
    """One of many outboxes that fails stops no other."""
    outcome = _PruneResult(pruner.name, pruner.retention)
    try:
        _sweep_all(pruner, outcome, dry_run)
    except psycopg.Error as error:
        if db.conn.closed or not (db.settings.outbox.is_many and isinstance(pruner, OutboxPruner)):
            raise
        outcome.stopped = describe(error)
    return outcome


def _sweep_all(pruner: Pruner, outcome: _PruneResult, dry_run: bool) -> None:
    ranges = pruner.extent().ranges
    with progress() as bar:
        for first in bar.track(ranges, description=escape(pruner.name)):
            try:
                outcome.rows += _retry_while_behind(
                    partial(pruner.sweep, first, ranges.step, dry_run=dry_run)
                ).rows
            except psycopg.errors.LockNotAvailable:
                outcome.stopped = "another transaction has locked some of the rows; run it again later"
            except (SinkBehind, Unavailable) as why:
                outcome.stopped = str(why) if isinstance(why, SinkBehind) else describe(why)
                break


def _retry_while_behind(sweep: Callable[[], SweepResult]) -> SweepResult:
    deadline = time.monotonic() + _CATCH_UP
    while time.monotonic() < deadline:
        try:
            return sweep()
        except SinkBehind:
            time.sleep(0.3)
    return sweep()


def _expire(keys: IdempotencyKeyPruner) -> int:
    total = 0
    while (count := keys.expire()) == KEYS_AT_ONCE:
        total += count
    return total + count
