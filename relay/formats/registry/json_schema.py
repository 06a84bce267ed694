"""JSON Schema: the JSON stays as it is, and is checked in both directions."""

import codecs
from decimal import Decimal
from typing import Any
from urllib.parse import urljoin

import msgspec
from jsonschema import Draft7Validator
from jsonschema.exceptions import best_match
from jsonschema.validators import validator_for
from referencing import Registry, Resource
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT7

from relay.formats import values
from relay.formats.registry.codec import Codec, Misfit, SchemaText

# Their messages name only members. The others' show the value.
_ABOUT_NAMES = ("required", "additionalProperties", "dependentRequired")
_MOST_DIGITS = 100


def _number(text: str) -> Decimal | int:
    """Exact, so that 19.99 is a multiple of 0.01. To JSON Schema, 1.0 is an integer."""
    number = Decimal(text)
    return int(number) if number.adjusted() < _MOST_DIGITS and number == int(number) else number


_loads = msgspec.json.Decoder(float_hook=_number).decode


class JsonSchemaCodec(Codec):
    """A `$ref` reaches only the schema's references in the registry: nothing is fetched from its URL."""

    def __init__(self, schema: SchemaText) -> None:
        super().__init__(schema)
        root = _loads(schema.text)
        members = root if isinstance(root, dict) else {}
        known: Registry[Any] = Registry().with_resources(
            (address, Resource.from_contents(_loads(text), default_specification=DRAFT7))
            for name, text in schema.references.items()
            for address in (name, urljoin(members.get("$id", ""), name))
        )
        validator = validator_for(root, default=Draft7Validator)
        self._validator = validator(root, registry=known)
        if len(properties := members.get("properties", ())) == 1:
            [self.only_field] = properties

    def decode(self, body: bytes) -> Any:
        return values.loads(self.encode(body.removeprefix(codecs.BOM_UTF8), None))

    def encode(self, payload: bytes, message: bytes | None) -> bytes:
        try:
            error = best_match(self._validator.iter_errors(_loads(payload)))
        except Unresolvable as missing:
            raise Misfit(f"the schema refers to {missing.ref}, which is not among its references") from None
        except (ValueError, ArithmeticError, RecursionError) as refusal:
            raise Misfit(f"it is not JSON that can be checked ({refusal})") from None
        if error is None:
            return payload
        rule = f"it breaks the rule {error.validator} = {values.dumps(error.validator_value).decode()[:200]}"
        raise Misfit(error.message[:300] if error.validator in _ABOUT_NAMES else rule, *error.absolute_path)
