"""Topic patterns: the globs that may stand beside plain names in a sink's `topics`."""

import re
from collections.abc import Collection
from fnmatch import fnmatchcase

_GLOB = re.compile(r"[A-Za-z0-9._*?-]{1,249}")
# The last choice is a regular expression's .* after a separator. As a glob it is legal, and would match nothing.
_REGEX = re.compile(r"[\^$\\+|()]|(^|[._-])\.\*")
_RULE = "in a pattern, * stands for any characters and ? for one, as in outbox.event.*"


def is_pattern(entry: str) -> bool:
    return "*" in entry or "?" in entry


def pattern_problem(entry: str) -> str | None:
    """What is wrong with an entry that seems meant as a pattern. None for a good one, and for any other text."""
    if _REGEX.search(entry):
        return f"it looks like a regular expression, and {_RULE}"
    if re.search(r"[\[\]{}]", entry):
        return f"list each choice as an entry of its own: {_RULE}"
    if is_pattern(entry) and not _GLOB.fullmatch(entry):
        return f"a pattern has up to 249 ASCII letters, digits, '.', '_', '-', '*' or '?'; {_RULE}"
    if is_pattern(entry) and entry.startswith("__"):
        return "a pattern never matches Kafka's internal topics, whose names start with __"
    return None


def matches(entry: str, topic: str) -> bool:
    """Whether a name or a pattern stands for this topic.

    Names with two leading underscores are Kafka's own. Those with one, such as _schemas, are its tools' by custom,
    so only a pattern that spells the underscore out matches them.
    """
    if not is_pattern(entry):
        return entry == topic
    if topic.startswith("__") or (topic.startswith("_") and not entry.startswith("_")):
        return False
    return fnmatchcase(topic, entry)


def selects(entries: Collection[str], topic: str) -> bool:
    return any(matches(entry, topic) for entry in entries)


def names_in(entries: Collection[str]) -> list[str]:
    return [entry for entry in entries if not is_pattern(entry)]


def patterns_in(entries: Collection[str]) -> list[str]:
    return [entry for entry in entries if is_pattern(entry)]
