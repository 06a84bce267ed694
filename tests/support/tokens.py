"""A `kafka.oauth_token` function, steered through files in the relay's working folder."""

import base64
import json
import time
from pathlib import Path

LIFETIME = 8


def unsigned():
    if Path("tokens-down").exists():
        raise RuntimeError("the identity provider is down")
    now = int(time.time())
    parts = {"alg": "none"}, {"sub": "token-user", "iat": now - 1, "exp": now + LIFETIME}
    token = "".join(
        base64.urlsafe_b64encode(json.dumps(p).encode()).decode().rstrip("=") + "." for p in parts
    )
    with open("tokens-issued", "a") as issued:
        print(token, file=issued)
    return token, now + LIFETIME


def in_milliseconds():
    return "a-secret-token", time.time() * 1000
