"""Checks each sink's handler, tables and timeouts."""

from relay.config import Settings, SinkSettings
from relay.config.formats import FORMATS
from relay.errors import ConfigError
from relay.inbox.consumer.protocols import group_properties
from relay.inbox.handlers.base import Handler
from relay.inbox.outbound.dispatcher import build_endpoint
from relay.inbox.service import build_handler
from relay.inbox.setup import inbox_steps, open_inbox
from relay.ops.doctor.report import MIGRATE, Report, setting
from relay.postgres.connection import Connection, opening
from relay.saga.orchestrator import Orchestrator

_POLL_INTERVAL = "max.poll.interval.ms"


def check_settings(report: Report, settings: Settings) -> list[Handler]:
    """Returns the handlers that load."""
    handlers = []
    for name, sink in settings.sinks.items():
        report.ran("sinks")
        if not sink.topics:
            fix = setting(("sinks", name), {"topics": ["outbox.event.order"]})
            report.add("error", "sinks", f"Sink {name} has no topics. Name them, as in:", fix)
        _check_time_budget(report, settings, name)
        _suggest_decoding(report, name, sink)
        try:
            group_properties(settings, name, 1)
            if sink.calls_out:
                _check_calls(report, settings, name)
            handler = Orchestrator(settings, reply_to="") if sink.sagas else build_handler(settings, name)
            handlers += [handler] if handler else []
        except ConfigError as error:
            report.add_error("sinks", error)
    return handlers


def _check_calls(report: Report, settings: Settings, name: str) -> None:
    """Loads the function, or reads the webhook's files. It makes no call, since none can be undone."""
    build_endpoint(settings, name)
    webhook, grace = settings.sinks[name].webhook, settings.daemon.grace
    if webhook and webhook.timeout >= grace:
        problem = (
            f"A call of sink {name} may take {webhook.timeout:g} s (webhook.timeout), and a stop waits {grace:g} s "
            "(daemon.grace). A call that it cuts off is made again."
        )
        report.add("warning", "sinks", problem, setting(("daemon",), {"grace": f"{webhook.timeout + 5:g}s"}))


def _suggest_decoding(report: Report, name: str, sink: SinkSettings) -> None:
    """The formats that use a registry always decode, and so does an upsert where its column needs it."""
    entry = FORMATS[sink.format]
    if entry.has_types and not (
        entry.may_use_registry or sink.upsert or "decode_types" in sink.model_fields_set
    ):
        problem = (
            f"Sink {name} gets decimals as Base64 and times as numbers, if its records' schemas have any. "
            "Unless its code expects that, have them decoded:"
        )
        report.add("note", "sinks", problem, setting(("sinks", name), {"decode_types": True}))


def _check_time_budget(report: Report, settings: Settings, name: str) -> None:
    sink, given = settings.sinks[name], settings.kafka.properties.get(_POLL_INTERVAL, "")
    interval = int(given) / 1000 if given.isdigit() else 300
    longest = sink.batch_time + sink.handler_timeout
    if longest >= interval:
        problem = (
            f"A batch of sink {name} may take {longest:g} s (batch_time and handler_timeout), and a rebalance "
            f"waits {interval:g} s for it ({_POLL_INTERVAL}). A slow batch would cost the sink its partitions."
        )
        enough = min(int(2000 * longest), 86_400_000)
        report.add("warning", "sinks", problem, setting(("kafka", "properties"), {_POLL_INTERVAL: enough}))
    if 2 * sink.batch_time > settings.daemon.grace:
        problem = (
            f"Sink {name} aims at batches of {sink.batch_time:g} s (batch_time), and a stop rolls a batch back "
            f"after {settings.daemon.grace / 2:g} s (half of daemon.grace). Its work would be done twice."
        )
        report.add("warning", "sinks", problem, setting(("daemon",), {"grace": f"{3 * sink.batch_time:g}s"}))
    if sink.python_batch and sink.batch_time >= sink.handler_timeout:
        problem = (
            f"Sink {name} sizes its batches for {sink.batch_time:g} s (batch_time), and its handler is given "
            f"{sink.handler_timeout:g} s (handler_timeout). Batches would time out."
        )
        fix = setting(("sinks", name), {"batch_time": f"{sink.handler_timeout / 4:g}s"})
        report.add("warning", "sinks", problem, fix)


def check_tables(report: Report, conn: Connection, settings: Settings, handlers: list[Handler]) -> None:
    if not settings.sinks:
        return
    try:
        if any(inbox_steps(conn, settings)):
            report.add("error", "sinks", f"The table {settings.inbox.table} is not set up.", MIGRATE)
            return
    except ConfigError as error:  # the table that the settings name cannot become an inbox
        report.add("error", "sinks", error.explanation, setting(("inbox",), {"table": "relay_inbox"}))
        return
    try:
        open_inbox(conn, settings)
    except ConfigError as error:
        report.add_error("sinks", error)
        return
    for handler in handlers:
        try:
            with conn.atomic(opening(settings.database.timeout)):
                handler.check(conn)
        except ConfigError as error:
            report.add_error("sinks", error)
