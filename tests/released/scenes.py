"""Steps that several of these tests share. Each takes either version's `relay`."""

import json

from tests.released import application
from tests.support.released import run_python
from tests.support.topics import unique_name
from tests.support.writers import write_events

TOO_LARGE = 30_000
HANDLER = f"{application.__name__}:apply"
# A parked event then stays as it is until the test asks for a retry.
NO_RETRIES = {"retry": {"attempts": 1}}


def write(database, aggregate, count=1, *, refused=False, **options):
    """Commits events and returns their ids. With `refused`, the handler raises for the first."""
    with database.connect() as conn:
        ids = write_events(conn, "order", aggregate, count, **options)
        if refused:
            conn.execute("INSERT INTO refused VALUES (%s)", ids[:1])
    return ids


def effects(database):
    """The ids of the events that the handler applied, in order."""
    return database.column("SELECT event_id FROM effects ORDER BY id")


def parked(relay, **options):
    """{event id: "parked" or "held"}"""
    listed = json.loads(relay.run("parked", "list", "--json", expect=None, **options).stdout)
    return {event["event_id"]: event["state"] for event in listed}


def call(relay, database, function, *arguments):
    """Calls a function of the application with this version's package, and returns its result."""
    return json.loads(run_python(relay, "-m", application.__name__, database.url, function, *arguments))


def start_bookings(relay, database, topics):
    """Starts the two sagas. Returns the settings of the sinks: orchestrator, seats, cards."""
    replies, seats, cards = (topics.create(partitions=1) for _ in range(3))
    assert call(relay, database, "start_bookings", seats, cards) == [True, True]
    return (
        {unique_name(): {"topics": [replies], "sagas": True}},
        {unique_name(): {"topics": [seats], "python": f"{application.__name__}:seats"}},
        {unique_name(): {"topics": [cards], "python": f"{application.__name__}:cards"}},
    )


def bookings(database):
    """{saga id: what the participants did, in order}"""
    return dict(database.execute("SELECT saga_id, array_agg(action ORDER BY id) FROM bookings GROUP BY 1"))


def sagas_have_ended(database):
    statuses = dict(database.execute("SELECT saga_id, status FROM relay.saga_instance"))
    return statuses == {"paid": "completed", "declined": "compensated"}
