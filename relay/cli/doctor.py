"""`relay doctor`: runs the checks and prints their findings."""

import click

from relay.cli.common import load_settings, outbox_option
from relay.cli.output import exit_for_attention, json_option, say, say_json
from relay.errors import EXIT_CONFIG, ConfigError, InvalidSettings
from relay.ops.doctor import Report, examine
from relay.ops.doctor.report import AGAIN


@click.command()
@click.option("--sink", metavar="NAME", help="Also check this sink, which need not be in the settings.")
@click.option("--topic", "topics", multiple=True, help="A topic of that sink; may be repeated.")
@click.option("--role", metavar="NAME", help="Check this role's rights, not those of the one that connects.")
@outbox_option
@json_option
def doctor(sink: str | None, topics: tuple[str, ...], role: str | None, as_json: bool) -> None:
    """Check settings, tables, rights and topics, and print the fix for each finding. Changes nothing."""
    if topics and not sink:
        raise click.UsageError("--topic names a topic of --sink. Give both.")
    try:
        settings = load_settings({("sinks", sink or "", "topics"): ",".join(topics) or None}, sink=sink)
    except ConfigError as error:
        report = Report()
        for each in error.errors if isinstance(error, InvalidSettings) else [error]:
            report.add("error", "settings", each.explanation, AGAIN)
    else:
        report = examine(settings, role)
    if as_json:
        findings = [finding.public() for finding in report.findings]
        say_json({"ok": not report.needs_attention, "checked": report.checked, "findings": findings})
    else:
        _print(report)
    if report.has_error("settings"):
        raise click.exceptions.Exit(EXIT_CONFIG)
    if report.needs_attention:
        exit_for_attention()


def _print(report: Report) -> None:
    for finding in report.findings:
        say(f"{finding.level.upper()} {finding.check}: {finding.problem}\n")
        # Not indented: a name in a fix may span lines, and must be pasted as it is.
        say(f"{finding.fix.text}\n")
    troubled = {finding.check for finding in report.findings if finding.level != "note"}
    if passed := [check for check in report.checked if check not in troubled]:
        say(f"Passed: {', '.join(passed)}.")
    count = sum(finding.level != "note" for finding in report.findings)
    say(f"{count} finding(s) need attention. Run this again after fixing them." if count else "All is well.")
