"""Compares what committed with what arrived. It imports nothing from the product, so it shares no fault."""

from collections import Counter
from dataclasses import dataclass, fields, replace
from typing import NamedTuple


class Written(NamedTuple):
    id: str
    aggregate: str
    number: int  # Its place among its aggregate's events, given under the aggregate's lock.


@dataclass(frozen=True)
class Findings:
    """Lists of event ids."""

    lost: list[str]  # Committed, and never arrived.
    phantom: list[str]  # Arrived, and never committed.
    doubled: list[str]  # Arrived twice where no repeat is allowed.
    overtaken: list[str]  # First arrived after a later event of its aggregate.

    def faults(self):
        return {field.name: ids for field in fields(self) if (ids := getattr(self, field.name))}

    def assert_clean(self):
        __tracebackhide__ = True
        if faults := self.faults():
            raise AssertionError("; ".join(f"{len(ids)} {kind}: {ids[:5]}" for kind, ids in faults.items()))


def check(committed, arrived_ids, *, allow_repeats=False):
    """`arrived_ids` is in order of arrival, at least within each aggregate."""
    written = {event.id: event for event in committed}
    if not written:
        raise AssertionError("Nothing committed, so there is nothing to check")
    arrivals = Counter(arrived_ids)  # Its keys keep the order of first arrival.
    newest, overtaken = {}, []
    for event in (written[each] for each in arrivals if each in written):
        if event.number < newest.setdefault(event.aggregate, event.number):
            overtaken.append(event.id)
        else:
            newest[event.aggregate] = event.number
    return Findings(
        lost=[each for each in written if each not in arrivals],
        phantom=[each for each in arrivals if each not in written],
        doubled=[each for each, times in arrivals.items() if times > 1 and not allow_repeats],
        overtaken=overtaken,
    )


def check_topic(committed, records):
    """Kafka may repeat an event. Partitions have no order among them, so an aggregate must keep to one."""
    committed = list(committed)
    findings = check(committed, [record.header("id") for record in records], allow_repeats=True)
    aggregates = {event.id: event.aggregate for event in committed}
    homes, strays = {}, []
    for record in records:
        aggregate = aggregates.get(record.header("id"))
        if aggregate is not None and homes.setdefault(aggregate, record.partition) != record.partition:
            strays.append(record.header("id"))
    return replace(findings, overtaken=list(dict.fromkeys(findings.overtaken + strays)))


def check_inbox(committed, database, sink):
    """For a sink without a handler. A handler's own table of effects goes to `check`."""
    query = "SELECT event_id FROM inbox_events WHERE consumer_name = %s ORDER BY id"
    return check(committed, database.column(query, [sink]))
