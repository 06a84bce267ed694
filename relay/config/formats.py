"""The list of wire formats. The settings take their choices from it, and `relay.formats` loads what it names."""

from typing import TYPE_CHECKING, Literal, NamedTuple


class FormatEntry(NamedTuple):
    """Where a format's code is, and which settings accept its name."""

    implementation: str  # module:Class, in relay/formats
    outbox: bool = False  # outbox.format
    key: bool = False  # outbox.key_format
    sink: bool = False  # sinks.NAME.format
    is_json: bool = True  # whether a decoded payload is JSON. If not, it is stored and handled as bytes
    has_types: bool = False  # whether records can have a schema, with bytes, decimals and times
    may_use_registry: bool = False


FORMATS = {
    "plain": FormatEntry("plain:Plain", outbox=True, key=True),
    "json": FormatEntry("plain:Plain", sink=True),
    "bytes": FormatEntry("plain:Plain", sink=True, is_json=False),
    "cloudevents": FormatEntry("cloudevents:CloudEvents", outbox=True),
    "connect": FormatEntry("connect:Connect", outbox=True, key=True, sink=True, has_types=True),
    "connect-schema": FormatEntry("connect:ConnectWithSchema", outbox=True, key=True),
    "debezium": FormatEntry("debezium:Debezium", sink=True, has_types=True, may_use_registry=True),
    "registry": FormatEntry(
        "registry:Registered", outbox=True, key=True, sink=True, has_types=True, may_use_registry=True
    ),
}
OUTBOX_FORMATS = tuple(name for name, entry in FORMATS.items() if entry.outbox)
KEY_FORMATS = tuple(name for name, entry in FORMATS.items() if entry.key)
SINK_FORMATS = tuple(name for name, entry in FORMATS.items() if entry.sink)

if TYPE_CHECKING:  # a type checker cannot follow a computed Literal
    OutboxFormat = str
    KeyFormat = str
    SinkFormat = str
else:
    OutboxFormat = Literal[OUTBOX_FORMATS]
    KeyFormat = Literal[KEY_FORMATS]
    SinkFormat = Literal[SINK_FORMATS]
