import contextlib
import gc
import os
from urllib.parse import urlsplit

import pytest

pytest.register_assert_rewrite("tests.support")

from tests.support import servers  # noqa: E402
from tests.support.databases import Database  # noqa: E402
from tests.support.runner import Relay  # noqa: E402
from tests.support.states import relay_database  # noqa: E402
from tests.support.topics import Topics  # noqa: E402

_started = contextlib.ExitStack()


def _postgres_url():
    if not os.environ.get(servers.POSTGRES_VARIABLE):
        os.environ[servers.POSTGRES_VARIABLE] = _started.enter_context(
            servers.shared_postgres()
        ).superuser_url
    return os.environ[servers.POSTGRES_VARIABLE]


def _brokers():
    if not os.environ.get(servers.KAFKA_VARIABLE):
        os.environ[servers.KAFKA_VARIABLE] = _started.enter_context(servers.shared_kafka()).bootstrap
    return os.environ[servers.KAFKA_VARIABLE]


@pytest.hookimpl(tryfirst=True)
def pytest_sessionstart(session):
    # xdist's workers inherit the variables. Without workers, a server starts when a test first needs it.
    if session.config.pluginmanager.has_plugin("dsession"):
        _postgres_url()
        _brokers()


def pytest_unconfigure():
    _started.close()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.failed and report.when == "call":
        for value in getattr(item, "funcargs", {}).values():
            if isinstance(value, Relay):
                report.sections.append(("relay processes", value.describe()))
    return report


@pytest.fixture(scope="session")
def postgres_url():
    """A superuser's URL on the shared server."""
    return _postgres_url()


@pytest.fixture(scope="session")
def brokers():
    return _brokers()


@pytest.fixture(scope="session")
def migrated_template(postgres_url):
    template = Database(postgres_url)
    try:
        with contextlib.closing(Relay()) as relay:
            relay.run("migrate", database=template)
        template.make_template()
        yield template
    finally:
        template.drop()


@pytest.fixture
def new_database(postgres_url, request):
    with contextlib.ExitStack() as cleanup:

        def create(*, migrated=True):
            template = request.getfixturevalue("migrated_template") if migrated else None
            database = Database(postgres_url, template)
            cleanup.callback(database.drop)
            return database

        yield create


@pytest.fixture
def database(new_database):
    return new_database()


@pytest.fixture
def empty_database(new_database):
    return new_database(migrated=False)


@pytest.fixture
def topics(brokers):
    topics = Topics(brokers)
    yield topics
    topics.delete_created()


@pytest.fixture
def topic(topics):
    return topics.create()


@pytest.fixture
def relay(brokers, new_database, topics):
    # Asking for the other two ends the processes before their databases and topics are dropped.
    with contextlib.closing(Relay(brokers)) as relay:
        yield relay


@pytest.fixture
def new_role(new_database):
    """Makes a role without rights in a database, and returns its name and URL."""
    made = []

    def create(database):
        name = f"{database.name}_{len(made)}"
        database.execute(f"CREATE ROLE {name} LOGIN PASSWORD 'for-tests'", superuser=True)
        made.append((database, name))
        url = urlsplit(database.url)
        return name, url._replace(netloc=f"{name}:for-tests@{url.hostname}:{url.port}").geturl()

    yield create
    for database, name in made:
        database.execute(f"DROP OWNED BY {name}; DROP ROLE {name}", superuser=True)


@pytest.fixture
def open_db(brokers, new_database):
    """Opens a RelayDatabase in this process. Its keywords are sections of the settings."""
    with contextlib.ExitStack() as stack:
        yield lambda database, **sections: stack.enter_context(
            contextlib.closing(relay_database(database, brokers, **sections))
        )


@pytest.fixture
def no_automatic_collection():
    gc.disable()
    yield
    gc.enable()
