"""Finds row security policies that may keep outbox rows from the relay's role.

A hidden row cannot be looked for, so the policies are judged instead: one is fine only if it passes every row
whatever the row holds.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, partial
from itertools import count
from typing import NamedTuple

import psycopg
from psycopg import sql

from relay.config import Settings
from relay.postgres.catalog import Table
from relay.postgres.connection import Connection, opening
from relay.postgres.queries import Queries, compose, fragment, verbatim

_CODES = {"SELECT": "r", "UPDATE": "w", "DELETE": "d"}
_SAMPLE_PAGES = 500
_TOKEN = re.compile(r"""'[^']*'|"[^"]*"|[()]| OR """)


class Policy(NamedTuple):
    """A row of pg_policy, with its expressions as the server prints them."""

    name: str
    command: str
    permissive: bool
    using: str | None
    check: str | None
    applies: bool  # to the relay's role


@dataclass(frozen=True)
class Restriction:
    """Row security that stands in the relay's way."""

    problem: str
    fix: str
    stalls: bool  # a row may be readable and yet impossible to mark or delete


def find_restriction(
    conn: Connection, settings: Settings, table: Table, role: str | None = None
) -> Restriction | None:
    """`role` is the relay's, if it is not the one that is connected."""
    queries = _queries(table)
    [(name, connected, filtered)] = conn.run(queries["is_filtered"], role=role)
    if not filtered:
        return None
    policies = [Policy(*row) for row in conn.run(queries["policies"], role=name)]
    is_true = cache(partial(_is_true, conn, settings, queries) if connected else "true".__eq__)
    # The exemption that the fix prints, which needs no evaluation as that role.
    exempt = f"(CURRENT_USER = {sql.Literal(name).as_string().strip()}::name)"

    def passes(expression: str | None) -> bool:
        return any(part == exempt or is_true(part) for part in _alternatives(expression or "false"))

    def of(command: str) -> list[Policy]:
        return [p for p in policies if p.applies and p.command in ("*", _CODES[command])]

    outbox = settings.outbox
    deletes = outbox.after_publish == "delete"
    # Deleting takes the UPDATE policies too: they apply to locking a row.
    tests = [("SELECT", False)] + [("UPDATE", False)] * (outbox.after_publish != "leave")
    tests += [("UPDATE", True)] * (outbox.after_publish == "mark")
    tests += [("DELETE", False)] * bool(deletes or outbox.retention)
    unpermitted: list[str] = []
    restricted: dict[Policy, list[str]] = {}
    for command, new_row in tests:
        expressions = {p: (new_row and p.check) or p.using for p in of(command)}
        if not any(p.permissive and passes(text) for p, text in expressions.items()):
            unpermitted.append(command)
        for policy, text in expressions.items():
            if not policy.permissive and text and not passes(text):
                restricted.setdefault(policy, []).append(command)
    blocked = {*unpermitted, *(command for commands in restricted.values() for command in commands)}
    if not blocked:
        return None

    who = sql.Identifier(name).as_string()
    fixes = [_exempting(policy, table, exempt) for policy in restricted]
    if unpermitted:
        taken = {policy.name for policy in policies}
        free = next(n for number in count() if (n := f"relay{number or ''}") not in taken)
        fixes.insert(0, f"CREATE POLICY {free} ON {table} TO {who} USING (true);")
    commands = " or ".join(command for command in _CODES if command in blocked)
    problem = (
        f"row security does not let role {who} {commands} every row of {table}. A row that it cannot read is "
        "never sent, and one that it cannot mark or delete is sent again and again. Run the fix as the table's "
        "owner; if the application shares that role, give the relay one of its own first"
    )
    settle = "DELETE" if deletes else "UPDATE"
    return Restriction(problem, "\n".join(fixes), settle in blocked and of(settle) != of("SELECT"))


def estimate_hidden(conn: Connection, settings: Settings, table: Table) -> int:
    """The table's live rows less those that the role sees in a sample of pages, and at least 1."""
    queries = _queries(table)
    [(live, pages)] = conn.run(queries["size"])
    share = min(_SAMPLE_PAGES / max(pages, 1), 1)
    try:
        with conn.atomic(opening(settings.database.timeout)):
            visible = conn.value(queries["visible"], percent=100 * share)
    except psycopg.Error:  # the policy itself fails, such as on a setting that only the application has
        if conn.closed:
            raise
        visible = 0
    return max(int(live - visible / share), 1)


def _queries(table: Table) -> Queries:
    oid = sql.Literal(table.oid)
    return Queries(
        "outbox/watch", oid=oid, table=table.identifier, leaves=fragment("outbox/watch", "leaves", oid=oid)
    )


def _alternatives(expression: str) -> Iterator[str]:
    """Splits at the outermost ORs. The server prints every operation in parentheses of its own."""
    depth, start, parts = 0, 1, []
    for token in _TOKEN.finditer(expression):
        depth += (token[0] == "(") - (token[0] == ")")
        if depth == 0 and token.end() < len(expression):
            break  # no pair of parentheses encloses it all
        if depth == 1 and token[0] == " OR ":
            parts.append(expression[start : token.start()])
            start = token.end()
    else:
        if parts and expression.startswith("(") and not expression.startswith("( SELECT"):
            for part in (*parts, expression[start:-1]):
                yield from _alternatives(part)
            return
    yield expression


def _is_true(conn: Connection, settings: Settings, queries: Queries, expression: str) -> bool:
    """Evaluated without a row, so an expression that depends on one fails, and is not true."""
    if expression in ("true", "false"):
        return expression == "true"
    try:
        with conn.atomic(opening(settings.database.timeout)):
            conn.run(queries["read_only"])
            [(value,)] = conn.execute(compose("SELECT {test}", test=verbatim(expression)).as_bytes())
    except psycopg.Error:
        if conn.closed:
            raise
        return False
    return value is True


def _exempting(policy: Policy, table: Table, exempt: str) -> str:
    clauses = {"USING": policy.using, "WITH CHECK": policy.check}
    changes = " ".join(f"{clause} ({exempt} OR {text})" for clause, text in clauses.items() if text)
    return f"ALTER POLICY {sql.Identifier(policy.name).as_string()} ON {table} {changes};"
