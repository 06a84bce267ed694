"""The size limits of an event. One that exceeds a limit is parked, never truncated."""

EVENT_BYTES = 32 * 1024 * 1024
HEADER_BYTES = 256 * 1024
ID_BYTES = 1024


def excess(part: str, size: int, limit: int) -> str:
    return f"the {part} has {size:,} bytes, and the limit is {limit:,}"
