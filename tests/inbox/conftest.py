import contextlib

import pytest

from tests.inbox.harness import LocalSink
from tests.support.databases import Database

_CLEAN = """
DROP TABLE IF EXISTS view, effects CASCADE;
CREATE TABLE effects (n bigint GENERATED ALWAYS AS IDENTITY, what text);
DELETE FROM outbox
"""


@pytest.fixture(scope="module")
def _module_database(postgres_url, migrated_template):
    database = Database(postgres_url, migrated_template)
    yield database
    database.drop()


@pytest.fixture
def db(_module_database):
    """A database that the module's tests share, with an empty `outbox` and `effects` and no `view`."""
    _module_database.execute(_CLEAN)
    yield _module_database
    _module_database.close()


@pytest.fixture
def new_sink(db):
    with contextlib.ExitStack() as cleanup:
        yield lambda **options: cleanup.enter_context(contextlib.closing(LocalSink(db, **options)))
