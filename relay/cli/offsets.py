"""`relay offsets`: shows and resets a sink's offsets."""

import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from datetime import UTC, datetime

import click

from relay.cli.common import load_settings
from relay.cli.output import (
    execute_option,
    exit_for_attention,
    json_option,
    say,
    say_json,
    say_preview,
    say_table,
)
from relay.config.values import topic_or_pattern
from relay.errors import RelayError
from relay.inbox.consumer.jumps import accept_arguments, back_arguments
from relay.inbox.consumer.offsets import reset_command
from relay.kafka.cluster import Cluster
from relay.ops.offsets import Moves, PartitionOffsets, SinkOffsets, describe_moves
from relay.postgres.connection import connect

_KAFKA_TIMEOUT = 10.0

_topic_option = click.option(
    "--topic", "topics", multiple=True, metavar="T", help="Only this topic or pattern; may be repeated."
)


@click.group()
def offsets() -> None:
    """Show or reset the offsets that a sink reads from."""


@contextmanager
def _opened(
    name: str, topics: Sequence[str], *, no_timeout: bool = False
) -> Iterator[tuple[SinkOffsets, list[PartitionOffsets], list[str]]]:
    try:
        topics = list(map(topic_or_pattern, topics))
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint="--topic") from None
    settings = load_settings(sink=name)
    with connect(settings.database, no_timeout=no_timeout) as conn:
        store = SinkOffsets(conn, settings, Cluster(settings, _KAFKA_TIMEOUT), name)
        if not (topics or store.entries()):
            raise RelayError(
                f"Sink {name} has no offsets and no topics.", fix="Check its name, or give --topic."
            )
        if names := store.topics(topics):
            yield store, *store.read_partitions(names)
        else:
            yield store, [], [f"no topic of sink {name} matches {', '.join(topics or store.entries())}"]


@offsets.command()
@click.argument("name")
@_topic_option
@json_option
def show(name: str, topics: tuple[str, ...], as_json: bool) -> None:
    """Show each partition's offsets, in the database and in Kafka, and its lag."""
    with _opened(name, topics) as (store, parts, problems):
        members, lags = store.members(), store.lags(parts)
    if as_json:
        partitions = [{**asdict(part), "lag": lags.get(part.key)} for part in parts]
        group = {"sink": name, "group": store.group, "members": members}
        say_json({**group, "partitions": partitions, "problems": problems})
    else:
        headings = ["Topic", "Partition", "Stored", "Committed", "Earliest", "Latest", "Lag", "Note"]
        rows = [
            (*p.key, p.stored, p.committed, p.earliest, p.latest, lags.get(p.key), _note(p)) for p in parts
        ]
        say_table(headings, rows, f"Sink {name}: group {store.group} has {members} member(s)")
        for problem in problems:
            say(f"Cannot be read: {problem}")
        for part in parts:
            if part.gap:
                say(f"To accept the gap, stop the sink, then: {reset_command(name, part.key)}")
            if part.skipped_from is not None:
                back = shlex.join(back_arguments(name, part.key, part.skipped_from))
                accept = shlex.join(accept_arguments(name, part.key))
                say(f"To read the skipped records, stop the sink, then: relay {back}")
                say(f"To do without them, stop the sink, then: relay {accept}")
    if problems or any(part.gap for part in parts):
        exit_for_attention()


def _note(part: PartitionOffsets) -> str:
    if part.gap:
        return f"gap: {part.gap}"
    if part.skipped:
        return f"{part.skipped} skipped from {part.skipped_from}"
    if part.next is None:
        return "not started"
    if part.ignored:
        return "the group's offset is ignored"
    if part.next != part.stored:
        return f"will start at {part.next}"
    return f"ids pruned below {part.pruned_below}" if part.pruned_below else ""


def _parse_moment(_ctx: click.Context, _param: click.Parameter, text: str | None) -> datetime | None:
    try:
        moment = None if text is None else datetime.fromisoformat(text)
    except ValueError:
        raise click.BadParameter("write a time such as 2030-01-31T09:00:00Z") from None
    return moment and moment.replace(tzinfo=moment.tzinfo or UTC)


@offsets.command()
@click.argument("name")
@click.option("--to-earliest", is_flag=True, help="To the oldest record that Kafka still has.")
@click.option("--to-latest", is_flag=True, help="To the end. What lies before it is never applied.")
@click.option(
    "--to-datetime",
    metavar="TIME",
    callback=_parse_moment,
    help="To the first record since this ISO 8601 time; UTC unless it has a zone.",
)
@click.option("--shift-by", type=int, metavar="N", help="By N offsets in each partition; negative goes back.")
@click.option("--to-offset", type=click.IntRange(min=0), metavar="N", help="To this offset of one partition.")
@_topic_option
@click.option("--partition", "numbers", type=int, multiple=True, help="Only this partition; may be repeated.")
@click.option("--reprocess", is_flag=True, help="Forget the events' ids too, so that they take effect again.")
@click.option("--reason", help="For the audit log.")
@execute_option
@json_option
def reset(
    name: str,
    to_earliest: bool,
    to_latest: bool,
    to_datetime: datetime | None,
    shift_by: int | None,
    to_offset: int | None,
    topics: tuple[str, ...],
    numbers: tuple[int, ...],
    reprocess: bool,
    reason: str | None,
    execute: bool,
    as_json: bool,
) -> None:
    """Move a stopped sink's offsets.

    Events that are read again are dropped as repeats, unless --reprocess is given.
    """
    if to_earliest + to_latest + sum(given is not None for given in (to_datetime, shift_by, to_offset)) != 1:
        raise click.UsageError(
            "Give one of --to-earliest, --to-latest, --to-datetime and --shift-by, or --to-offset."
        )
    with _opened(name, topics, no_timeout=reprocess) as (store, parts, problems):
        if problems:
            raise RelayError(f"{'; '.join(problems)}.", fix="Name the topics to reset with --topic.")
        parts = _only(parts, numbers) if numbers else parts
        if to_datetime:
            moves = store.at_time(parts, to_datetime)
        elif shift_by is not None:
            moves = store.shifted(parts, shift_by)
        elif to_offset is not None:
            if len(parts) > 1:
                raise click.UsageError("--to-offset needs one --topic and one --partition.")
            moves = {part: min(max(to_offset, part.earliest), part.latest) for part in parts}
        else:
            moves = {part: part.earliest if to_earliest else part.latest for part in parts}
        if execute:
            ids, unprocessed = store.reset(moves, reprocess=reprocess, reason=reason), 0
        else:
            store.check(moves, reprocess=reprocess)
            ids, unprocessed = store.count_ids(moves) if reprocess else (0, 0)
    if as_json:
        say_json({"sink": name, "executed": execute, "moves": describe_moves(moves), "forgotten_ids": ids})
        return
    _print(moves, reprocess)
    if reprocess:
        say(f"{ids} event id(s) {'were' if execute else 'would be'} forgotten.")
    if unprocessed:
        say(f"{unprocessed} of those inbox rows are unprocessed. Each comes back only if Kafka still has it.")
    if execute:
        say(f"The offsets are reset. Start sink {name} again.")
    else:
        say_preview()


def _only(parts: list[PartitionOffsets], numbers: Sequence[int]) -> list[PartitionOffsets]:
    if len({part.topic for part in parts}) > 1:
        raise click.UsageError("--partition needs one --topic.")
    if unknown := set(numbers) - {part.partition for part in parts}:
        raise RelayError(f"{parts[0].topic} has no partition {min(unknown)}.")
    if all(part.stored is None for part in parts):
        raise RelayError(
            f"The sink has no offsets for {parts[0].topic}.", fix="Reset all its partitions at once."
        )
    return [part for part in parts if part.partition in numbers]


def _print(moves: Moves, reprocess: bool) -> None:
    def effect(part: PartitionOffsets, offset: int) -> str:
        if part.next is None or part.next == offset:
            return ""
        if offset > part.next:
            return f"skips {offset - part.next}"
        return f"{'applies' if reprocess else 'reads'} {min(part.next, part.latest) - offset} again"

    rows = [(*part.key, part.next, offset, effect(part, offset)) for part, offset in moves.items()]
    say_table(["Topic", "Partition", "From", "To", "Effect"], rows)
    for part, offset in moves.items():
        if part.skipped_from is not None and offset > part.skipped_from:
            say(f"Partition {part.partition} of {part.topic}: records skipped below {offset} are given up.")
