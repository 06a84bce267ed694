"""The five bytes before a schema registry's records: a zero, and the schema's id."""

FRAME_BYTES = 5


def frame(schema_id: int) -> bytes:
    return b"\0" + schema_id.to_bytes(4)


def schema_id_of(framed: bytes) -> int:
    return int.from_bytes(framed[1:FRAME_BYTES], signed=True)


def hold_key_of(framed: bytes) -> str:
    """Names a key's hold without its schema id, so the name is the same whether or not that schema is found."""
    return "\0" + framed[FRAME_BYTES:].hex()


def is_framed(data: bytes) -> bool:
    return len(data) >= FRAME_BYTES and data[0] == 0 and schema_id_of(data) > 0
