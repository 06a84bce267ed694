"""Remembers the secrets in use, so that text from libraries and handlers can be cleared of them."""

from collections import deque
from urllib.parse import quote

_lasting: set[str] = set()
# Tokens and generated passwords. Only the newest are kept, apart from the secrets that stay in use.
_short_lived: deque[str] = deque(maxlen=512)


def remember(secret: str, *, short_lived: bool = False) -> str:
    forms = {secret, quote(secret, safe="", errors="surrogateescape"), repr(secret)[1:-1]} - {""}
    if short_lived:
        _short_lived.extend(forms.difference(_short_lived.copy()))
    else:
        _lasting.update(forms)
    return secret


def redact(text: str) -> str:
    for secret in sorted([*_lasting.copy(), *_short_lived.copy()], key=len, reverse=True):
        text = text.replace(secret, "***")
    return text
