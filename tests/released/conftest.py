import contextlib

import pytest

from tests.released import application
from tests.support.databases import Database
from tests.support.released import ReleasedRelay
from tests.support.writers import TABLES


@pytest.fixture
def released(brokers, new_database, topics):
    """The released `relay`. The fixture `relay` is today's."""
    # Asking for the other two ends the processes before their databases and topics are dropped.
    with contextlib.closing(ReleasedRelay(brokers)) as released:
        yield released


@pytest.fixture(scope="session")
def old_template(postgres_url):
    template = Database(postgres_url)
    try:
        with contextlib.closing(ReleasedRelay()) as released:
            released.run("migrate", database=template)
        template.execute(TABLES)
        template.execute(application.TABLES)
        template.make_template()
        yield template
    finally:
        template.drop()


@pytest.fixture
def old_database(postgres_url, old_template):
    """A database with the released schema and the application's tables."""
    database = Database(postgres_url, old_template)
    yield database
    database.drop()


@pytest.fixture
def small_topic(topics):
    """A topic that refuses an event with `scenes.TOO_LARGE` bytes of padding."""
    return topics.create(config={"max.message.bytes": 20_000})
