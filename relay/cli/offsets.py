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
from relay.config.values import TOPIC_RULE, is_legal_topic
from relay.errors import RelayError
from relay.inbox.consumer.jumps import accept_arguments, back_arguments
from relay.inbox.consumer.offsets import reset_command
from relay.kafka.cluster import Cluster
from relay.ops.offsets import Moves, Place, SinkOffsets, describe_moves
from relay.postgres.connection import connect

_KAFKA_TIMEOUT = 10.0

_topic_option = click.option(
    "--topic", "topics", multiple=True, metavar="T", help="Only this topic; may be repeated."
)


@click.group()
def offsets() -> None:
    """Where a sink reads, and moving that."""


@contextmanager
def _opened(
    name: str, topics: Sequence[str], *, patient: bool = False
) -> Iterator[tuple[SinkOffsets, list[Place], list[str]]]:
    if not all(map(is_legal_topic, topics)):
        raise click.BadParameter(TOPIC_RULE, param_hint="--topic")
    settings = load_settings(sink=name)
    with connect(settings.database, patient=patient) as conn:
        store = SinkOffsets(conn, settings, Cluster(settings, _KAFKA_TIMEOUT), name)
        if not (names := topics or store.topics()):
            raise RelayError(
                f"Sink {name} has no offsets and no topics.", fix="Check its name, or give --topic."
            )
        yield store, *store.places(names)


@offsets.command()
@click.argument("name")
@_topic_option
@json_option
def show(name: str, topics: tuple[str, ...], as_json: bool) -> None:
    """Show each partition's offsets, in the database and in Kafka, and its lag."""
    with _opened(name, topics) as (store, places, problems):
        members = store.members()
    if as_json:
        partitions = [{**asdict(place), "lag": place.lag} for place in places]
        group = {"sink": name, "group": store.group, "members": members}
        say_json({**group, "partitions": partitions, "problems": problems})
    else:
        headings = ["Topic", "Partition", "Stored", "Committed", "Earliest", "Latest", "Lag", "Note"]
        rows = [(*p.key, p.stored, p.committed, p.earliest, p.latest, p.lag, _note(p)) for p in places]
        say_table(headings, rows, f"Sink {name}: group {store.group} has {members} member(s)")
        for problem in problems:
            say(f"Cannot be read: {problem}")
        for place in places:
            if place.gap:
                say(f"To accept the gap, stop the sink, then: {reset_command(name, place.key)}")
            if place.skipped_from is not None:
                back = shlex.join(back_arguments(name, place.key, place.skipped_from))
                accept = shlex.join(accept_arguments(name, place.key))
                say(f"To read the skipped records, stop the sink, then: relay {back}")
                say(f"To do without them, stop the sink, then: relay {accept}")
    if problems or any(place.gap for place in places):
        exit_for_attention()


def _note(place: Place) -> str:
    if place.gap:
        return f"gap: {place.gap}"
    if place.skipped:
        return f"{place.skipped} skipped from {place.skipped_from}"
    if place.next is None:
        return "not started"
    if place.ignored:
        return "the group's offset is ignored"
    if place.next != place.stored:
        return f"will start at {place.next}"
    return f"ids pruned below {place.pruned_below}" if place.pruned_below else ""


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
    with _opened(name, topics, patient=reprocess) as (store, places, problems):
        if problems:
            raise RelayError(f"{'; '.join(problems)}.", fix="Name the topics to reset with --topic.")
        places = _only(places, numbers) if numbers else places
        if to_datetime:
            moves = store.at_time(places, to_datetime)
        elif shift_by is not None:
            moves = store.shifted(places, shift_by)
        elif to_offset is not None:
            if len(places) > 1:
                raise click.UsageError("--to-offset needs one --topic and one --partition.")
            moves = {place: min(max(to_offset, place.earliest), place.latest) for place in places}
        else:
            moves = {place: place.earliest if to_earliest else place.latest for place in places}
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


def _only(places: list[Place], numbers: Sequence[int]) -> list[Place]:
    if len({place.topic for place in places}) > 1:
        raise click.UsageError("--partition needs one --topic.")
    if unknown := set(numbers) - {place.partition for place in places}:
        raise RelayError(f"{places[0].topic} has no partition {min(unknown)}.")
    if all(place.stored is None for place in places):
        raise RelayError(
            f"The sink has no offsets for {places[0].topic}.", fix="Reset all its partitions at once."
        )
    return [place for place in places if place.partition in numbers]


def _print(moves: Moves, reprocess: bool) -> None:
    def effect(place: Place, offset: int) -> str:
        if place.next is None or place.next == offset:
            return ""
        if offset > place.next:
            return f"skips {offset - place.next}"
        return f"{'applies' if reprocess else 'reads'} {min(place.next, place.latest) - offset} again"

    rows = [(*place.key, place.next, offset, effect(place, offset)) for place, offset in moves.items()]
    say_table(["Topic", "Partition", "From", "To", "Effect"], rows)
    for place, offset in moves.items():
        if place.skipped_from is not None and offset > place.skipped_from:
            say(f"Partition {place.partition} of {place.topic}: records skipped below {offset} are given up.")
