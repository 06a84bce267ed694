"""Installs and upgrades the relay's schema from Alembic or Django. It imports neither."""

import re
import warnings
from collections.abc import Callable
from functools import cache
from typing import Any

from relay.config import Settings
from relay.errors import ConfigError, RelayError
from relay.inbox.setup import INBOX_COLUMNS
from relay.ops.given_settings import GivenSettings, load_given
from relay.ops.migrate import carry_out_in_transaction
from relay.ops.tables import partitions_of, relay_tables
from relay.outbox.store.dispatch import FunctionNames, namesake_warnings
from relay.outbox.store.mapping import ORDER_COLUMN
from relay.postgres.borrowed import borrow
from relay.postgres.catalog import find_table, qualify
from relay.postgres.connection import Connection
from relay.postgres.stand_in import stand_in

__all__ = ["autogenerate_filters", "upgrade"]

_OUR_INDEX = re.compile(r"relay_[a-z]+_[0-9a-f]{8}")
_IF_ASYNC = "Call this from a function that you give to its run_sync(), as Alembic's async template does."


def upgrade(conn: Any, settings: GivenSettings = None, *, block_writes: bool = False) -> list[str]:
    """Does what `relay migrate` does, inside `conn`'s open transaction. Returns a line for each thing done.

    `conn` is Alembic's `op.get_bind()` or Django's `schema_editor.connection`. `settings` is the daemons' file, or a
    dict of the same shape. A large table that needs an index is refused, unless `block_writes` is set.
    """
    if conn is None or type(conn).__name__ == "MockConnection":
        raise RelayError(
            "What the relay's schema needs depends on the database, which Alembic's --sql mode cannot read.",
            fix="Skip this call if context.is_offline_mode(), and add the output of "
            "`relay migrate --sql --no-commit` to the script.",
        )
    own, loaded = stand_in(borrow(conn, _IF_ASYNC)), load_given(settings)
    _refuse_an_unnamed_second_outbox(own, loaded)
    notes = carry_out_in_transaction(own, loaded, block_writes=block_writes)
    if loaded.outbox.enabled:
        for danger, _ in namesake_warnings(own, loaded):
            warnings.warn(danger, RuntimeWarning, stacklevel=2)
    return notes


def _refuse_an_unnamed_second_outbox(conn: Connection, settings: Settings) -> None:
    """An application's migrations often run without the daemons' file, or once for each tenant's search_path.

    Either would add an outbox that no daemon publishes, or that `emit` does not write to.
    """
    outbox = settings.outbox
    if not outbox.enabled or outbox.model_fields_set & {"table", "tables"}:
        return
    if not (registered := sorted(FunctionNames(conn, settings).registered)):
        return
    found = find_table(conn, outbox.table, "outbox.table")
    name = ".".join((found.schema, found.name) if found else qualify(conn, outbox.table, "outbox.table"))
    if name not in registered:
        raise ConfigError(
            f"This database has the outbox {registered[0]}. These settings name none, so they would add {name}.",
            fix="Pass the daemons' settings. For a schema per tenant they need outbox.tables, and for a second "
            "outbox, outbox.table.",
        )


def autogenerate_filters(conn: Any, settings: GivenSettings = None) -> dict[str, Callable[..., bool]]:
    """`include_name` and `include_object` for Alembic's `context.configure`, which hide what is the relay's.

    An outbox or inbox that the application's models describe is still compared with them.
    """
    loaded = load_given(settings)
    own_schema = loaded.database.schema_name
    used_columns = {
        "inbox": set(INBOX_COLUMNS),
        "outbox": {ORDER_COLUMN, *dict(loaded.outbox.columns).values()},
    }

    # Not before Alembic asks: it never commits a transaction that was already open when it was configured.
    @cache
    def kinds() -> dict[tuple[str | None, str], str]:
        own = stand_in(borrow(conn, _IF_ASYNC))
        tables = relay_tables(own, loaded.database)
        tables += partitions_of(own, tables)
        found: dict[tuple[str | None, str], str] = {(t.schema, t.name): t.kind for t in tables}
        return found | {(None, t.name): t.kind for t in tables if t.is_on_search_path}

    def include_name(name: str | None, type_: str, parent_names: dict[str, str | None]) -> bool:
        """Keeps SQLAlchemy from reflecting our tables, some of whose types it would warn about."""
        return type_ != "table" or kinds().get((parent_names["schema_name"], name or "")) != "own"

    def include_object(item: Any, name: str | None, type_: str, reflected: bool, compare_to: Any) -> bool:
        is_in_no_model = reflected and compare_to is None
        if type_ == "table":
            kind = kinds().get((item.schema, item.name))
            # The whole schema, since a later release may have added tables to it.
            return not (kind == "own" or (is_in_no_model and (kind or item.schema == own_schema)))
        if type_ == "index" and is_in_no_model:
            return not _OUR_INDEX.fullmatch(name or "")
        if type_ == "column" and is_in_no_model:
            return name not in used_columns.get(kinds().get((item.table.schema, item.table.name), ""), ())
        return True

    return {"include_name": include_name, "include_object": include_object}
