"""`relay saga`: lists, shows, retries and resolves sagas."""

import json
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from typing import get_args

import click

from relay.cli.common import load_settings
from relay.cli.output import execute_option, json_option, say, say_json, say_preview, say_table, span
from relay.postgres.connection import connect
from relay.saga.machine import FINISHED, State, Status, current_step
from relay.saga.repair import Sagas, summary
from relay.saga.store import Instance

_STATUSES = get_args(Status)
_name_option = click.option("--saga", "name", metavar="NAME", help="Only sagas of this definition.")


@click.group()
def saga() -> None:
    """Look at sagas, and free the stuck ones."""


@contextmanager
def _sagas() -> Iterator[Sagas]:
    database = load_settings().database
    with connect(database) as conn:
        yield Sagas(conn, database)


@saga.command("list")
@_name_option
@click.option("--status", "statuses", type=click.Choice(_STATUSES), multiple=True, help="May be repeated.")
@click.option("--all", "everything", is_flag=True, help="Finished ones too.")
@click.option("--limit", type=click.IntRange(1, 1_000_000), default=100, show_default=True)
@json_option
def list_(name: str | None, statuses: tuple[str, ...], everything: bool, limit: int, as_json: bool) -> None:
    """List unfinished sagas: the stuck ones, then the newest."""
    wanted = statuses or [status for status in _STATUSES if everything or status not in FINISHED]
    with _sagas() as sagas:
        found = sagas.newest(name, wanted, limit + 1)
    if as_json:
        say_json([summary(instance) for instance in found[:limit]])
    elif found:
        rows = [
            (
                each.saga.name,
                each.saga.version,
                each.saga_id,
                each.state.status,
                _work(each, each.state),
                span((each.read_at - each.started_at).total_seconds()),
                each.state.error or each.state.cause,
            )
            for each in found[:limit]
        ]
        say_table(["Saga", "Definition", "Id", "Status", "At", "Age", "Why"], rows)
    else:
        say("No saga matches." if statuses or everything else "No saga is unfinished. --all lists the rest.")
    if len(found) > limit:
        click.echo(f"There are more than {limit}. Raise --limit to see them.", err=True)


@saga.command()
@click.argument("saga_id")
@_name_option
@json_option
def show(saga_id: str, name: str | None, as_json: bool) -> None:
    """Show a saga's data, and a timeline of its steps, attempts and errors."""
    with _sagas() as sagas:
        instance = sagas.one(saga_id, name)
        data, timeline = sagas.data(instance), sagas.timeline(instance)
    if as_json:
        say_json({**summary(instance), "data": data, "timeline": timeline})
        return
    fields = {**summary(instance), "data": json.dumps(data, ensure_ascii=False)}
    say("\n".join(f"{field}: {value}" for field, value in fields.items() if value is not None) + "\n")
    say_table(["At", "What", "Step", "Action", "Attempt", "Detail"], [[*line.values()] for line in timeline])
    if instance.state.status == "stuck":
        which = ["--saga", instance.saga.name, *["--"] * saga_id.startswith("-"), saga_id]
        say(f"\nOnce the cause is fixed: relay saga retry {shlex.join(which)}")


@saga.command()
@click.argument("ids", nargs=-1, metavar="[SAGA_ID]...")
@_name_option
@click.option("--all", "everything", is_flag=True, help="Every stuck saga.")
def retry(ids: tuple[str, ...], name: str | None, everything: bool) -> None:
    """Send a stuck saga's command again, with a new set of retries."""
    if bool(ids) == everything:
        raise click.UsageError("Say which sagas: either ids or --all.")
    with _sagas() as sagas:
        stuck = sagas.newest(name, ["stuck"], None) if everything else [sagas.stuck(id_, name) for id_ in ids]
        count = sum(map(sagas.retry, stuck))
    say(f"Asked for a retry of {count} saga(s). A running daemon does it within seconds.")


def _json_object(_context: click.Context, _option: click.Parameter, text: str | None) -> str | None:
    try:
        if text is None or isinstance(json.loads(text), dict):
            return text
    except (ValueError, RecursionError):
        pass
    raise click.BadParameter('write a JSON object, such as \'{"label": "A17"}\'')


@saga.command()
@click.argument("saga_id")
@_name_option
@click.option(
    "--as",
    "outcome",
    type=click.Choice(["succeeded", "declined"]),
    required=True,
    help="succeeded: its work is done. declined: it did not happen, and never will.",
)
@click.option("--reason", required=True, help="For the timeline and the audit log.")
@click.option("--data", metavar="JSON", callback=_json_object, help="What the reply would have added.")
@execute_option
def resolve(
    saga_id: str, name: str | None, outcome: str, reason: str, data: str | None, execute: bool
) -> None:
    """State the outcome of the step that a saga is stuck on. The saga goes on from there."""
    with _sagas() as sagas:
        stuck = sagas.stuck(saga_id, name)
        resolution = sagas.resolution(stuck, succeeded=outcome == "succeeded", reason=reason)
        if execute:
            sagas.resolve(stuck, resolution, reason, data)
    ending = "completed" if resolution.state.action == "do" else "compensated"
    following = _work(stuck, resolution.state) or f"it ends as {ending}"
    say(
        f"{_work(stuck, stuck.state)} {'counts' if execute else 'would count'} as {outcome}. Next: {following}."
    )
    if not execute:
        say_preview()


def _work(instance: Instance, state: State) -> str | None:
    step = current_step(instance.saga, state)
    if step is None:
        return None
    return f"{step.name} ({step.command if state.action == 'do' else step.compensation})"
