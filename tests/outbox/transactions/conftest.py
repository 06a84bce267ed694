import pytest

from tests.outbox.transactions.scene import TransactionalScene


@pytest.fixture
def new_scene(relay, new_rig, database, topics, topic):
    def create(mode="mark", database=database, **outbox):
        outbox = {"topic": topic, "after_publish": mode} | outbox
        return TransactionalScene(relay, new_rig, database, topics, outbox)

    return create


@pytest.fixture
def scene(new_scene):
    return new_scene()
