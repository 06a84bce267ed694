"""A sink's transaction: dedup, the handler's call, holds and offsets."""
