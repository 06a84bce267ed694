import pytest

from relay import testing
from tests.support.clients import open_client
from tests.support.databases import Database


@pytest.fixture(scope="module")
def _module_database(postgres_url, migrated_template):
    database = Database(postgres_url, migrated_template)
    database.execute("CREATE TABLE effects (n bigint GENERATED ALWAYS AS IDENTITY, what text)")
    yield database
    database.drop()


@pytest.fixture
def db(_module_database):
    """A database that the module's tests share, with nothing in the relay's tables or in `effects`."""
    yield _module_database
    _module_database.close()
    testing.clear(_module_database.url)
    _module_database.execute("DELETE FROM effects")


@pytest.fixture
def client(request, db):
    with open_client(request.param, db.url) as client:
        yield client


@pytest.fixture(autouse=True)
def _no_settings_file(monkeypatch):
    monkeypatch.delenv("RELAY_CONFIG", raising=False)
