"""`relay migrate` for many outboxes, and where `relay.emit` then writes."""

import psycopg
import pytest

import relay as api
from relay import config
from relay.config.table_patterns import TablePattern
from relay.errors import ConfigError

EMIT = "SELECT relay.emit('order', '1', 'Paid', '{}')"


def rows(database, *schemas):
    return [database.value(f"SELECT count(*) FROM {schema}.outbox") for schema in schemas]


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("tenant_*.outbox", ("tenant_*", "outbox")),
        (" Tenant-*.OUTBOX ", ("tenant-*", "outbox")),
        ('"Tenant "*."Out.""box"', ("Tenant *", 'Out."box')),
        ("outbox_*", (None, "outbox_*")),
    ],
)
def test_a_pattern_is_a_name_as_in_sql(text, parts):
    assert TablePattern.parse(text) == parts


@pytest.mark.parametrize(
    ("outbox", "message"),
    [
        (r"tables = ['tenant_.*\.outbox']", "not a regular expression"),
        ("tables = ['tenant_%.outbox']", r"with \* for any characters"),
        ("tables = []", "at least one"),
        ("tables = ['t*.outbox']\ntable = 'outbox'", "not both"),
        ("tables = ['t*.outbox']\n[sinks.s]\nsagas = true", "^a sink with sagas = true .* outbox.tables"),
    ],
)
def test_bad_settings_say_why(tmp_path, outbox, message):
    (tmp_path / "relay.toml").write_text(f"[outbox]\n{outbox}")
    with pytest.raises(ConfigError, match=message):
        config.load(tmp_path / "relay.toml", environment={})


def test_emit_follows_the_search_path_and_refuses_without_an_outbox(tenants):
    database = tenants.database
    database.execute('CREATE SCHEMA tenantx1; CREATE SCHEMA "tenant_O\'dd%.x"')
    tenants.add("1", "7")
    assert "Already up to date" in tenants.run("migrate").stdout
    assert database.value("SELECT count(*) FROM pg_tables WHERE tablename = 'outbox'") == 3

    with database.connect(autocommit=True, prepare_threshold=0) as conn:
        for path in ("tenant_7", "public, tenant_7, tenant_1", "tenant_1", '"tenant_O\'dd%.x"', "tenant_7"):
            conn.execute(f"SET search_path = {path}")
            api.emit(conn, "order", 1, "Paid", {})
        assert rows(database, "tenant_1", "tenant_7") == [1, 3]
        database.execute("CREATE SCHEMA tenant_new; CREATE TABLE tenant_new.outbox (LIKE tenant_1.outbox)")
        for path, message in (
            ("public", "has no outbox"),
            ("tenant_new, tenant_1", "tenant_new.outbox is not set up"),
        ):
            conn.execute(f"SET search_path = {path}")
            with pytest.raises(psycopg.errors.InvalidParameterValue, match=message):
                conn.execute(EMIT)


def test_a_tenants_role_needs_only_its_own_outbox(tenants, new_role):
    tenants.add("1", "7")
    role, url = new_role(tenants.database)
    tenants.database.execute(
        f"GRANT USAGE ON SCHEMA relay, tenant_7 TO {role}; GRANT INSERT, SELECT ON tenant_7.outbox TO {role};"
        f"GRANT USAGE ON tenant_7.outbox_id_seq TO {role}"
    )
    with psycopg.connect(url, options="-c search_path=tenant_1,tenant_7") as conn:
        conn.execute(EMIT)
    assert rows(tenants.database, "tenant_1", "tenant_7") == [0, 1]


def test_outboxes_that_were_set_up_one_by_one_are_warned_of_and_can_be_joined(tenants, relay):
    database = tenants.database
    for name in "17":
        database.execute(f"CREATE SCHEMA tenant_{name}")
        own = {"database": database, "settings": {"outbox": {"table": f"tenant_{name}.outbox"}}}
        output = relay.run("migrate", **own).stdout
        assert ("always writes to tenant_1.outbox" in output) == (name == "7")
    report = relay.run("doctor", **own, expect=3).stdout
    assert "one by one" in report and 'tables = ["*.outbox"]' in report

    output = tenants.run("migrate").stdout
    assert "relay.emit_tenant_1_outbox() always to tenant_1.outbox" in output and "Warning" not in output
    tenants.emit("7")
    database.execute(EMIT.replace("emit", "emit_tenant_1_outbox"))
    assert rows(database, "tenant_1", "tenant_7") == [1, 1]

    database.execute("CREATE SCHEMA tenant_9")
    own["settings"]["outbox"]["table"] = "tenant_9.outbox"
    assert "Warning" not in relay.run("migrate", **own).stdout
    tenants.emit("9")
    assert rows(database, "tenant_1", "tenant_7", "tenant_9") == [1, 1, 1]


def test_a_table_that_does_not_fit_is_reported_after_the_others_are_set_up(tenants):
    tenants.database.execute(
        "CREATE SCHEMA tenant_a; CREATE TABLE tenant_a.outbox (id bigint); CREATE SCHEMA tenant_b"
    )
    error = tenants.run("migrate", expect=78).stderr
    assert "1 of 2 outbox(es) failed" in error and "tenant_a.outbox" in error
    assert tenants.emit("b")


def test_the_printed_sql_does_the_same(tenants):
    tenants.database.execute("CREATE SCHEMA tenant_a; CREATE SCHEMA tenant_b")
    tenants.database.execute(tenants.run("migrate", "--sql").stdout)
    assert "Already up to date" in tenants.run("migrate").stdout


def test_a_pattern_that_matches_nothing_is_pointed_out(tenants):
    assert "No table matches tenant_*.outbox" in tenants.run("migrate").stdout
    assert tenants.run("publish", "--drain").logs("no_outboxes")
    tenants.outbox["retention"] = "1d"
    tenants.run("prune")  # which has sinks and keys to look after
