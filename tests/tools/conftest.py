from contextlib import ExitStack, closing

import pytest

from tests.tools.scenes import site_of


@pytest.fixture
def open_site(brokers, new_database):
    """A Site in this process. Its keywords are sections of the settings."""
    with ExitStack() as stack:
        yield lambda database, **sections: stack.enter_context(
            closing(site_of(database, brokers, **sections))
        )


@pytest.fixture
def topic(topics):
    return topics.create(partitions=1)
