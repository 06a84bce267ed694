"""No part of a secret is shown, however it was mistyped and whoever quotes it."""

import traceback

import pytest
from confluent_kafka import Producer

from relay.config import Settings
from relay.errors import ConfigError, Unavailable, secrets
from relay.errors.text import describe
from relay.kafka.clients import build_client
from relay.postgres.connection import connect
from relay.postgres.credentials import parse_url
from tests.support.topics import unique_name

MALFORMED = [
    "postgresql://app:{0}@{1}@127.0.0.1/orders",
    "postgresql://app:{0}/{1}@127.0.0.1/orders",
    "postgresql://app:1/{0}{1}@127.0.0.1/orders",
    "postgresql://app:{0}@{1}?x@127.0.0.1/orders",
    "postgresql://app:{0}%{1}@127.0.0.1/orders",
    "postgresql://app:{0}%00{1}@127.0.0.1/orders",
    "postgresql://app:{0}%ff{1}@127.0.0.1/orders",
    "postgresql://app:{0}@[{1}@127.0.0.1/orders",
    "postgresql://app:{0}{1}/orders",
    "postgresql://app:8675309/orders",
    "postgresql://app@127.0.0.1/orders?password={0}&{1}",
    "postgresql:/app:{0}{1}@127.0.0.1/orders",
    "postgresql+psycopg://app:{0}{1}@127.0.0.1/orders",
    "jdbc:postgresql://127.0.0.1/orders?user=app&password={0}{1}",
    '"postgresql://app:{0}{1}@127.0.0.1/orders"',
    "host=127.0.0.1 password={0} {1}",
    "Host=127.0.0.1;Password={0}{1}",
    "host=127.0.0.1;password={0}{1}",
]
HALVES = "zebra", "quartz"


def assert_hidden(text):
    assert [part for part in (*HALVES, "8675309") if part in text] == [], text


@pytest.mark.parametrize("url", MALFORMED)
def test_a_malformed_url_is_refused_without_being_quoted(url):
    with pytest.raises(ConfigError, match="percent-encoded") as refusal:
        parse_url(url.format(*HALVES))
    assert_hidden("".join(traceback.format_exception(refusal.value)))


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("postgresql://app:p%40ss%2Fword@db/orders", {"password": "p@ss/word", "host": "db"}),
        ("postgres://app:pa?s#s:word@db:5433/orders", {"password": "pa?s#s:word", "port": "5433"}),
        ("postgresql://db/orders?user=me@example.com", {"user": "me@example.com"}),
        ("postgresql://one,two:5433,[::1]:5434/orders", {"port": ",5433,5434"}),
        ("postgresql:///orders?host=/run/postgresql", {"host": "/run/postgresql"}),
        ("host=db password='with @ and /'", {"password": "with @ and /"}),
    ],
)
def test_unusual_urls_are_taken(url, expected):
    assert expected.items() <= parse_url(url).items()


def test_a_url_given_as_a_files_name_is_not_quoted():
    with pytest.raises(ConfigError, match="this is a URL") as refusal:
        connect(Settings(database={"url_file": "postgresql://app:zebra@127.0.0.1/orders"}).database)
    assert_hidden(str(refusal.value))


def test_commands_do_not_show_a_password_with_a_bare_at(relay):
    for command in ("migrate", "publish", "status", "doctor"):
        process = relay.run(command, database=MALFORMED[0].format(*HALVES), expect=None)
        assert process.returncode in (3, 78)
        assert "%40" in process.stdout + process.stderr
        assert_hidden(process.stdout + process.stderr)


@pytest.mark.parametrize("option", ["sslmode=required", "connect_timeout=soon", "keepalives_idle=x"])
def test_a_bad_url_option_is_bad_configuration_and_no_outage(postgres_url, option):
    with pytest.raises(ConfigError, match=option.partition("=")[0]):
        connect(Settings(database={"url": f"{postgres_url}?{option}"}).database)


@pytest.mark.parametrize(
    ("command", "kind", "cause"),
    [
        ("zebra-quartz", ConfigError, "cannot be run"),
        ("echo 'zebra", ConfigError, "cannot be split"),
        ("sh -c 'echo zebra; echo quartz >&2; exit 7'", Unavailable, "exited with 7"),
        (r"printf 'zebra\377'", ConfigError, "UTF-8"),
        ("true zebra", Unavailable, "printed nothing"),
    ],
)
def test_a_failing_password_command_is_not_quoted(postgres_url, command, kind, cause):
    with pytest.raises(kind, match=cause) as failure:
        connect(Settings(database={"url": postgres_url, "password_command": command}).database)
    assert_hidden(describe(failure.value))


OAUTH = {"security.protocol": "SASL_SSL", "sasl.mechanism": "OAUTHBEARER"}


@pytest.mark.parametrize(
    ("kafka", "cause"),
    [
        ({"brokers": "SASL_SSL://app:zebra@127.0.0.1:9092"}, "sasl.password"),
        ({"properties": {"sasl.jaas.config": 'Module required password="zebra";'}}, "JAAS"),
        ({"properties": {"sasl.pasword": "zebra"}}, "sasl.pasword"),
        ({"properties": {"security.protocol": "SSL", "ssl.key.pem": "zebra\nquartz"}}, "ssl.key.pem"),
        ({"properties": {"acks": "1"}}, "could be lost"),
        ({"oauth_token": "tests.support.tokens:in_milliseconds"}, "OAUTHBEARER"),
        ({"oauth_token": "tests.support.tokens:in_milliseconds", "properties": OAUTH}, "in seconds"),
    ],
)
def test_bad_kafka_settings_name_the_cause_and_no_secret(brokers, kafka, cause):
    with pytest.raises(ConfigError, match=cause) as refusal:
        build_client(Producer, Settings(kafka={"brokers": brokers} | kafka), {})
    assert_hidden(str(refusal.value))


def test_short_lived_secrets_do_not_push_out_one_in_use():
    lasting = secrets.remember(unique_name("it's\\/"))
    for _ in range(600):
        newest = secrets.remember(unique_name(), short_lived=True)
    assert describe(KeyError(f"{lasting} {newest}")) == 'KeyError: "*** ***"'


def test_an_error_that_cannot_be_printed_is_still_described():
    class Unprintable(Exception):
        def __str__(self):
            raise AttributeError

    assert describe(Unprintable()) == "Unprintable: (no message)"


LEAKY_HANDLER = """
import os

def handle(event, conn):
    secrets = os.environ["RELAY_DATABASE_URL"], os.environ["RELAY_KAFKA_PROPERTY_SSL_KEY_PASSWORD"]
    if event.id == "sql":
        conn.execute("SELECT %s::integer", [conn.info.password])
    raise RuntimeError(f"cannot use {secrets}")
"""


def test_secrets_in_a_handlers_error_are_neither_logged_nor_stored(relay, database, topics, topic):
    relay.workspace.write("leaky.py", LEAKY_HANDLER)
    topics.produce(topic, [{"key": id, "value": "{}", "headers": {"id": id}} for id in ("python", "sql")])
    sink = unique_name()
    process = relay.run(
        *("sink", sink, "--drain"),
        database=database,
        settings={"sinks": {sink: {"topics": [topic], "python": "leaky:handle"}}, "log": {"level": "debug"}},
        env={"RELAY_KAFKA_PROPERTY_SSL_KEY_PASSWORD": "zebra\\quartz"},
        expect=3,
    )
    errors = database.column("SELECT error FROM relay.sink_holds")
    assert ["***" in error for error in errors] == [True, True]
    shown = "".join([*errors, process.stdout, process.stderr])
    assert database.connect().info.password not in shown
    assert_hidden(shown)
