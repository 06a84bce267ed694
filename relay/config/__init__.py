"""The settings: their model, and loading them from flags, the environment and a TOML file."""

from relay.config.loading import import_callable, load, read_secret
from relay.config.model import (
    ChildSettings,
    ColumnSource,
    DatabaseSettings,
    KafkaSettings,
    OutboxSettings,
    RegistrySettings,
    RetrySettings,
    Settings,
    SinkSettings,
    UpsertSettings,
    WebhookSettings,
)

__all__ = [
    "ChildSettings",
    "ColumnSource",
    "DatabaseSettings",
    "KafkaSettings",
    "OutboxSettings",
    "RegistrySettings",
    "RetrySettings",
    "Settings",
    "SinkSettings",
    "UpsertSettings",
    "WebhookSettings",
    "import_callable",
    "load",
    "read_secret",
]
