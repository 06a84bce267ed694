"""Each kind of connection or session that an application may have, behind one synchronous interface."""

import asyncio
import contextlib
import inspect
import json
from dataclasses import dataclass
from typing import Any

import psycopg


@dataclass
class Client:
    """`conn` is what the application would pass. It is in a transaction, or begins one with its first statement."""

    conn: Any
    execute: Any
    commit: Any
    rollback: Any
    runner: asyncio.Runner | None = None

    def call(self, owner, name, *arguments, **options):
        """Calls `owner.name(conn, ...)`, or its asynchronous form."""
        function = getattr(owner, f"{name}_async" if self.runner else name)
        return self.wait(function(self.conn, *arguments, **options))

    def wait(self, result):
        async def awaited():
            return await result

        return self.runner.run(awaited()) if inspect.isawaitable(result) else result

    def end(self, *, commit):
        self.wait(self.commit() if commit else self.rollback())


def sqlalchemy_url(url, driver):
    return url.replace("postgresql:", f"postgresql+{driver}:")


def django_database(url):
    parts = psycopg.conninfo.conninfo_to_dict(url)
    own = {name.upper(): parts[name] for name in ("user", "password", "host", "port")}
    return {"ENGINE": "django.db.backends.postgresql", "NAME": parts["dbname"], **own}


def point_django_at(url):
    """Django is configured once in a process, so later calls change its one connection."""
    import django
    from django.conf import settings
    from django.db import connection

    if not settings.configured:
        settings.configure(DATABASES={"default": django_database(url)})
        django.setup()
    connection.close()
    connection.settings_dict.update(django_database(url))
    return connection


def _psycopg(url, _):
    with contextlib.closing(psycopg.connect(url, row_factory=psycopg.rows.dict_row)) as conn:
        yield Client(conn, conn.execute, conn.commit, conn.rollback)


def _async_psycopg(url, _):
    with asyncio.Runner() as runner:
        conn = runner.run(psycopg.AsyncConnection.connect(url))
        yield Client(conn, conn.execute, conn.commit, conn.rollback, runner)
        runner.run(conn.close())


def _psycopg2(url, _):
    import psycopg2.extras

    with contextlib.closing(psycopg2.connect(url, cursor_factory=psycopg2.extras.RealDictCursor)) as conn:
        yield Client(conn, conn.cursor().execute, conn.commit, conn.rollback)


def _asyncpg(url, kind):
    import asyncpg

    async def with_codec(conn):  # as most applications have it, which would encode a JSON text twice
        await conn.set_type_codec("jsonb", encoder=json.dumps, decoder=json.loads, schema="pg_catalog")

    async def connect():
        if kind == "pool":
            pool = await asyncpg.create_pool(url, min_size=1, max_size=1, init=with_codec)
            return await pool.acquire(), pool
        conn = await asyncpg.connect(url)
        return conn, conn

    with asyncio.Runner() as runner:
        conn, owner = runner.run(connect())
        runner.run(conn.execute("BEGIN"))
        ends = (lambda: conn.execute("COMMIT AND CHAIN"), lambda: conn.execute("ROLLBACK AND CHAIN"))
        yield Client(conn, conn.execute, *ends, runner)
        owner.terminate()
        runner.run(asyncio.sleep(0))


def _django(url, kind):
    from django.db import connections, transaction

    proxy, block = point_django_at(url), transaction.atomic()

    def end(*, rolls_back):
        transaction.set_rollback(rolls_back)
        block.__exit__(None, None, None)
        block.__enter__()

    with block:
        conn = proxy if kind == "proxy" else connections["default"]
        execute = proxy.cursor().execute
        yield Client(conn, execute, lambda: end(rolls_back=False), lambda: end(rolls_back=True))
        transaction.set_rollback(True)
    proxy.close()


def _sqlalchemy(url, kind, driver):
    from sqlalchemy import create_engine, orm, text

    engine = create_engine(sqlalchemy_url(url, driver))
    sessions = orm.sessionmaker(engine)
    conn = {"session": sessions, "scoped": lambda: orm.scoped_session(sessions), "core": engine.connect}[
        kind
    ]()
    yield Client(conn, lambda query: conn.execute(text(query)), conn.commit, conn.rollback)
    conn.close()
    engine.dispose()


def _async_sqlalchemy(url, kind, driver):
    from sqlalchemy import text
    from sqlalchemy.ext.asyncio import async_scoped_session, async_sessionmaker, create_async_engine

    engine = create_async_engine(sqlalchemy_url(url, driver))
    sessions = async_sessionmaker(engine)
    with asyncio.Runner() as runner:
        if kind == "core":
            conn = runner.run(engine.connect().start())
        else:
            conn = sessions() if kind == "session" else async_scoped_session(sessions, lambda: 0)
        yield Client(conn, lambda query: conn.execute(text(query)), conn.commit, conn.rollback, runner)
        runner.run(conn.close())
        runner.run(engine.dispose())


SYNCHRONOUS = [
    *("psycopg-plain", "psycopg2-plain", "django-proxy", "django-alias", "sqlalchemy-scoped-psycopg"),
    *(f"sqlalchemy-{kind}-{driver}" for kind in ("session", "core") for driver in ("psycopg", "psycopg2")),
]
ASYNCHRONOUS = [
    *("async_psycopg-plain", "asyncpg-plain", "asyncpg-pool", "async_sqlalchemy-scoped-asyncpg"),
    *(
        f"async_sqlalchemy-{kind}-{driver}"
        for kind in ("session", "core")
        for driver in ("psycopg", "asyncpg")
    ),
]


@contextlib.contextmanager
def open_client(name, url):
    library, *details = name.split("-")
    opened = globals()[f"_{library}"](url, *details)
    try:
        yield next(opened)
    finally:
        next(opened, None)
