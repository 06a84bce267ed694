"""Checks the outbox table: its mapping, its index and the sequence of its order column."""

import re

import psycopg
from psycopg import sql

from relay.config import Settings
from relay.errors import ConfigError
from relay.errors.text import describe
from relay.ops.doctor import transactions
from relay.ops.doctor.proposal import check_mapped_values, propose
from relay.ops.doctor.report import AGAIN, MIGRATE, Fix, Report, setting
from relay.ops.doctor.topics import OutboxTopics, PinRow
from relay.outbox.store import RESTART, SEQUENCE_WENT_BACK, Store, deletes, open_store, store_for
from relay.outbox.store.base import find_mode
from relay.outbox.store.history import History
from relay.outbox.store.mapping import ORDER_COLUMN, Mapping, describes_own_table, map_outbox
from relay.outbox.store.row_security import find_restriction
from relay.outbox.store.setup import outbox_steps
from relay.outbox.store.tables import command_for
from relay.postgres.catalog import find_table, index_is_valid
from relay.postgres.connection import Connection
from relay.postgres.migrations import schema_of
from relay.postgres.queries import Queries, fragment

_DOCTOR = Queries("ops/doctor")
_EVENT_ID_COLUMN = "relay_event_id"
_NEVER_PROPOSED = ("outbox.time_zone", "outbox.topic_map", "outbox.key_path", "outbox.header_columns")
_LARGEST = {"smallint": 2**15 - 1, "integer": 2**31 - 1, "bigint": 2**63 - 1}


def check_table(report: Report, conn: Connection, settings: Settings) -> Mapping | None:
    report.ran("table")
    name = settings.outbox.table
    table = find_table(conn, name, "outbox.table")
    if table:
        try:
            mapping = map_outbox(conn, settings)
            mapping.check_values(conn)
            return mapping
        except psycopg.errors.InsufficientPrivilege:
            return mapping  # a marker's type is in a schema that the rights check will name
        except ConfigError as error:
            # The proposal below comes with SQL of its own.
            problem = error.problem if error.sql else error.explanation
            if error.setting in _NEVER_PROPOSED:
                report.add("error", "table", problem, AGAIN)
                return None
    else:
        problem = f"There is no table {name}."
        likely = [found for (found,) in conn.run(_DOCTOR["likely_outboxes"])]
        if not likely:
            report.add("error", "table", problem, AGAIN if describes_own_table(settings) else MIGRATE)
            return None
        problem += f" There is {', '.join(likely[:5])}."
        name = likely[0]
        table = find_table(conn, name, "outbox.table")
        assert table
    proposal = propose(conn, table, name, settings.outbox, schema_of(settings.database))
    if proposal.statements:
        need = (
            f"{table} lacks an order column or a marker. This adds what it lacks without rewriting it; run it as "
            "the table's owner. Rows that were sent before then need `relay baseline`."
        )
        report.add("error", "table", need, proposal.statements)
    advice = "These settings are guessed from its columns, so read them before you use them."
    report.add("error", "table", " ".join([problem, advice, *proposal.open_points]), proposal.settings)
    return None


def check(
    report: Report, conn: Connection, settings: Settings, mapping: Mapping, role: str | None, *, usable: bool
) -> OutboxTopics:
    """Checks a table that fits its mapping, and returns its topics.

    `usable` says that the relay's schema is up to date and that no right is missing.
    """
    report.ran("index", "sequence")
    table, store = mapping.table, store_for(conn, settings, mapping)
    index = store.index_name
    indexed = index_is_valid(conn, table.schema, index) if index else True
    if not indexed:
        state = "has no index for these settings" if indexed is None else f"has an unfinished index, {index}"
        report.add("error", "index", f"{table} {state}.", MIGRATE)
    [(unlogged, others)] = conn.run(_DOCTOR["table_traits"], oid=table.oid, index=index or "")
    # A switch to a cursor still needs the lane index.
    is_replaced = (
        indexed if index else usable and (mode := find_mode(conn, settings, mapping.name)) and mode.has_cursor
    )
    for other in others if is_replaced else ():
        problem = (
            f"{other} was built for other settings, and slows every insert. Once no publisher has those:"
        )
        how = "" if table.partitioned else "CONCURRENTLY "
        report.add("warning", "index", problem, Fix("sql", f"DROP INDEX {how}{other};"))
    if unlogged:
        problem = f"{table} is unlogged, so a crash empties it. The fix locks it while it is rewritten."
        report.add("warning", "table", problem, Fix("sql", f"ALTER TABLE {table} SET LOGGED;"))
    if restriction := find_restriction(conn, settings, table, role):
        report.add(
            "warning", "table", f"On {mapping.name}, {restriction.problem}.", Fix("sql", restriction.fix)
        )
    _check_event_ids(report, conn, mapping)
    _check_sequence(report, conn, mapping)
    if usable:
        check_mapped_values(report, conn, mapping)
    if usable and transactions.check_setting(report, conn, settings, mapping.name) and indexed:
        _check_publishing(report, conn, settings, mapping)
    return _outbox_topics(store, indexed=bool(indexed), has_pins=usable)


def _check_event_ids(report: Report, conn: Connection, mapping: Mapping) -> None:
    column, table = mapping.columns["event_id"], mapping.table
    is_order = column == mapping.columns["id"]
    if not (is_order or conn.value(_DOCTOR["is_numbered"], oid=table.oid, column=column.name)):
        return
    problem = (
        f"The event ids in {column.name!r} come from a sequence. After a restore from a backup, or beside another "
        "service or tenant that counts from 1, new events get ids that a sink has seen, and it drops them as repeats. "
        'Until that is fixed, set sinks.NAME.on_id_collision = "park" in each sink that reads them. '
    )
    added = table.columns.get(_EVENT_ID_COLUMN)
    if added and added != column:
        problem += "To fix it, change this setting while no event is pending, and migrate."
        fix = setting(("outbox", "columns"), {"event_id": _EVENT_ID_COLUMN})
    else:
        problem += (
            "To fix it, add a column of random ids, which does not rewrite the table. Once the rows from before "
            f'are published, stop the publishers, set outbox.columns.event_id = "{_EVENT_ID_COLUMN}", and migrate.'
        )
        adding = fragment(
            "ops/doctor", "add_event_id", table=table.identifier, column=sql.Identifier(_EVENT_ID_COLUMN)
        )
        fix = Fix("sql", adding.as_string() + ";")
    report.add("warning", "sequence", problem, fix)


def _check_sequence(report: Report, conn: Connection, mapping: Mapping) -> None:
    column, table = mapping.columns["id"], mapping.table
    sequence = mapping.find_sequence(conn)
    if sequence is None:
        default = conn.value(_DOCTOR["default_of"], oid=table.oid, column=column.name) or ""
        if re.search(r"now\(|timestamp", default, re.IGNORECASE):
            why = "comes from the clock: now() ties within a transaction, and clocks go back"
        else:
            why = "does not come from a sequence, so the order is only as good as the writers' numbers"
        _suggest_order_column(report, mapping, f"The order column {column.name!r} {why}.")
        return
    [(cycles, highest, last)] = conn.run(_DOCTOR["sequence_traits"], oid=sequence.oid)
    if sequence.cache > 1:
        problem = (
            f"{sequence.name} has CACHE {sequence.cache}: each session takes a block of ids, so an aggregate's "
            "later event can get the lower id."
        )
        report.add("warning", "sequence", problem, Fix("sql", f"ALTER SEQUENCE {sequence.name} CACHE 1;"))
    if cycles:
        problem = f"{sequence.name} cycles, and new events would then come before old ones."
        report.add("warning", "sequence", problem, Fix("sql", f"ALTER SEQUENCE {sequence.name} NO CYCLE;"))
    if sequence.increment != 1:
        why = (
            "counts down"
            if sequence.increment < 0
            else "is how an ORM takes blocks of ids and uses them out of order"
        )
        _suggest_order_column(report, mapping, f"{sequence.name} steps by {sequence.increment}, which {why}.")
    elif last and last > 0.8 * min(highest, _LARGEST[column.type]):
        problem = f"{sequence.name} is at {last:,}, near its end, where inserts fail."
        statements = [f"ALTER SEQUENCE {sequence.name} AS bigint NO MAXVALUE;"]
        if column.type != "bigint":
            problem += " The fix locks the table while it is rewritten."
            statements.insert(0, f"ALTER TABLE {table} ALTER {column.identifier.as_string()} TYPE bigint;")
        report.add("warning", "sequence", problem, Fix("sql", "\n".join(statements)))


def _suggest_order_column(report: Report, mapping: Mapping, problem: str) -> None:
    if ORDER_COLUMN not in mapping.table.columns:
        problem += f' Add a column of its own, set outbox.columns.id = "{ORDER_COLUMN}", and migrate.'
        report.add("warning", "sequence", problem, Fix("sql", mapping.adding_order()))
    else:
        report.add("warning", "sequence", problem, setting(("outbox", "columns"), {"id": ORDER_COLUMN}))


def _check_publishing(report: Report, conn: Connection, settings: Settings, mapping: Mapping) -> None:
    """Makes the checks that a publisher makes when it starts."""
    try:
        if any(outbox_steps(conn, settings)):
            report.add("error", "table", f"{mapping.table} is not set up for these settings.", MIGRATE)
            return
        outbox = open_store(conn, settings)
        if outbox.sequence_went_back():
            restart = Fix("shell", command_for(outbox, RESTART))
            report.add("error", "sequence", f"In {mapping.name}, {SEQUENCE_WENT_BACK}:", restart)
        transactions.check_owner(report, outbox)
        if lost := deletes.Deletes(outbox).count():
            clear = Fix("shell", command_for(outbox, deletes.CLEAR))
            report.add("warning", "table", f"In {mapping.name}, {deletes.explain(lost)}.", clear)
        outbox.check_writable()
    except ConfigError as error:
        report.add_error("table", error)
    except psycopg.errors.ObjectNotInPrerequisiteState as error:
        fix = Fix("sql", f"ALTER TABLE {mapping.table} REPLICA IDENTITY FULL;")
        report.add("error", "table", describe(error), fix)


def _outbox_topics(store: Store, *, indexed: bool, has_pins: bool) -> OutboxTopics:
    """The topics of the settings, of the oldest pending rows and of the table's last pages."""
    conn, outbox = store.conn, store.settings.outbox
    sizes = dict.fromkeys([*outbox.topic_map.values(), *([] if "{" in outbox.topic else [outbox.topic])], 0)
    queries = Queries("ops/doctor", schema=schema_of(store.settings.database))
    for topic, size in History(store).sample_topics(with_pending=indexed):
        sizes[topic] = max(size, sizes.get(topic, 0))
    pins = {topic: PinRow(*pin) for topic, *pin in conn.run(queries["pins"])} if has_pins else {}
    return OutboxTopics(sizes, pins)
