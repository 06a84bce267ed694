"""Reduces an event's error to its cause, so that errors which differ only in an id can be counted together."""

import re
from functools import lru_cache
from http import HTTPStatus

from relay.errors.text import one_line, without_row_data

PLACEHOLDER = "#"
_LONGEST_CAUSE = 500

_ENDING = re.compile(r"(?: \(SQLSTATE \w{5}\))?(?: \(at [^()]+:\d+\))?\Z")
_QUOTED = r"""(?:'[^']*'|"[^"]*")"""
_NAMED_THINGS = (
    "attribute|argument|column|constraint|field|function|index|module|property|relation|table|type"
)
_STATUS_WORDS = r"""
      http\w*(?:/[\d.]+)?(?:\ error)?|(?:status|error|response)[\ _]?code|code(?=["'=:])
    | status|answered|returned|responded(?:\ with)?|response
"""
_STATUS_LINES = "|".join(f"{status.value}:? {re.escape(status.phrase)}" for status in HTTPStatus)

# Text that tells one cause from another, although it may look like an id.
_KEPT = rf"""
      \AKeyError:\ '[a-z_]*(?:address|line|street|phone)\d'
    | (?i:{_STATUS_WORDS})["']?[ :=\[(]{{1,3}}[1-5]\d\d(?![\w-])
    | \A[A-Za-z_]\w*(?=:)
    | (?i:errno|sqlstate|exit\ (?:code|status))[ :=]{{1,2}}-?\w+
    | (?=[1-5]\d\d:?\ [A-Z])(?:(?-x:{_STATUS_LINES})|\d+\ (?:Client|Server)\ Error)
    | (?:{_NAMED_THINGS})\ (?:'[A-Za-z_][\w.]*'|"[A-Za-z_][\w.]*")
    | webhook\ at\ \S+
    | (?i:utf-?(?:8|16|32)|u?(?:int|float)(?:2|4|8|16|32|64)|base\ ?(?:10|16|64)|sha-?(?:1|256|512)|ipv[46])(?![\w-])
"""
# Words after which a quoted text is one event's value, even if it has no digit.
_BEFORE_VALUE = rf"""
    (?:(?i:no\ such|unknown)\ (?!{_NAMED_THINGS}|key)\w+|(?:\w+_)?(?:id|ID|uuid)|[a-z]+Id|to\ float|with\ base\ \d+)
    ["']?[ :=]{{1,2}}
"""
_ID = r"""
      [\w.+-]{1,64}@[\w-]+(?:\.[\w-]+)+
    | (?=[\w-]*[A-Z])(?=[\w-]*[a-z])(?=[\w-]*\d)[\w-]{16,}+(?![.,:+]\d)
    | (?:[^\W\d]++-?){0,8}+\d\w*+(?:(?:-|[.,:+](?=\d))\w++)*+
    | [a-fA-F]{8,}(?![\w-])
    | [a-z]{2,5}_(?=[a-z]*[A-Z])[A-Za-z]{12,}(?!\w)
"""
_PARTS = re.compile(
    rf"""(?<!\w)(?:
          (?P<kept>{_KEPT})
        | (?P<before>{_BEFORE_VALUE}){_QUOTED}
        | (?<!KeyError:\ ){_QUOTED}(?=\ (?:was\ )?not\ found)
        | (?:-(?=\d))?(?:{_ID})
    )""",
    re.VERBOSE,
)
# Stands for the event's own id until the patterns have run. No stored error has it, and to them it is no word.
_OWN = "\0"
# _PARTS is slow. With one foreign digit for each long id, a flood's messages are alike, and are found in a cache.
_LONG_ID = re.compile(r"[0-9a-f](?:[0-9a-f]{7,}+(?:-[0-9a-f]{4,}+)*+|(?<=[0-9])(?<![:0-9].)[0-9]{3,}+)")
_ANY_DIGITS = "\N{TIBETAN DIGIT ZERO}"


def cause_of(error: str, aggregate_id: str | None = None, event_id: str | None = None) -> str:
    """The error as one printable line, with `#` for each id and number, and without PostgreSQL's row data.

    Names, HTTP statuses, error codes and the place in the handler stay.
    """
    message, ending = _split(error)
    message = message.partition(" DETAIL:")[0]
    for own in sorted((aggregate_id or "", event_id or ""), key=len, reverse=True):
        # A short number may be a status by chance. Where it is not, the patterns find it.
        if own and own in message and not (len(own) <= 5 and own.isdigit()):
            message = _without_word(message, own)
    cause = _generalized(_LONG_ID.sub(_ANY_DIGITS, message), ending)
    return _generalized(message, ending) if _ANY_DIGITS in cause else cause  # the digits were part of a name


def family_of(cause: str) -> tuple[str, str]:
    """What causes share if they come from one line of code: the first word, and the error code and place."""
    return cause.partition(" ")[0], _split(cause)[1]


def _without_word(message: str, word: str) -> str:
    """Replaces `word` wherever it is not a part of a longer one."""
    done, *rest = message.split(word)
    for after in rest:
        is_inside = _continues(done[-1:]) or _continues(after[:1])
        done += (word if is_inside else _OWN) + after
    return done


def _continues(character: str) -> bool:
    return character.isalnum() or character in ("_", "-")


def _split(error: str) -> tuple[str, str]:
    start = error.rfind(" (SQLSTATE ")
    ending = (start >= 0 and _ENDING.match(error, start)) or _ENDING.match(
        error, max(error.rfind(" (at "), 0)
    )
    return (error[: ending.start()], ending[0]) if ending else (error, "")


@lru_cache(maxsize=2048)
def _generalized(message: str, ending: str) -> str:
    message = without_row_data(message + ending).removesuffix(ending)
    message = " ".join(_PARTS.sub(_replacement, message).replace(_OWN, PLACEHOLDER).split())
    if len(message) > _LONGEST_CAUSE:
        message = f"{message[:_LONGEST_CAUSE]}..."
    return one_line(message + ending)


def _replacement(part: re.Match[str]) -> str:
    if part["kept"]:
        return part[0]
    quote = part[0][-1] if part[0][-1] in "'\"" else ""
    return f"{part['before'] or ''}{quote}{PLACEHOLDER}{quote}"
