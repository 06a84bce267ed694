import contextlib

import pytest

from tests.outbox.rig import Rig


@pytest.fixture
def new_rig(new_database, topics, brokers):
    # Asking for the first two closes the rigs before their databases and topics are dropped.
    with contextlib.ExitStack() as cleanup:
        yield lambda database, brokers=brokers, **outbox: cleanup.enter_context(
            contextlib.closing(Rig(database, brokers, **outbox))
        )


@pytest.fixture
def rig(new_rig, database, topic):
    return new_rig(database, topic=topic)
