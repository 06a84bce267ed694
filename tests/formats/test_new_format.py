"""Adding a format takes one new module and one line that lists it."""

import os
import re
import shutil
import subprocess
import zlib

import pytest

from relay.formats import format_of_key, unwrap_key
from tests.support.runner import PYTHON_M_RELAY, ROOT, to_toml
from tests.support.topics import unique_name

MODULE = """
import zlib

from relay.errors import BadEvent
from relay.formats.base import Format


class Deflate(Format):
    def encode(self, payload):
        return zlib.compress(payload)

    def decode(self, event, key):
        try:
            event.raw = zlib.decompress(event.raw)
        except zlib.error:
            raise BadEvent("the value is not deflated") from None
"""
LINE = '    "deflate": FormatEntry("deflate:Deflate", outbox=True, sink=True),\n'


def test_a_new_module_and_one_line_carry_an_event_from_outbox_to_inbox(tmp_path, database, topics, topic):
    package = shutil.copytree(ROOT / "relay", tmp_path / "relay")
    sink = unique_name()
    settings = {
        "database": {"url": database.url},
        "kafka": {"brokers": topics.brokers},
        "http": {"listen": "off"},
        "outbox": {"topic": topic, "format": "deflate"},
        "sinks": {sink: {"topics": [topic], "format": "deflate"}},
    }
    file = tmp_path / "relay.toml"
    file.write_text("".join(f"{name} = {to_toml(table)}\n" for name, table in settings.items()))
    env = {name: value for name, value in os.environ.items() if not name.startswith("RELAY_")}
    env |= {"RELAY_CONFIG": str(file), "PYTHONPATH": str(tmp_path)}

    def run(*arguments, expect=0):
        command = [*PYTHON_M_RELAY, *arguments, "--drain"]
        ended = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=120)
        assert ended.returncode == expect, ended.stderr
        return ended.stderr

    refusal = run("publish", expect=78)
    assert "outbox.format: Input should be 'plain'" in refusal
    assert f"sinks.{sink}.format: Input should be 'json'" in refusal

    (package / "formats/deflate.py").write_text(MODULE)
    listing = package / "config/formats.py"
    listing.write_text(listing.read_text().replace("FORMATS = {\n", "FORMATS = {\n" + LINE))
    database.execute("""SELECT relay.emit('order', 'A', 'Paid', '{"total": 12}')""")
    run("publish")
    [record] = topics.read(topic)
    assert zlib.decompress(record.value) == b'{"total": 12}'

    topics.produce(topic, [{"key": b"B", "value": b"{}", "headers": [("id", b"not-deflated")]}])
    run("sink", sink, expect=3)
    assert database.column("SELECT payload FROM inbox_events") == [{"total": 12}]
    assert database.column("SELECT error FROM relay.sink_holds") == ["the value is not deflated"]


def test_no_module_outside_the_formats_compares_a_formats_name():
    comparison = re.compile(r"""(?<!log)\.(key_)?format\s+(==|!=|in|not in)\s+[("'\[{]""")
    assert comparison.search('if own.format == "bytes":')
    assert [path for path in (ROOT / "relay").rglob("*.py") if comparison.search(path.read_text())] == []


@pytest.mark.parametrize(
    ("key", "name", "aggregate_id"),
    [
        (b"A", None, b"A"),
        (b'"unclosed', None, b'"unclosed'),
        (b'{"id": 1}', None, b'{"id": 1}'),
        (b'"A"', "connect", b"A"),
        (b'{"schema":{"type":"string","optional":false},"payload":"A"}', "connect-schema", b"A"),
    ],
)
def test_a_key_of_unknown_format_is_recognised_and_unwrapped(key, name, aggregate_id):
    found = format_of_key(key)
    assert (found and found.name, unwrap_key(key)) == (name, aggregate_id)
