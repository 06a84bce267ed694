"""The advisory lock that keeps an aggregate's writers in turn."""

import zlib


def lock_seed(outbox: str) -> int:
    """What an aggregate's id is hashed with to give its lock in this outbox. It can never change."""
    return zlib.crc32(outbox.encode())
