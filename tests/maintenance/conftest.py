import pytest


@pytest.fixture
def topic(topics):
    return topics.create(partitions=1)
