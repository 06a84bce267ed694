import pytest

from tests.maintenance.scheduled.scene import mover_of


@pytest.fixture
def app(database):
    return database.connect(autocommit=True)


@pytest.fixture
def mover(database):
    return mover_of(database.connect(autocommit=True))
