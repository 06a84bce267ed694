import os
import platform
import time
from pathlib import Path

import click

from bench import (
    backlog,
    calls,
    cursor,
    footprint,
    formats,
    latency,
    recovery,
    scheduled,
    sinks,
    tenants,
    triage,
)
from bench.contenders import BY_DEFAULT, CONTENDERS
from bench.lab import Lab
from bench.report import Report

COMPARISONS = {"backlog": backlog.compare, "latency": latency.compare}
OWN_TARGETS = {
    "hot": backlog.hot_aggregate,
    "sink": sinks.throughput,
    "webhooks": calls.webhooks,
    "tenants": tenants.many_outboxes,
    "avro": formats.avro,
    "parking": sinks.parking,
    "triage": triage.causes,
    "large-events": sinks.large_events,
    "held": latency.held_rows,
    "snapshot": latency.open_snapshot,
    "long-writer": cursor.long_writer,
    "kept": cursor.rows_kept,
    "standby": cursor.standby,
    "scheduled": scheduled.waiting_events,
    "recovery": recovery.bounds,
    "idle": footprint.idle,
    "commits": footprint.commit_rate,
    "large-table": backlog.large_table,
}
CHARTED = (backlog.RATE, latency.P50, backlog.MEMORY)


@click.command()
@click.argument("parts", nargs=-1, type=click.Choice([*COMPARISONS, *OWN_TARGETS, "restarts"]))
@click.option("--events", default=1_000_000, show_default=True, help="The size of a backlog.")
@click.option("--runs", default=3, show_default=True, help="Each figure is the median of this many.")
@click.option(
    "--only",
    multiple=True,
    type=click.Choice(list(CONTENDERS)),
    help="Compare only these. The released commit runs only if it is named.",
)
@click.option("--output", default="build/bench", show_default=True, type=click.Path(path_type=Path))
def main(parts, events, runs, only, output):
    """Measure PARTS, or all but the rolling restarts. Leave the machine alone meanwhile."""
    if "restarts" in parts:
        from bench import restarts

        restarts.main()
        if not (parts := [part for part in parts if part != "restarts"]):
            return
    began, report = time.monotonic(), Report()
    output.mkdir(parents=True, exist_ok=True)

    def say(text):
        click.echo(f"{time.monotonic() - began:6.0f} s  {text}", err=True)

    with Lab(events, runs, say, only or BY_DEFAULT) as lab:
        say(f"{os.cpu_count()} cores, Python {platform.python_version()}, {lab.postgres.bin}")
        for part in parts or [*COMPARISONS, *OWN_TARGETS]:
            if part in COMPARISONS:
                COMPARISONS[part](lab, report, list(only or BY_DEFAULT))
            else:
                OWN_TARGETS[part](lab, report)
            (output / "results.md").write_text(report.markdown() + "\n", encoding="utf-8")
            if charted := [h for h in CHARTED if any(h in figures for figures in report.contenders.values())]:
                report.chart(output / "chart.svg", charted)
    click.echo(report.markdown())
    say(f"The results are in {output}")


main(prog_name="./dev bench")
