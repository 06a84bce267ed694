"""The read-only checks of `relay doctor`. A check is skipped if one that it depends on has failed."""

import difflib
import os
import shlex

import psycopg

from relay.config import Settings
from relay.config.loading import known_variables
from relay.errors import ConfigError, Unavailable
from relay.errors.text import describe
from relay.kafka.cluster import Cluster
from relay.ops.doctor import database, outbox, registry, rights, sinks, tenants, topics, transactions
from relay.ops.doctor.report import AGAIN, MIGRATE, Fix, Report
from relay.outbox.store.mapping import Mapping
from relay.postgres.connection import Connection
from relay.postgres.credentials import connection_parameters

__all__ = ["Report", "examine"]


def examine(settings: Settings, role: str | None = None) -> Report:
    """Runs every check. `role` is the one whose rights are checked, if it is not the one that connects."""
    report, cluster = Report(), Cluster(settings, timeout=10)
    _check_variables(report, settings)
    handlers = sinks.check_settings(report, settings)
    outbox_topics = topics.OutboxTopics()
    try:
        if not settings.database.password_command:
            connection_parameters(settings.database)
        if conn := database.reach(report, settings):
            with conn:
                mappings = _mappings(report, conn, settings) if settings.outbox.enabled else []
                rights.check(report, conn, settings, mappings, role)
                usable = database.check_schema(report, conn, settings) and not report.has_error("rights")
                for own, mapping in mappings:
                    with tenants.contained(report, conn, own):
                        outbox_topics += outbox.check(report, conn, own, mapping, role, usable=usable)
                if usable and settings.outbox.enabled:
                    tenants.check_emit(report, conn, settings)
                if usable:
                    sinks.check_tables(report, conn, settings, handlers)
    except ConfigError as error:
        report.add_error("settings", error)
    except (psycopg.Error, Unavailable) as error:
        report.add("error", "database", f"The checks were cut short: {describe(error)}", AGAIN)
    written: list[str] = []
    try:
        written = topics.check(report, cluster, settings, outbox_topics)
        if settings.outbox.enabled and settings.outbox.transactional:
            transactions.check_kafka(report, cluster, settings, written)
    except ConfigError as error:
        report.add_error("settings", error)
    except Unavailable as error:
        command = ["kafka-broker-api-versions.sh", "--bootstrap-server", settings.kafka.brokers]
        problem = (
            f"{describe(error)}. Check kafka.brokers, kafka.properties and the brokers' advertised.listeners."
        )
        report.add("error", "kafka", problem, Fix("shell", shlex.join(command)))
    registry.check(report, settings, written)
    # Every other fix comes first, since migrate builds on the table and the settings as they then are.
    report.findings.sort(key=lambda finding: (finding.level != "error", finding.fix == MIGRATE))
    return report


def _mappings(report: Report, conn: Connection, settings: Settings) -> list[tuple[Settings, Mapping]]:
    """Each outbox that fits the settings, with its own."""
    found = []
    for own in tenants.each_settings(report, conn, settings):
        with tenants.contained(report, conn, own):
            found += [(own, mapping)] if (mapping := outbox.check_table(report, conn, own)) else []
    return found


def _check_variables(report: Report, settings: Settings) -> None:
    """Warns of misspelt RELAY_ variables, which a daemon ignores silently."""
    report.ran("settings")
    known = known_variables(settings)
    for name in sorted(os.environ):
        if name.startswith("RELAY_") and name not in known and name.isidentifier():
            for near in difflib.get_close_matches(name, known, 1, cutoff=0.9):
                fix = Fix("shell", f'export {near}="${name}"; unset {name}')
                report.add("warning", "settings", f"{name} is not a setting, and is ignored.", fix)
