"""Remembers the secrets in use, so that text from libraries and handlers can be cleared of them."""

from collections import deque
from urllib.parse import quote

# Bounded, because short-lived passwords keep coming. The ones in use are remembered again on each connect.
_known: deque[str] = deque(maxlen=256)


def remember(secret: str) -> str:
    for form in (secret, quote(secret, safe="")):
        if form and form not in _known:
            _known.append(form)
    return secret


def redact(text: str) -> str:
    for secret in sorted(_known, key=len, reverse=True):
        text = text.replace(secret, "***")
    return text
