"""What a webhook's URL and headers may be. No message repeats a URL or a header's value, which may be a secret."""

import re
from urllib.parse import urlsplit

_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_SET_BY_THE_RELAY = {
    *("webhook-id", "webhook-timestamp", "webhook-signature", "idempotency-key"),
    *("event-type", "event-sequence", "aggregate-type", "aggregate-id", "traceparent", "tracestate"),
    *("content-length", "transfer-encoding"),
}


def url_problem(url: str) -> str | None:
    try:
        parts = urlsplit(url)
        is_complete = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_complete = False
    if not is_complete or re.search(r"[\s\\]", url) or not url.isprintable():
        return "write it with its scheme and without spaces, as in https://example.com/hooks"
    if "@" in parts.netloc:
        return "give the login as an Authorization header, in header_files"
    if "{" in url:
        return "it is not a template: every event goes to this one address"
    if not parts.netloc.isascii():
        return "write the host in its ASCII form, which begins with xn--"
    return None


def header_problem(name: str, value: str) -> str | None:
    if not _NAME.fullmatch(name):
        return f"{name!a} is not a header's name, which has no space or colon"
    if name.lower() in _SET_BY_THE_RELAY:
        return f"the relay sets {name} itself"
    if not (value.isascii() and value.isprintable()):
        return f"the value of {name} must be one line of ASCII"
    return None
