import pytest

from tests.saga.by_hand import Desk


@pytest.fixture
def desk(database):
    desk = Desk(database)
    with desk.conn:
        yield desk
