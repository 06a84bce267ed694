import re
import tomllib
from pathlib import Path

import pytest

from relay import config
from relay.config import Settings, SinkSettings
from relay.config.loading import keys_of, variable_of
from relay.config.values import parse_duration
from relay.errors import ConfigError
from relay.kafka.clients import user_properties
from tests.support.adoption import load

DOCS = Path(__file__).parents[2] / "docs"
SAMPLE = '[database]\nurl = "postgresql://app@db/orders"\n\n[outbox]\nretention = "7d"\ncolumns.payload = "données"\n'


@pytest.fixture
def file(tmp_path):
    return tmp_path / "relay.toml"


def test_flags_win_over_the_environment_which_wins_over_the_file(file):
    file.write_text('kafka.brokers = "file:1"\noutbox = {table = "file", batch_size = 1, topic = "file"}')
    environment = {"RELAY_KAFKA_BROKERS": "env:1", "RELAY_OUTBOX_TABLE": "env", "RELAY_OUTBOX_TOPIC": ""}
    flags = {("kafka", "brokers"): "flag:1", ("outbox", "table"): None}
    settings = config.load(file, flags, environment=environment)
    assert settings.kafka.brokers == "flag:1"
    assert (settings.outbox.table, settings.outbox.topic, settings.outbox.batch_size) == ("env", "file", 1)


def test_the_commands_options_are_the_highest_layer(relay, database, file):
    file.write_text('database = {url = "not a URL", schema = "other"}')
    arguments = ["--config", file, "--database-url", database.url, "migrate", "--sql"]
    assert 'CREATE SCHEMA IF NOT EXISTS "other"' in relay.run(*arguments, database="nor this").stdout


def test_a_higher_layer_wins_whether_a_secret_is_a_value_or_a_file(file, tmp_path):
    (tmp_path / "secret").write_text("from a file\n")
    file.write_text("""
        database = {url = "low", password_command = "low"}
        kafka = {brokers = "k", property_files.sasl.password = "missing", properties."ssl.key.password" = "low"}""")
    environment = {
        "RELAY_DATABASE_URL_FILE": "secret",
        "RELAY_DATABASE_PASSWORD_FILE": "secret",
        "RELAY_KAFKA_PROPERTY_SASL_PASSWORD": "from a variable",
        "RELAY_KAFKA_PROPERTY_SSL_KEY_PASSWORD_FILE": "secret",
    }
    settings = config.load(file, environment=environment)
    database, properties = settings.database, user_properties(settings)
    assert (database.url, database.url_file, database.password_command) == (None, tmp_path / "secret", None)
    assert (properties["sasl.password"], properties["ssl.key.password"]) == ("from a variable", "from a file")


def test_variables_reach_nested_keys_and_declare_sinks_and_strangers_are_ignored(file):
    file.write_text('[sinks."Order.View"]\ntopics = "orders"')
    environment = {
        "RELAY_OUTBOX_COLUMNS_AGGREGATE_ID": "aggregateId",
        "RELAY_OUTBOX_ENABLED": "no",
        "RELAY_DATABASE_SCHEMA": "state",
        "RELAY_SINKS_ORDER_VIEW_BATCH_BYTES": "2MiB",
        "RELAY_SINKS_AUDIT_LOG_TOPICS": "a, b",
        "RELAY_SINKS_AUDIT_LOG_RETENTION": "30d",
        "RELAY_PORT": "tcp://10.0.0.1:9470",
        "RELAY_SERVICE_HOST": "10.0.0.1",
    }
    settings = config.load(file, environment=environment)
    assert (settings.outbox.columns.aggregate_id, settings.outbox.enabled) == ("aggregateId", False)
    assert settings.database.schema_name == "state"
    assert {name: (s.topics, s.batch_bytes, s.retention) for name, s in settings.sinks.items()} == {
        "Order.View": (["orders"], 2 * 1024**2, None),
        "audit-log": (["a", "b"], 8 * 1024**2, 30 * 86400),
    }


@pytest.mark.parametrize(
    "data",
    [
        SAMPLE.encode("utf-8-sig"),
        SAMPLE.replace("\n", "\r\n").encode(),
        SAMPLE.replace("\n", "  # note\n\t").replace(" = ", "=").encode(),
        SAMPLE.replace('"', "'").replace("7d", " 7 Days").encode(),
    ],
    ids=["bom", "crlf", "comments and tabs", "single quotes and words"],
)
def test_ordinary_forms_of_the_file_mean_the_same(file, data):
    file.write_bytes(data)
    assert config.load(file, environment={}).model_dump() == load(SAMPLE).model_dump()


@pytest.mark.parametrize(
    ("text", "seconds"),
    [(90, 90), (0.25, 0.25), ("90", 90), ("250ms", 0.25), ("1h30m", 5400), ("2 min", 120), ("1D", 86400)],
)
def test_durations(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize("text", ["", "1M", "1 month", "1,5h", "-1s", "1h30", "1.2.3", "inf", True])
def test_a_duration_that_is_ambiguous_or_none_is_refused(text):
    with pytest.raises(ValueError, match="a number and a unit"):
        parse_duration(text)


@pytest.mark.parametrize(
    ("toml", "message"),
    [
        ("outbox.batch-size = 1", "outbox.batch-size: unknown setting. Did you mean outbox.batch_size?"),
        ("[Outbox]", "Did you mean outbox?"),
        ('[sink.view]\ntopics = ["a"]', "Did you mean sinks?"),
        ('sinks.view.topic = "a"', "Did you mean sinks.view.topics?"),
        ('brokers = "k:9092"', "Did you mean kafka.brokers?"),
        ('outbox.columns.aggregateId = "a"', "Did you mean outbox.columns.aggregate_id?"),
        ('kafka.sasl.password = "hunter2"', "go under [kafka.properties]"),
        ('database.password = "hunter2"', "Did you mean database.password_file?"),
        ('database = "postgresql://app:hunter2@db"', "Write it as [database]"),
        ('[[sinks]]\nname = "view"', "Write it as [sinks]"),
        (
            'outbox.after_publish = "Remove"',
            "outbox.after_publish: Input should be 'mark', 'delete' or 'leave'",
        ),
        ("outbox.retention = 7", "outbox.retention: write the unit too"),
        ('sinks.view.topics = "a b"', "'a b' is not allowed"),
        ('sinks."my view".topics = "a"', "a sink's name has letters"),
        ('sinks.view = {python = "a:b", sql = "c.sql"}', "one handler"),
        ("http.listen = 9470", "write HOST:PORT"),
        ("```toml\n[outbox]\n```", "Remove the lines of backticks"),
        ('[database]\nurl =\u00a0"hunter2"', "(at line 2, column 6). The character there is NO-BREAK SPACE"),
        ("database.url = \u201chunter2\u201d", "LEFT DOUBLE QUOTATION MARK"),
        ("database.url = postgresql://app:hunter2@db", "go in quotes"),
        ("outbox.retention = 7d", "go in quotes"),
        ("outbox.enabled = True", "lower case"),
        ("database:\n  url: hunter2", "not key: value"),
        ('database.url_file = "C:\\secrets\\url"', "single quotes"),
        ('database.url = "hunter2', "not valid TOML"),
    ],
)
def test_a_mistake_is_named_without_its_value(toml, message):
    with pytest.raises(ConfigError) as refusal:
        load(toml)
    assert message in str(refusal.value)
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_another_encoding_is_named(file, encoding):
    file.write_text(SAMPLE, encoding)
    with pytest.raises(ConfigError, match="Save it as UTF-8"):
        config.load(file)


@pytest.mark.parametrize(
    "line",
    [
        "acks = 1",
        "enable.idempotence = false",
        '"topic.request.required.acks" = 0',
        'group.id = "g"',
        "linger.ms = 5",
    ],
)
def test_a_property_that_would_break_a_guarantee_is_refused_by_name(line):
    with pytest.raises(ConfigError, match=line.split()[0].strip('"') + " is refused"):
        user_properties(load(f"[kafka.properties]\n{line}", brokers="k:9092"))


def test_a_property_that_agrees_with_the_relay_is_accepted():
    toml = '[kafka]\nbrokers = ["a:1", "b:1"]\nproperties = {acks = "all", compression.type = "lz4"}'
    assert user_properties(load(toml)) == {"compression.type": "lz4", "bootstrap.servers": "a:1,b:1"}


def documented():
    """Each key in the reference's tables, with its default."""
    section = ()
    for line in (DOCS / "settings.md").read_text("utf-8").splitlines():
        if line.startswith(("## ", "| Property |")):
            heading = re.fullmatch(r"## `\[(.+)\]`", line)
            section = tuple(heading[1].split(".")) if heading else ()
        elif section and (row := re.match(r"\| `(\w+)` \|([^|]*)\|", line)):
            yield (*section, row[1]), row[2].strip()


def test_the_reference_lists_every_setting_and_no_other():
    real = [
        key for key, _ in (*keys_of(Settings), *keys_of(SinkSettings, ("sinks", "NAME"))) if key != ("sinks",)
    ]
    assert sorted(key for key, _ in documented()) == sorted(real)
    assert len({variable_of(key) for key in real}) == len(real)


def test_the_references_defaults_are_the_real_ones():
    stated = [
        f"{'.'.join(key)} = {default.strip('`')}" for key, default in documented() if default.startswith("`")
    ]
    assert len(stated) > 40
    required = 'sinks.NAME.webhook.url = "http://127.0.0.1"'
    assert load("\n".join([required, *stated])).model_dump() == load(required).model_dump()


@pytest.mark.parametrize("page", ["settings.md", "adopting-a-table.md"])
def test_the_manuals_examples_load(page):
    examples = re.findall(r"```toml\n(.*?)```", (DOCS / page).read_text("utf-8"), re.DOTALL)
    assert examples
    for example in examples:
        assert load(example).model_fields_set >= tomllib.loads(example).keys()


def test_transactions_have_larger_batches_unless_the_settings_say():
    plain, default, chosen = (
        load(f"[outbox]\n{lines}").outbox
        for lines in ("", "transactional = true", "transactional = true\nbatch_size = 4000")
    )
    assert (plain.batch_size, default.batch_size, chosen.batch_size) == (4000, 12_000, 4000)
    assert default.batch_bytes == 3 * plain.batch_bytes
