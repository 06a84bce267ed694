"""The tests need PostgreSQL, at RELAY_DATABASE_URL, and no Kafka. Each is rolled back."""

from pathlib import Path

import pytest
from alembic import command
from alembic.config import Config
from shop.database import CustomerTotal, make_engine
from sqlalchemy import delete
from sqlalchemy.orm import Session

from relay.testing import clear

SHOP = Path(__file__).parents[1]


@pytest.fixture(scope="session")
def alembic_config():
    return Config(SHOP / "alembic.ini")


@pytest.fixture(scope="session")
def relay_toml():
    return SHOP / "relay.toml"


@pytest.fixture(scope="session")
def engine(alembic_config):
    command.upgrade(alembic_config, "head")
    engine = make_engine()
    yield engine
    engine.dispose()


@pytest.fixture
def session(engine):
    """Its commits are savepoints in a transaction that never commits, in which earlier rows are gone too."""
    with engine.connect() as connection:
        clear(connection)
        connection.execute(delete(CustomerTotal))
        with Session(connection, join_transaction_mode="create_savepoint") as session:
            yield session
        connection.rollback()
