"""`python -m tests.chaos.mutants NAME ARGUMENTS` is `relay ARGUMENTS` with one safeguard taken out."""

import os
import sys
import threading
import time

from relay.cli import main
from relay.inbox.apply.blame import Blame
from relay.inbox.apply.table import Inbox
from relay.inbox.consumer import member
from relay.outbox.delivery.outcomes import Outcomes
from relay.outbox.delivery.producer import RoundProducer
from relay.outbox.store.cursor import CursorStore
from relay.outbox.store.gaps import Gaps
from relay.outbox.store.lanes import LaneStore
from relay.outbox.store.rehearsal import Rehearsal
from relay.postgres import queries


def _rewrite(file, name, old, new):
    templates = queries._templates(file)
    assert old in templates[name], f"{name} in {file}.sql no longer has {old!r}"
    templates[name] = templates[name].replace(old, new)


def _replace(owner, name, method):
    assert hasattr(owner, name), f"{owner.__name__} no longer has {name}"
    setattr(owner, name, method)


def mark_before_acknowledgement():
    send = RoundProducer.send
    RoundProducer.send = lambda *arguments, **options: send(*arguments, **options) and {}


def no_lane_lock():
    """Rows are locked instead, as in most pollers."""
    _rewrite("outbox/lanes", "claim", "FOR UPDATE OF l SKIP LOCKED", "")
    _rewrite("outbox/lanes", "read", "\n) o", " FOR UPDATE SKIP LOCKED) o")
    _replace(LaneStore, "locked", lambda *_: [])


def no_dedup():
    insert = Inbox.insert
    Inbox.insert = lambda self, conn, events: [insert(self, conn, events), events][1]


def no_hold():
    """Only the parked row itself stays behind."""
    _rewrite("outbox/lanes", "unheld", "h.hold = {hold}", "h.hold = {hold} AND h.head = {order}")


def reads_aborted_transactions():
    member._REQUIRED["isolation.level"] = "read_uncommitted"


def no_witness():
    """An event that fails alone is parked, with no check that any other would succeed."""
    _replace(Rehearsal, "_has_control", lambda *_: True)
    _replace(Blame, "_has_failed_around_a_witness", lambda *_: True)


def retires_gaps_early():
    """A gap is given up whoever may still fill it, and no sweep covers for that."""
    _replace(Gaps, "_newest_settled", lambda self, _holders: (self._sightings[-1].highest, []))
    _replace(Gaps, "sweep", lambda _: None)


def reads_in_two_snapshots():
    """The rows above the last one read are read again, a moment later."""
    claim = CursorStore.claim

    def claim_and_read_on(store, most_rows, pins_query):
        batch = claim(store, most_rows, pins_query)
        if batch and batch.rows:
            store.conn.execute("SELECT pg_sleep(0.5)")
            reading = store._reading(most_rows)
            above = reading.parameters | {"skipped": f"{{(,{batch.rows[-1].order}]}}"}
            batch.rows += store.conn.pipelined.run(reading._replace(parameters=above))[0]
        return batch

    _replace(CursorStore, "claim", claim_and_read_on)


def takes_doubt_for_an_abort():
    """Kafka is not asked for the committed number."""
    _replace(Outcomes, "was_committed", lambda *_: False)


def takes_doubt_for_a_commit():
    _replace(Outcomes, "was_committed", lambda *_: True)


def leaks():
    """As it sends, a publisher keeps a thread, a file descriptor and 2 MB, up to five times a second."""
    send, kept = RoundProducer.send, [(0.0,)]

    def leak_and_send(*arguments, **options):
        if time.monotonic() > kept[-1][0] + 0.2:
            kept.append((time.monotonic(), os.open(os.devnull, os.O_RDONLY), b"x" * 2_000_000))
            threading.Thread(target=threading.Event().wait, daemon=True).start()
        return send(*arguments, **options)

    _replace(RoundProducer, "send", leak_and_send)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
    main(sys.argv[2:])
