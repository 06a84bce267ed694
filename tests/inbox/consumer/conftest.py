import pytest

from tests.inbox.consumer.scene import Scene


@pytest.fixture
def new_scene(relay, database, topics):
    return lambda partitions: Scene(relay, database, topics, partitions)


@pytest.fixture
def scene(new_scene):
    return new_scene(partitions=3)
