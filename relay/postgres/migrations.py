"""The ledger of numbered migrations, and the steps that `relay migrate` is made of."""

import re
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import psycopg
from psycopg import sql

from relay.config import DatabaseSettings
from relay.errors import ConfigError, RelayError
from relay.postgres.catalog import Table, index_is_valid
from relay.postgres.connection import Connection, connect
from relay.postgres.queries import SQL_DIRECTORY, Queries, compose, fragment
from relay.postgres.stand_in import savepoint

_LOCK_ATTEMPTS = 60
_LOCK_PAUSE = 0.5


@dataclass(frozen=True)
class MigrationStep:
    """One step of `relay migrate`: its statements, and a note for the user.

    If a step is interrupted, the next run plans it again.
    """

    note: str
    statements: tuple[sql.Composable, ...] = ()
    # Set on a concurrent index build, which cannot run in a transaction: the same build, which can.
    blocking: "MigrationStep | None" = None
    indexed_table: sql.Identifier | None = None

    def script(self, *, commits: bool = True) -> str:
        lines = self._lines()
        body = ["BEGIN;", *lines, "COMMIT;"] if lines and commits and not self.blocking else lines
        return "\n".join(["-- " + " ".join(self.note.split()), *body])

    def run(self, conn: Connection) -> None:
        def execute() -> None:
            for statement in self.statements:
                conn.execute(statement.as_bytes())

        def commit() -> None:
            with conn.atomic(fragment("postgres/schema", "begin_step").as_bytes()):
                execute()

        if self.blocking:
            execute()
        else:
            self._until_it_has_its_locks(commit)

    def run_in_transaction(self, conn: Connection) -> None:
        """Runs the step in the caller's transaction, as one statement, since asyncpg sends no more at a time."""
        body = fragment("postgres/schema", "step_body", script=sql.Literal("\n".join(self._lines())))

        def attempt() -> None:
            with savepoint(conn):
                conn.execute(fragment("postgres/schema", "run_step", body=sql.Literal(body.as_string())))

        if self.statements:
            self._until_it_has_its_locks(attempt)

    def _lines(self) -> list[str]:
        return [f"{statement.as_string().strip().removesuffix(';')};" for statement in self.statements]

    def _until_it_has_its_locks(self, attempt: Callable[[], None]) -> None:
        for _ in range(_LOCK_ATTEMPTS):
            try:
                return attempt()
            except (psycopg.errors.LockNotAvailable, psycopg.errors.DeadlockDetected):
                time.sleep(_LOCK_PAUSE)
        raise RelayError(
            f"A long transaction keeps a table locked ({self.note}).", fix="End it, and migrate again."
        )


def schema_of(settings: DatabaseSettings) -> sql.Identifier:
    return sql.Identifier(settings.schema_name)


def _migrations() -> dict[int, str]:
    names = sorted(file.name for file in (SQL_DIRECTORY / "migrations").iterdir())
    return {int(name.partition("_")[0]): name for name in names if name.endswith(".sql")}


def created_tables() -> set[str]:
    """The tables that the migrations create. `database.schema` may name a schema that has others too."""
    texts = ((SQL_DIRECTORY / "migrations" / name).read_text("utf-8") for name in _migrations().values())
    return {"migrations", *re.findall(r"^CREATE (?:\w+ )?TABLE \{schema\}\.(\w+)", "\n".join(texts), re.M)}


def applied_versions(conn: Connection, settings: DatabaseSettings) -> set[int]:
    queries = Queries("postgres/schema", schema=schema_of(settings))
    [(_, has_ledger)] = conn.run(queries["state"], schema=settings.schema_name)
    return {version for (version,) in conn.run(queries["versions"])} if has_ledger else set()


def require_migrated(conn: Connection, settings: DatabaseSettings) -> None:
    """Raises ConfigError if a migration is missing. A newer schema is accepted, because migrations only add."""
    try:
        missing = _migrations().keys() - applied_versions(conn, settings)
    except psycopg.errors.InsufficientPrivilege as error:
        raise ConfigError(
            f"{error.diag.message_primary}.", see_doctor="`relay doctor` prints the GRANTs."
        ) from None
    if missing:
        raise ConfigError(
            f"The schema {settings.schema_name!r} is not up to date.", fix="Run `relay migrate`."
        )


def migration_steps(conn: Connection | None, settings: DatabaseSettings) -> Iterator[MigrationStep]:
    """The steps that apply the missing migrations. Without a connection, plans for an empty database."""
    schema = schema_of(settings)
    [(has_schema, has_ledger)] = (
        conn.run(Queries("postgres/schema")["state"], schema=settings.schema_name)
        if conn
        else [(False, False)]
    )
    if not has_ledger:
        # Even IF NOT EXISTS needs the right to create schemas, which the owner of a ready one may lack.
        names = ["ledger"] if has_schema else ["create_schema", "ledger"]
        statements = tuple(fragment("postgres/schema", name, schema=schema) for name in names)
        yield MigrationStep(f"created the ledger in schema {settings.schema_name}", statements)
    applied = applied_versions(conn, settings) if conn else set()
    for version, name in _migrations().items():
        if version not in applied:
            body = compose((SQL_DIRECTORY / "migrations" / name).read_text("utf-8"), schema=schema)
            record = fragment(
                "postgres/schema",
                "record",
                schema=schema,
                version=sql.Literal(version),
                name=sql.Literal(name),
            )
            yield MigrationStep(f"applied migration {name}", (body, record))


def index_name(purpose: str, table: str, definition: sql.Composable) -> str:
    """An index's name. It has a hash of the definition, so an index built for other settings has another name."""
    return f"relay_{purpose}_{zlib.crc32((table + definition.as_string()).encode()):08x}"


def index_steps(
    conn: Connection | None, table: Table, purpose: str, definition: sql.Composable
) -> Iterator[MigrationStep]:
    """Builds the index without blocking writers, and again if an earlier build was interrupted."""

    def build(schema: str, relation: str, *, concurrently: bool) -> Iterator[MigrationStep]:
        name = index_name(purpose, relation, definition)
        valid = index_is_valid(conn, schema, name) if conn else None
        if valid:
            return
        indexed = sql.Identifier(schema, relation)

        def step(how: str) -> MigrationStep:
            parts = {"concurrently": compose(how), "table": indexed, "definition": definition}
            drop = fragment("postgres/schema", "drop_index", **parts, index=sql.Identifier(schema, name))
            create = fragment("postgres/schema", "create_index", **parts, name=sql.Identifier(name))
            statements = (create,) if valid is None else (drop, create)
            return MigrationStep(f"built index {name} on {relation}", statements, indexed_table=indexed)

        yield replace(step("CONCURRENTLY "), blocking=step("")) if concurrently else step("")

    if conn and table.partitioned:
        if index_is_valid(conn, table.schema, index_name(purpose, table.name, definition)):
            return
        # A partitioned index cannot be built concurrently, but it takes over its partitions' ready ones.
        for schema, leaf in conn.run(Queries("postgres/schema")["leaves"], oid=table.oid).fetchall():
            yield from build(schema, leaf, concurrently=True)
    yield from build(table.schema, table.name, concurrently=bool(table.oid) and not table.partitioned)


@contextmanager
def migration_lock(settings: DatabaseSettings) -> Iterator[None]:
    """Lets one `migrate` run at a time. The lock has its own connection, as index builds run outside a transaction."""
    queries = Queries("postgres/schema")
    with connect(settings) as conn, conn.atomic(queries["begin_lock"]):
        while not conn.value(queries["try_lock"]):
            time.sleep(0.2)
        yield


def take_migration_lock(conn: Connection) -> None:
    """Takes the lock of `migration_lock` until the caller's transaction ends. The wait is bounded."""
    queries = Queries("postgres/schema")
    for _ in range(2 * _LOCK_ATTEMPTS):
        # Rolling the savepoint back drops the statement's snapshot, which a concurrent index build would wait for.
        with savepoint(conn):
            [(locked, is_awaited)] = conn.run(queries["try_lock_in_transaction"])
            if locked:
                return
            conn.run(Queries("postgres/borrowed")["roll_back_to_savepoint"])
        if is_awaited:
            break
        time.sleep(_LOCK_PAUSE)
    raise RelayError(
        "Another migration of the relay's schema is running.", fix="Migrate again when it has ended."
    )
