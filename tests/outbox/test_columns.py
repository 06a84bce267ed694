"""A mapped column's type is checked, and a proposed column's values too."""

import tomllib

import psycopg
import pytest

from relay.errors import ConfigError
from relay.ops.doctor import Report
from relay.ops.doctor.proposal import check_mapped_values
from relay.outbox.store.mapping import map_outbox
from relay.postgres.connection import connect
from tests.support.adoption import COMMON_OUTBOX, findings, load, migrate, publish
from tests.support.shapes import CAP, WATERMILL

LOB = """INSERT INTO outbox (aggregate_type, aggregate_id, event_type, event_id, payload)
         VALUES ('order', 'k', 'Made', gen_random_uuid(), lo_from_bytea(0, %s))"""


def with_payload(kind):
    return COMMON_OUTBOX.replace("payload jsonb", f"payload {kind}")


def follow_doctor(database, brokers, toml=""):
    """Runs the SQL that it proposes, and returns the finding with the settings."""
    found = [finding for finding in findings(database, brokers, toml) if finding.check == "table"]
    for finding in found[:-1]:
        database.execute(finding.fix.text)
    return found[-1]


@pytest.mark.parametrize("kind", ["oid", "lob"])
def test_a_large_object_is_refused_with_sql_that_gets_its_content_sent(
    relay, empty_database, new_role, topics, topic, kind
):
    database, toml = empty_database, f'outbox.topic = "{topic}"\n'
    role, url = new_role(database)
    database.execute(f"CREATE DOMAIN lob AS oid; {with_payload(kind)}")
    database.execute(f"GRANT INSERT ON outbox TO {role}; GRANT USAGE ON outbox_id_seq TO {role}")
    database.execute(LOB, [b"history"])
    database.execute("UPDATE outbox SET published_at = now(); SELECT lo_unlink(payload) FROM outbox")
    database.execute(LOB, [b"\xff before"])

    refusal = relay.run("migrate", database=database, settings=tomllib.loads(toml), expect=78).stderr
    database.execute(refusal.partition("\n\n")[2])
    with pytest.raises(ConfigError, match=r'Set outbox.columns.payload = "relay_payload"'):
        migrate(database, toml)
    fixed = toml + 'outbox.columns.payload = "relay_payload"'
    migrate(database, fixed)
    with psycopg.connect(url) as application:  # The relay's role cannot read this one's objects.
        application.execute(LOB, [b"after"])
    database.execute("SELECT relay.emit('order', 'k', 'Made', '{}')")

    publish(relay, database, toml, expect=78)
    assert topics.count(topic) == 0
    publish(relay, database, fixed)
    assert [record.value for record in topics.read(topic)] == [b"\xff before", b"after", b"{}"]


def test_a_pending_row_whose_object_is_gone_never_becomes_a_tombstone(empty_database):
    empty_database.execute(with_payload("oid"))
    empty_database.execute(LOB, [b"gone"])
    empty_database.execute("SELECT lo_unlink(payload) FROM outbox")
    with pytest.raises(ConfigError) as refusal:
        migrate(empty_database)
    with pytest.raises(psycopg.errors.UndefinedObject):
        empty_database.execute(str(refusal.value).partition("\n\n")[2])
    assert not empty_database.value("SELECT count(*) FROM pg_attribute WHERE attname = 'relay_payload'")


@pytest.mark.parametrize("kind", ["oid", "text"])
def test_doctor_proposes_a_copy_of_large_objects(relay, empty_database, brokers, topics, topic, kind):
    empty_database.execute(with_payload(kind))
    empty_database.execute(LOB, [b"content"])
    empty_database.execute("ALTER TABLE outbox RENAME payload TO body")
    toml = follow_doctor(empty_database, brokers, f'outbox.topic = "{topic}"').fix.text
    migrate(empty_database, toml)
    publish(relay, empty_database, toml)
    assert [record.value for record in topics.read(topic)] == [b"content"]


def test_doctor_warns_of_values_that_a_mapped_column_should_not_hold(empty_database):
    def warnings(toml=""):
        settings, report = load(toml, empty_database), Report()
        with connect(settings.database) as conn:
            check_mapped_values(report, conn, map_outbox(conn, settings))
        return report.findings

    empty_database.execute(with_payload("text"))
    empty_database.execute(LOB, [b"content"])
    empty_database.execute("UPDATE outbox SET event_id = ''")
    numbers, no_ids = warnings()
    assert "large objects" in numbers.problem and "'event_id' is empty" in no_ids.problem
    empty_database.execute(numbers.fix.text)
    assert warnings(f'{no_ids.fix.text}\npayload = "relay_payload"') == []
    empty_database.execute("SELECT lo_unlink(payload::oid) FROM outbox")  # Now it is only a number.
    assert warnings(no_ids.fix.text) == []


def test_each_mapped_column_refuses_the_types_that_cannot_work(empty_database):
    cases = {  # the setting: the types that it refuses, and some that it takes
        'columns.payload = "x"': ("oid oid[]", "xml bytea int text[]"),
        'columns.event_id = "x"': ("boolean date", "uuid bigint bytea oid"),
        'columns.aggregate_id = "x"': ("xml", "uuid bytea oid date"),
        'columns.event_type = "x"': ("oid", "smallint bytea"),
        'columns.aggregate_type = "x"': ("oid bytea text[]", "int name"),
        'columns.topic = "x"': ("oid bytea timestamp", "varchar int"),
        'columns.headers = "x"': ("oid int text[] xml", "json text bytea"),
        'header_columns.h = "x"': ("oid", "timestamptz bytea boolean"),
        'topic = "a.{x}"': ("oid bytea timestamptz int4range", "date uuid boolean"),
        'topic = "{x}"\ntopic_map.a = "b"': ("oid", "bytea"),
    }
    with connect(load("", empty_database).database) as conn:
        conn.execute(f"{COMMON_OUTBOX}; ALTER TABLE outbox ADD x text")
        for setting, (refused, taken) in cases.items():
            settings = load(f"[outbox]\n{setting}")
            for kind in f"{refused} {taken}".split():
                conn.execute(f"ALTER TABLE outbox DROP x, ADD x {kind}")
                try:
                    map_outbox(conn, settings).check_values(conn)
                except ConfigError as error:
                    assert kind in refused.split() and str(error).startswith("outbox."), (setting, error)
                else:
                    assert kind in taken.split(), setting


@pytest.mark.parametrize(
    ("column", "value", "ours", "instead", "why"),
    [
        ("event_id text", "NULL", "event_id", "id", "is empty in every sampled row"),
        (
            "event_id text",
            "CASE WHEN n < 3000 THEN n::text ELSE '' END",
            "event_id",
            "id",
            "is empty in some",
        ),
        ("message_id text", "n / 2", "event_id", "id", "has the same value"),
        ("aggregate_id text", "NULL", "aggregate_id", "stream_id", "is empty"),
        ("aggregate_type text", "''", "aggregate_type", "", "is empty"),
        ("event_type text", "NULL", "event_type", "", "is empty"),
        ("payload jsonb", "NULL", "payload", "body", "is empty"),
        ("created_at bigint", "1700000000", "created_at", "", "does not hold epoch milliseconds"),
        ("destination text", "'https://example.com/hook'", "topic", None, "has values that are not topic"),
        ("metadata text", "'a=b'", "headers", None, "has values that are not JSON"),
    ],
)
def test_a_column_whose_values_do_not_fit_is_not_proposed(
    empty_database, brokers, column, value, ours, instead, why
):
    name = column.split()[0]
    empty_database.execute(f"""
        CREATE TABLE my_outbox (id serial, stream_id text, body text, {column}, sent_at timestamptz);
        INSERT INTO my_outbox (stream_id, body, {name}) SELECT 'k', 'b', {value} FROM generate_series(1, 3000) n""")
    proposal = follow_doctor(empty_database, brokers)
    assert f"{name!r} is not proposed as {ours}: it {why}" in proposal.problem
    assert tomllib.loads(proposal.fix.text)["outbox"]["columns"].get(ours) == instead
    migrate(empty_database, proposal.fix.text)


def test_a_column_that_cannot_tell_pending_rows_is_no_marker(empty_database, brokers):
    empty_database.execute("""
        CREATE TABLE my_outbox (id serial, body text, status int, sent_at timestamptz NOT NULL);
        INSERT INTO my_outbox VALUES (1, 'b', 1, now()), (2, 'b', 2, now())""")
    assert "published_at" not in follow_doctor(empty_database, brokers).fix.text
    assert empty_database.value("SELECT count(*) FROM my_outbox WHERE published_at IS NULL") == 2


def test_the_status_of_cap(relay, empty_database, brokers, topics, topic):
    insert = "INSERT INTO cap.published VALUES (%s, 'v1', 'order.made', %s, 0, now(), NULL, %s)"
    empty_database.execute(CAP)
    empty_database.execute(insert, [1, "old", "Succeeded"])
    toml = follow_doctor(
        empty_database, brokers, f'outbox = {{table = "cap.published", topic = "{topic}"}}'
    ).fix.text
    migrate(empty_database, toml)
    empty_database.execute(insert, [2, "new", "Scheduled"])
    publish(relay, empty_database, toml)
    assert [(record.header("id"), record.value) for record in topics.read(topic)] == [("2", b"new")]
    assert empty_database.column('SELECT "StatusName" FROM cap.published') == ["Succeeded"] * 2


def test_the_metadata_of_watermill(relay, empty_database, brokers, topics, topic):
    empty_database.execute(f"""{WATERMILL};
        INSERT INTO watermill_outbox (uuid, payload, metadata, transaction_id)
        VALUES ('u1', '1', '{{"correlation_id": "c1"}}', pg_current_xact_id())""")
    toml = follow_doctor(empty_database, brokers, f'outbox.topic = "{topic}"').fix.text
    migrate(empty_database, toml)
    publish(relay, empty_database, toml)
    assert [(r.header("id"), r.header("correlation_id")) for r in topics.read(topic)] == [("u1", "c1")]
