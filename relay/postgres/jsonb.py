"""Encodes Python values as JSON that a jsonb column accepts."""

import json
from datetime import date, time
from decimal import Decimal
from functools import partial
from uuid import UUID


def _as_json(value: object) -> str:
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, Decimal | UUID):
        return str(value)  # a float would round money
    raise TypeError(f"a payload cannot hold a {type(value).__name__}: convert it to a JSON value first")


dump_json = partial(json.dumps, default=_as_json, allow_nan=False)
