"""The commands' work without their processes, for the cases that need no daemon."""

import tempfile
import tomllib
from pathlib import Path

from relay import config
from relay.ops.doctor import examine
from relay.ops.migrate import carry_out

COMMON_OUTBOX = """
CREATE TABLE outbox (
  id bigserial PRIMARY KEY,
  aggregate_type text NOT NULL, aggregate_id text NOT NULL, event_type text NOT NULL,
  event_id text NOT NULL UNIQUE, payload jsonb NOT NULL,
  created_at timestamptz NOT NULL DEFAULT now(), published_at timestamptz)"""
COMMON_INBOX = """
CREATE TABLE inbox_events (
  consumer_name text NOT NULL, event_id text NOT NULL,
  received_at timestamptz NOT NULL DEFAULT now(),
  PRIMARY KEY (consumer_name, event_id))"""


def load(toml="", database=None, brokers=""):
    environment = {
        "RELAY_DATABASE_URL": getattr(database, "url", database or ""),
        "RELAY_KAFKA_BROKERS": brokers,
    }
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "relay.toml")
        file.write_text(toml, "utf-8")
        return config.load(file, environment=environment)


def migrate(database, toml=""):
    return list(carry_out(load(toml, database)))


def findings(database, brokers, toml="", role=None):
    """Those that need attention."""
    return [f for f in examine(load(toml, database, brokers), role).findings if f.level != "note"]


def publish(relay, database, toml, expect=0):
    return relay.run("publish", "--drain", database=database, settings=tomllib.loads(toml), expect=expect)


def file_of(database, table):
    """Changes when the table is rewritten."""
    return database.value("SELECT pg_relation_filenode(%s)", [table])
