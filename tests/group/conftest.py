import pytest

from tests.group.scene import Scene


@pytest.fixture
def scene(relay, database, topics):
    return Scene(relay, database, topics)
