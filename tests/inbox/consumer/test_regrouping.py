"""A sink's settings change while events are set aside."""

from contextlib import closing

import pytest

from relay.errors import Refusal
from relay.inbox.apply.regroup import Regrouper
from relay.inbox.apply.writer import Writer
from relay.inbox.batch import FetchedBatch
from relay.inbox.handlers.python import PythonHandler
from relay.kafka.cluster import Cluster
from tests.inbox.consumer.test_rewinds import settings_of


class Restarts:
    """Each call of `run` is a start of the sink with other settings. Its handler refuses ids that begin with "bad"."""

    def __init__(self, scene):
        self.scene, self.applied, self.mended = scene, [], False

    def _handle(self, event, _conn):
        if event.id.startswith("bad") and not self.mended:
            raise ValueError(f"refused {event.id}")
        self.applied.append(event.id)

    def run(self, *records, partition=0, **own):
        settings, key = settings_of(self.scene, **own), (self.scene.topic, partition)
        handler = PythonHandler(self._handle, takes_batch=False)
        with closing(Writer(settings, self.scene.name, handler, Cluster(settings), batch_time=60)) as writer:
            starts = writer.position([key], [])
            first = starts[key].offset
            events = [writer.reader.read(*key, first + n, 0, *record) for n, record in enumerate(records)]
            if events:
                writer.write(FetchedBatch(events, starts, {key: first + len(events)}))
            while writer.retry_holds({}):
                pass

    def mend(self, **own):
        self.mended = True
        self.scene.database.execute("UPDATE relay.sink_holds SET retry_at = now()")
        self.run(**own)

    def forget_settings(self):
        """Leaves the tables as a release that notes no settings does."""
        self.scene.database.execute("UPDATE relay.offsets SET hold_settings = NULL, holds_checked_to = 0")

    def holds(self):
        return self.scene.database.column("""
            SELECT array_agg(event_id ORDER BY id) FROM relay.sink_events
            FULL JOIN relay.sink_holds USING (sink, hold) GROUP BY hold ORDER BY min(id)""")


def record(id, key=b"A", value=b"{}", **headers):
    return key, value, [(name, text.encode()) for name, text in {"id": id, **headers}.items()]


@pytest.fixture
def sink(scene):
    return Restarts(scene)


noted_or_not = pytest.mark.parametrize("noted", [True, False])


def test_a_changed_aggregate_id_ends_the_start_with_78_and_the_fix_works(scene):
    def send(id, value):
        scene.topics.produce(scene.topic, [{"key": "A", "value": value, "headers": {"id": id}}])

    send("first", "not JSON")
    scene.drain(expect=3)
    send("second", '{"order": 7}')
    refused = scene.drain(aggregate_id="payload.order", expect=78)
    assert f"sinks.{scene.name}.aggregate_id" in refused.stderr
    assert f"relay parked list --sink {scene.name}" in refused.stderr
    assert scene.effects() == []

    scene.relay.run(
        "parked",
        "discard",
        "--sink",
        scene.name,
        "first",
        "--reason",
        "junk",
        "--execute",
        database=scene.database,
    )
    scene.drain(aggregate_id="payload.order")
    assert scene.effects() == ["second"]


@noted_or_not
@pytest.mark.parametrize(("old", "new"), [(None, "header.x"), ("header.x", None), ("header.x", "payload.y")])
def test_an_aggregate_id_that_names_another_hold_is_refused_in_any_partition(sink, old, new, noted):
    sink.run(record("bad", value=b'{"y": 2}', x="1"), aggregate_id=old)
    if not noted:
        sink.forget_settings()
    for partition in (0, 1):
        with pytest.raises(Refusal, match="aggregate_id has changed"):
            sink.run(partition=partition, aggregate_id=new)
    sink.run(record("next", value=b'{"y": 2}', x="1"), aggregate_id=old)
    assert sink.holds() == [["bad", "next"]]


@noted_or_not
@pytest.mark.parametrize(("old", "new"), [(None, "header.x"), ("header.x", None), ("header.absent", None)])
def test_an_aggregate_id_that_names_the_same_holds_is_accepted(sink, old, new, noted):
    sink.run(record("bad", x="A"), aggregate_id=old)
    if not noted:
        sink.forget_settings()
    sink.run(record("next", x="A"), aggregate_id=new)
    assert sink.holds() == [["bad", "next"]]


@noted_or_not
@pytest.mark.parametrize(("old", "new"), [("json", "connect"), ("connect", "bytes")])
def test_a_hold_survives_a_change_of_format(sink, old, new, noted):
    sink.run(record("bad", b'"A"'), record("second", b'"A"'), format=old)
    if not noted:
        sink.forget_settings()
    sink.run(record("third", b'"A"'), format=new)
    assert (sink.holds(), sink.applied) == ([["bad", "second", "third"]], [])
    sink.mend(format=new)
    assert (sink.holds(), sink.applied) == ([], ["bad", "second", "third"])


@noted_or_not
def test_holding_again_merges_holds_under_the_oldest_events_row(sink, noted):
    sink.run(record("bad1"), record("bad2"), record("bad3", b"B"), hold=False)
    if not noted:
        sink.forget_settings()
    sink.scene.database.execute("UPDATE relay.sink_holds SET attempts = 5, retry_at = NULL")
    sink.run(record("next"))
    assert sink.holds() == [["bad1", "bad2", "next"], ["bad3"]]
    rows = sink.scene.database.execute(
        "SELECT substring(error FROM 'bad.'), attempts FROM relay.sink_holds ORDER BY 1"
    )
    assert rows == [("bad1", 5), ("bad3", 5)]


def test_no_longer_holding_releases_what_was_held(sink):
    sink.run(record("bad"), record("second"))
    sink.run(hold=False, aggregate_id="header.x")
    assert (sink.holds(), sink.applied) == ([["bad"]], ["second"])


def test_a_hold_may_take_the_name_that_another_gives_up(sink):
    sink.run(record("bad1", b'"\\"A\\""'), record("bad2", b'"A"'))
    sink.run(record("next1", b'"\\"A\\""'), record("next2", b'"A"'), format="connect")
    assert sink.holds() == [["bad1", "next1"], ["bad2", "next2"]]


def test_a_rolling_restart_moves_a_members_own_holds_whole(sink):
    sink.run(record("bad1", b'"A"'), record("bad2", b'"B"'))
    sink.run(record("repartitioned", b'"B"'), partition=1)
    sink.run(record("next2", b'"B"'), partition=1, format="connect")
    sink.run(record("next1", b'"A"'))  # a member that still has the old settings
    assert sink.applied == []
    sink.run(record("last1", b'"A"'), format="connect")
    assert sink.holds() == [["bad1", "next1", "last1"], ["bad2", "repartitioned", "next2"]]


def test_with_the_same_settings_an_event_is_read_again_only_once(sink, monkeypatch):
    sink.run(record("bad"), record("second"))
    read, hold_of = [], Regrouper._hold_of
    monkeypatch.setattr(
        Regrouper, "_hold_of", lambda self, row, event: read.append(row.event_id) or hold_of(self, row, event)
    )
    sink.run()
    sink.run()
    assert sorted(read) == ["bad", "second"]
