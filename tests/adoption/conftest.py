from urllib.parse import urlsplit

import pytest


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
