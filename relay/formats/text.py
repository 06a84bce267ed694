"""Turns a record's key and headers into text that PostgreSQL can store."""

import re

_LOOKS_ESCAPED = re.compile(r"\\x([0-9a-f]{2})+")


def as_text(value: bytes | str | None) -> str | None:
    """Returns valid text as it is, and anything that PostgreSQL cannot store as \\x and hex.

    Text that already looks like that is escaped too, so two different values never give the same result.
    """
    if value is None:
        return None
    raw = value if isinstance(value, bytes) else value.encode(errors="surrogatepass")
    try:
        text = raw.decode()
    except UnicodeDecodeError:
        return "\\x" + raw.hex()
    return "\\x" + raw.hex() if "\0" in text or _LOOKS_ESCAPED.fullmatch(text) else text
