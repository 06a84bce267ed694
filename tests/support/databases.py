import secrets
from urllib.parse import urlsplit

import psycopg
from psycopg import sql

from relay.sandbox.postgres import create_database


class Database:
    """A new database, owned by a new ordinary role. Both are called `name`."""

    def __init__(self, server_url, template=None):
        self.name = f"test_{secrets.token_hex(6)}"
        self.url = create_database(server_url, self.name, template=template.name if template else "template1")
        self.superuser_url = urlsplit(server_url)._replace(path=f"/{self.name}").geturl()
        self.port = urlsplit(server_url).port
        self._server_url = server_url
        self._connections = []
        if template:
            owners = map(sql.Identifier, (template.name, self.name))
            self.execute(sql.SQL("REASSIGN OWNED BY {} TO {}").format(*owners), superuser=True)

    def url_through(self, port):
        """The owner's URL by way of a proxy or pooler on another loopback port."""
        return self.url.replace(f":{self.port}/", f":{port}/")

    def connect(self, *, superuser=False, **options):
        """Not in autocommit unless asked. Closed when the test ends."""
        self._connections.append(psycopg.connect(self.superuser_url if superuser else self.url, **options))
        return self._connections[-1]

    def execute(self, query, parameters=None, *, superuser=False):
        """Commits, and returns the rows if there are any. A new connection each time outlives restarts."""
        with psycopg.connect(self.superuser_url if superuser else self.url, autocommit=True) as conn:
            cursor = conn.execute(query, parameters)
            return cursor.fetchall() if cursor.description else []

    def column(self, query, parameters=None, **options):
        return [row[0] for row in self.execute(query, parameters, **options)]

    def value(self, query, parameters=None, **options):
        (only,) = self.column(query, parameters, **options)
        return only

    def make_template(self):
        # REASSIGN OWNED in a clone would also take this database, if its role still owned it.
        self._on_server("ALTER DATABASE {} OWNER TO CURRENT_USER")

    def close(self):
        for conn in self._connections:
            conn.close()

    def drop(self):
        self.close()
        self._on_server("DROP DATABASE IF EXISTS {} WITH (FORCE)")
        self._on_server("DROP ROLE {}")

    def _on_server(self, statement):
        with psycopg.connect(self._server_url, autocommit=True) as conn:
            conn.execute(sql.SQL(statement).format(sql.Identifier(self.name)))
