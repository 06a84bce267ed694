import pytest

from tests.outbox.tenants.scene import Tenants


@pytest.fixture
def tenants(relay, empty_database, topics):
    return Tenants(relay, empty_database, topics)
