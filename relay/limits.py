"""The stated limits. An event past one is parked, whole."""

EVENT_BYTES = 32 * 1024 * 1024
HEADER_BYTES = 256 * 1024
ID_BYTES = 1024
