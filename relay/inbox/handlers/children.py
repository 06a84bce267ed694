"""An upsert's child table: an array in the payload replaces its parent's rows there."""

from psycopg import sql

from relay.config import ChildSettings, ColumnSource
from relay.errors import ConfigError
from relay.inbox.consumer.records import Received
from relay.inbox.handlers.sources import Target, part
from relay.inbox.handlers.statements import (
    BatchStatement,
    SentEvents,
    TargetTable,
    all_of,
    same_key,
    typed_columns,
)
from relay.postgres.catalog import Column, has_unique_key, require_table
from relay.postgres.connection import Connection
from relay.postgres.queries import commas, compose


class ChildTable:
    """Its statements follow the parent's, which has locked the parents' rows. Raises ConfigError if it does not fit."""

    def __init__(
        self,
        conn: Connection,
        settings: ChildSettings,
        setting: str,
        schema: sql.Identifier,
        parent: TargetTable,
        keys: list[Target],
    ) -> None:
        self.table = table = require_table(
            conn, settings.table, f"{setting}.table", "Create it, or correct the name."
        )
        self.links = {
            table.column(own, f"{setting}.parent"): parent.table.column(theirs, f"{setting}.parent")
            for own, theirs in settings.parent.items()
        }
        linked = set(settings.parent.values())
        if not (
            linked >= {key.column.name for key in keys} or has_unique_key(conn, parent.table, list(linked))
        ):
            raise ConfigError(
                f"these columns are not unique in {parent.table}, so one parent would replace another's rows.",
                setting=f"{setting}.parent",
                fix="Write child column = parent column for each column of the parent's key.",
            )
        changing = {target.column for target in parent.targets}
        for column in set(self.links.values()) - {key.column for key in keys}:
            if column.nullable or column in changing:
                raise ConfigError(
                    f"{column.name!r} can change or be NULL in {parent.table}, and its children would be left behind.",
                    setting=f"{setting}.parent",
                    fix="Name the key, or a NOT NULL column that the table fills itself.",
                )
        child = TargetTable(
            conn,
            table,
            settings.columns,
            f"{setting}.columns",
            typed_fields=keys[0].typed_fields,
            first_number=len(parent.targets),
            also_given=settings.parent,
        )
        child.require_every_source()
        array = Target(Column("", "jsonb"), ColumnSource.model_validate(settings.array), -1)
        names = commas([key.name for key in keys])

        def statement(name: str, targets: list[Target], **more: sql.Composable) -> BatchStatement:
            sent = SentEvents(targets, array=array)
            typed_keys = typed_columns(keys, schema, keys)
            last = part("last_arrays", keys=names, typed_keys=typed_keys, sent=sent.rows, array=array.value)
            tables = {"table": parent.table.identifier, "child": table.identifier}
            return BatchStatement(
                part(name, **tables, last_arrays=last, same_key=same_key(keys), **more), sent
            )

        parents = [sql.Identifier("t", column.name) for column in self.links.values()]
        self._delete = statement("delete_children", keys, same_parent=self.same_parent)
        self._insert = statement(
            "insert_children",
            [*keys, *child.targets],
            keys=names,
            typed=typed_columns(child.targets, schema),
            array=array.value,
            schema=schema,
            message=sql.Literal(f"{settings.array} is not an array, which {table.name} needs"),
            columns=commas(
                [column.identifier for column in (*self.links, *(t.column for t in child.targets))]
            ),
            new_values=commas([*parents, *map(child.given_or_default, child.targets)]),
        )

    @property
    def same_parent(self) -> sql.Composable:
        pairs = self.links.items()
        return all_of(
            [compose("c.{own} = t.{theirs}", own=a.identifier, theirs=b.identifier) for a, b in pairs]
        )

    def replace(self, conn: Connection, events: list[Received]) -> None:
        """`events` are those that were not stale. Two statements, so that a new row may have an old one's key."""
        self._delete.run(conn, events)
        self._insert.run(conn, events)
