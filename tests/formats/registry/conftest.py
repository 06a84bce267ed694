import pytest

from relay.sandbox import SchemaRegistry
from tests.inbox.conftest import _module_database, db, new_sink  # noqa: F401
from tests.support.registry import RegistryUser


@pytest.fixture(scope="session")
def registry_server():
    with SchemaRegistry() as server:
        yield server


@pytest.fixture
def registry(registry_server):
    return RegistryUser(registry_server.url)
