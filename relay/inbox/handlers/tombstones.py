"""Gives a tombstone the part of a payload that an upsert needs to find its row, from the record's key."""

from contextlib import suppress
from copy import copy
from typing import Any

from relay.formats import Format, values
from relay.inbox.consumer.records import Received
from relay.inbox.handlers.column_text import ABSENT, value_at
from relay.inbox.handlers.sources import Target


class TombstoneKeys:
    """A key that is a struct gives each column the member of the same name. A lone column also takes a lone value."""

    def __init__(self, keys: list[Target], wire_format: Format) -> None:
        self._paths, self._format = [key.path for key in keys if key.field == "payload"], wire_format
        self._is_lone = sum(key.source.value is None for key in keys) == 1
        self._key_is_aggregate = "aggregate_id" in keys[0].typed_fields

    def fill_in(self, event: Received) -> Received:
        """A copy of a tombstone, with such a payload. Any other event is returned as it is."""
        if event.raw is not None or not self._paths:
            return event
        struct, payload = self._struct_of(event), dict[str, Any]()
        for path in self._paths:
            found = value_at(struct, path) if path else ABSENT
            if found is ABSENT and self._is_lone:
                found = self._lone_value(event) if path else event.aggregate_id
            if found is not ABSENT:
                *parents, last = ["payload", *path]
                level = payload
                for name in parents:
                    level = level.setdefault(name, {})
                level[last] = found
        filled = copy(event)
        filled.typed = payload.get("payload")
        filled.as_json = values.dumps(filled.typed)
        return filled

    def _struct_of(self, event: Received) -> Any:
        if not self._format.has_types and (event.aggregate_id or "").startswith("{"):
            with suppress(ValueError, RecursionError):
                return values.loads(event.aggregate_id or "")
        return event.typed_key

    def _lone_value(self, event: Received) -> Any:
        key = event.typed_key
        if key is None or not self._key_is_aggregate:
            return event.aggregate_id
        if isinstance(key, dict) and (len(key) != 1 or self._format.key_has_payload_names):
            return ABSENT
        return values.only_member(key)
