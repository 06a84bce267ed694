import pytest

from relay.outbox.store import horizon
from tests.outbox.cursor.scene import CursorScene


@pytest.fixture
def new_scene(relay, new_rig, topics, topic, monkeypatch):
    """Gaps are old enough at once, so that only a transaction that is still open keeps one in the cursor."""
    monkeypatch.setattr(horizon, "TRAIL", 0)
    return lambda database, **outbox: CursorScene(relay, new_rig, database, topics, {"topic": topic} | outbox)


@pytest.fixture
def scene(new_scene, database):
    return new_scene(database)
