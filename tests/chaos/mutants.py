"""`python -m tests.chaos.mutants NAME ARGUMENTS` is `relay ARGUMENTS` with one safeguard taken out."""

import sys

from relay.cli import main
from relay.inbox.apply.blame import Blame
from relay.inbox.apply.table import Inbox
from relay.inbox.consumer import member
from relay.outbox.delivery.producer import RoundProducer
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
    RoundProducer.send = lambda *arguments: send(*arguments) and {}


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


if __name__ == "__main__":
    globals()[sys.argv[1]]()
    main(sys.argv[2:])
