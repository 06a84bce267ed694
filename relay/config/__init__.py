from relay.config.loading import import_callable, load, read_secret
from relay.config.model import (
    DatabaseSettings,
    KafkaSettings,
    OutboxSettings,
    RetrySettings,
    Settings,
    SinkSettings,
    UpsertSettings,
)

__all__ = [
    "DatabaseSettings",
    "KafkaSettings",
    "OutboxSettings",
    "RetrySettings",
    "Settings",
    "SinkSettings",
    "UpsertSettings",
    "import_callable",
    "load",
    "read_secret",
]
