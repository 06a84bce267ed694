"""The findings of `relay doctor`, each with its fix."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from relay.errors import RelayError

# An error stops the work, a warning puts a guarantee at risk, and a note needs no attention.
Level = Literal["error", "warning", "note"]


class Fix(NamedTuple):
    """SQL, TOML or a shell command for the user to paste."""

    kind: Literal["sql", "toml", "shell"]
    text: str


MIGRATE = Fix("shell", "relay migrate")
# The fix for a problem that has none to paste, such as a wrong password or a handler's typo.
AGAIN = Fix("shell", "relay doctor  # after the change that the message names")


@dataclass(frozen=True)
class Finding:
    """One problem that a check found."""

    level: Level
    check: str
    problem: str
    fix: Fix

    def public(self) -> dict[str, str]:
        return {
            "level": self.level,
            "check": self.check,
            "problem": self.problem,
            "fix": self.fix.text,
            "fix_kind": self.fix.kind,
        }


@dataclass
class Report:
    """The findings so far, and the names of the checks that ran."""

    findings: list[Finding] = field(default_factory=list)
    checked: list[str] = field(default_factory=list)

    def ran(self, *checks: str) -> None:
        self.checked += [check for check in checks if check not in self.checked]

    def add(self, level: Level, check: str, problem: str, fix: Fix) -> None:
        self.ran(check)
        if (finding := Finding(level, check, problem, fix)) not in self.findings:
            self.findings.append(finding)

    def add_error(self, check: str, error: RelayError) -> None:
        """Adds one of the relay's own errors, with its SQL as the fix if it has any."""
        self.add("error", check, error.explanation, Fix("sql", error.sql) if error.sql else AGAIN)

    def has_error(self, *checks: str) -> bool:
        return any(finding.level == "error" and finding.check in checks for finding in self.findings)

    @property
    def needs_attention(self) -> bool:
        return any(finding.level != "note" for finding in self.findings)


def setting(section: tuple[str, ...], values: Mapping[str, object]) -> Fix:
    lines = [f"{_key(key)} = {_value(value)}" for key, value in values.items()]
    return Fix("toml", "\n".join([f"[{'.'.join(map(_key, section))}]", *lines]))


def _value(value: object) -> str:
    if isinstance(value, str) and '"' in value and "'" not in value and value.isprintable():
        return f"'{value}'"
    return json.dumps(value, ensure_ascii=False)


def _key(name: str) -> str:
    return name if re.fullmatch(r"[A-Za-z0-9_-]+", name) else json.dumps(name, ensure_ascii=False)
