"""What each of the three schema languages provides."""

import codecs
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

from relay.errors import BadEvent
from relay.errors.text import describe
from relay.formats import values
from relay.formats.framing import FRAME_BYTES, frame


class SchemaText(NamedTuple):
    """A schema as the registry has it, and all that it refers to, each after its own references."""

    id: int
    kind: str
    text: str
    references: dict[str, str]


class Misfit(Exception):
    """A value does not fit its schema. The cause quotes any of the value, so that a log can leave that out."""

    def __init__(self, cause: str, *path: str | int) -> None:
        self.cause, self.path = cause, list(path)

    def within(self, step: str | int) -> "Misfit":
        self.path.insert(0, step)
        return self

    def explain(self, part: str, schema_id: int, subject: str | None = None) -> str:
        schema = f"schema {schema_id}" + (f" of subject {subject}" if subject else "")
        return f"{'.'.join(map(str, [part, *self.path]))} does not fit {schema}: {self.cause}"


class Codec(ABC):
    """One schema, ready to use. `read` and `write` do no I/O, raise Misfit, and may be called from any thread."""

    is_bytes = False  # the whole value is bytes, which follow the frame as they are
    only_field: str | None = None  # if the value is a struct of one

    def __init__(self, schema: SchemaText) -> None:
        self.id, self.kind, self.frame = schema.id, schema.kind, frame(schema.id)

    def read(self, framed: bytes) -> Any:
        try:
            return self.decode(framed[FRAME_BYTES:])
        except (Misfit, BadEvent):
            raise
        except Exception as error:  # wrong bytes can lead a library to any error
            raise Misfit(f"its bytes are cut short or wrong: '{describe(error)[:300]}'") from None

    def write(self, payload: bytes, message: bytes | None) -> bytes:
        try:
            return self.frame + self.encode(payload.removeprefix(codecs.BOM_UTF8), message)
        except Misfit:
            raise
        except Exception as error:
            raise Misfit(f"it cannot be encoded: '{describe(error)[:300]}'") from None

    @abstractmethod
    def decode(self, body: bytes) -> Any:
        """The bytes after the frame, as `relay.formats.values` has them."""

    @abstractmethod
    def encode(self, payload: bytes, message: bytes | None) -> bytes:
        """JSON, as the bytes after the frame. `message` chooses the type, if the schema has one of that name."""

    def message_in(self, body: bytes) -> bytes | None:
        """The type of an encoded value, for `encode`."""
        return None


def parse_payload(payload: bytes) -> Any:
    try:
        return values.loads_decimals(payload)
    except (ValueError, ArithmeticError, RecursionError) as error:
        raise Misfit(f"it is not JSON ({error})") from None
