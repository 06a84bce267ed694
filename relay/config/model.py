"""Every setting, with its default. docs/settings.md is checked against these classes."""

import re
import socket
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_origin

from pydantic import (
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    SecretStr,
    ValidationInfo,
    field_validator,
    model_validator,
)

from relay.config.formats import FORMATS, KeyFormat, OutboxFormat, SinkFormat
from relay.config.table_patterns import TablePattern
from relay.config.values import (
    NO_WILDCARD,
    Addresses,
    Duration,
    File,
    JsonPath,
    Names,
    Retention,
    Text,
    Texts,
    Timeout,
    Topics,
    keyword,
)
from relay.config.webhook import header_problem, url_problem

BatchSize = Annotated[int, Field(ge=1, le=100_000)]
BatchBytes = Annotated[ByteSize, Field(ge=1024, le=256 * 1024 * 1024)]
Workers = Annotated[int, Field(ge=1, le=32)]
Source = Annotated[str, Field(pattern=r"^(header|payload)\..+"), NO_WILDCARD, keyword(r"(header|payload)\.")]
Listen = Annotated[str, Field(pattern=r"^(off|(\[.+\]|[^:]*):\d{1,5})$"), keyword("off$")]

DEFAULT_LISTEN = "127.0.0.1:9470"
_HANDLERS = ("python", "python_batch", "sql", "upsert", "sagas", "call", "webhook")
_TRANSACTIONAL_DEFAULTS = {"batch_size": 12_000, "batch_bytes": ByteSize(24 * 1024 * 1024)}


class Section(BaseModel):
    """A table of the settings file."""

    model_config = ConfigDict(extra="forbid", frozen=True, hide_input_in_errors=True)

    @field_validator("*", mode="before")
    @classmethod
    def _choices_in_any_case(cls, value: object, info: ValidationInfo) -> object:
        is_choice = get_origin(cls.model_fields[str(info.field_name)].annotation) is Literal
        return value.lower() if is_choice and isinstance(value, str) else value


class DatabaseSettings(Section):
    """`[database]`: how to reach PostgreSQL, and the schema of the relay's own tables."""

    url: SecretStr | None = None
    url_file: File | None = None
    password_file: File | None = None
    password_command: str | None = None
    schema_name: str = Field(default="relay", alias="schema", min_length=1, max_length=63)
    timeout: Timeout = 20


class KafkaSettings(Section):
    """`[kafka]`: the brokers, and the properties that every client gets."""

    brokers: Addresses = ""
    properties: dict[str, Text] = Field(default={}, repr=False)
    property_files: dict[str, File] = {}
    oauth_token: str | None = None
    instance_id: str = Field(default_factory=socket.gethostname)

    @field_validator("properties", "property_files", mode="before")
    @classmethod
    def _join_dotted_keys(cls, table: object) -> object:
        """TOML reads an unquoted sasl.password as a table in a table."""
        if not isinstance(table, dict):
            return table
        flat = {}
        for key, value in table.items():
            inner = cls._join_dotted_keys(value)
            if isinstance(inner, dict):
                flat.update({f"{key}.{name}": leaf for name, leaf in inner.items()})
            else:
                flat[key] = value
        return flat


class RegistrySettings(Section):
    """`[registry]`: how to reach a schema registry."""

    url: str | None = None
    username: str | None = None
    password_file: File | None = None
    ca_file: File | None = None
    certificate_file: File | None = None
    key_file: File | None = None
    timeout: Timeout = 3

    @field_validator("url")
    @classmethod
    def _is_plain_url(cls, url: str) -> str:
        if "@" in url:
            raise ValueError("give the login as registry.username and registry.password_file")
        if not all(re.fullmatch(r"https?://[^\s/]\S*", part.strip()) for part in url.split(",")):
            raise ValueError("write it with its scheme, as in https://registry:8081")
        return url

    @model_validator(mode="after")
    def _parts_come_together(self) -> Self:
        for given, needed in (("password_file", "username"), ("key_file", "certificate_file")):
            if getattr(self, given) and not getattr(self, needed):
                raise ValueError(f"{given} needs {needed}")
        return self


class OutboxColumns(Section):
    """`[outbox.columns]`: the table's name for each column. An empty name means that it has no such column."""

    id: str = "id"
    event_id: str = "event_id"
    aggregate_type: str = "aggregate_type"
    aggregate_id: str = "aggregate_id"
    event_type: str = "event_type"
    payload: str = "payload"
    created_at: str = "created_at"
    published_at: str = "published_at"
    topic: str = "topic"
    headers: str = "headers"


class OutboxSettings(Section):
    """`[outbox]`: the table that is published, and how its rows become records."""

    enabled: bool = True
    table: str = "outbox"
    tables: Names = []
    columns: OutboxColumns = OutboxColumns()
    pending: dict[str, Texts] = {}
    published: dict[str, Text] = {}
    topic: str = "outbox.event.{aggregate_type}"
    topic_map: dict[str, str] = {}
    key_path: JsonPath | None = None
    header_columns: dict[str, str] = {}
    time_zone: str = "UTC"
    format: OutboxFormat = "plain"
    key_format: KeyFormat = "plain"
    source: str | None = None
    subject: str = "{topic}-value"
    tombstone_on_empty_payload: bool = False
    after_publish: Literal["mark", "delete", "leave"] = "mark"
    transactional: bool = False
    partitions: Literal["pinned", "follow"] = "pinned"
    retention: Retention | None = None
    batch_size: BatchSize = 4000
    batch_bytes: BatchBytes = ByteSize(8 * 1024 * 1024)
    workers: Workers = 2
    produce_timeout: Timeout = 5
    floor: bool = True
    drain_on_stop: Duration = 0

    @property
    def is_many(self) -> bool:
        """Whether these stand for every table that `tables` matches. `Settings.for_outbox` gives those of one."""
        return bool(self.tables) and "table" not in self.model_fields_set

    @property
    def label(self) -> str:
        """The name in metrics. The outboxes of `tables` share one, so that their number adds no series."""
        return ",".join(self.tables) or self.table

    @field_validator("tables")
    @classmethod
    def _are_patterns(cls, tables: list[str]) -> list[str]:
        if not [TablePattern.parse(text) for text in tables]:
            raise ValueError('give at least one, such as "tenant_*.outbox", or leave the setting out')
        return tables

    @model_validator(mode="after")
    def _table_or_tables(self) -> Self:
        if self.tables and "table" in self.model_fields_set:
            raise ValueError("set table or tables, not both. A command takes one of the tables as --outbox")
        return self

    @model_validator(mode="after")
    def _larger_batches_in_transactions(self) -> Self:
        """A Kafka transaction costs the same whatever its size."""
        for name, default in _TRANSACTIONAL_DEFAULTS.items() if self.transactional else ():
            if name not in self.model_fields_set:
                object.__setattr__(self, name, default)
        return self


class InboxSettings(Section):
    """`[inbox]`: the table in which sinks record the events that they have applied."""

    table: str = "inbox_events"


class ColumnSource(Section):
    """Where a column gets its value: from a part of the event, or from a constant. A string is short for `from`."""

    name: Annotated[JsonPath, keyword(r"\w+")] = Field(default="", alias="from")
    epoch: Annotated[Literal["s", "ms", "us"], keyword(r"\w+")] | None = None
    value: Text | None = None

    @model_validator(mode="before")
    @classmethod
    def _has_one_form(cls, given: Any) -> Any:
        table = given if isinstance(given, dict) else {"from": given}
        if table.keys() not in ({"from"}, {"from", "epoch"}, {"value"}):
            raise ValueError(
                'write "payload.at", or { from = "payload.at", epoch = "ms" }, or { value = "text" }'
            )
        return table


class ChildSettings(Section):
    """`[[sinks.NAME.upsert.children]]`: a table with a row for each element of an array in the payload."""

    table: str
    array: Annotated[JsonPath, keyword(r"\w+")] = Field(alias="from")
    parent: dict[str, str] = Field(min_length=1)
    columns: dict[str, ColumnSource]

    @model_validator(mode="after")
    def _array_and_parent_are_usable(self) -> Self:
        if not re.fullmatch(r"payload(\..+)?", self.array):
            raise ValueError("`from` names an array in the payload, such as payload.items")
        if both := self.parent.keys() & self.columns.keys():
            raise ValueError(f"{min(both)!r} is in `parent`, so leave it out of `columns`")
        return self


class UpsertSettings(Section):
    """`[sinks.NAME.upsert]`: a read model's table, and the source of each column."""

    table: str
    key: Names = Field(min_length=1)
    version: str | None = None
    columns: dict[str, ColumnSource]
    delete_on: Names = []
    children: Annotated[
        list[ChildSettings], BeforeValidator(lambda v: [v] if isinstance(v, dict) else v)
    ] = []

    @model_validator(mode="after")
    def _key_and_version_have_sources(self) -> Self:
        for column in filter(None, [*self.key, self.version]):
            if column not in self.columns:
                raise ValueError(f"{column!r} has no source: add it to `columns`")
        return self


class WebhookSettings(Section):
    """`[sinks.NAME.webhook]`: the address to which each event is posted, and how the request is signed."""

    url: SecretStr
    headers: dict[str, Text] = Field(default={}, repr=False)
    header_files: dict[str, File] = {}
    secret_file: File | None = None
    timeout: Timeout = 15

    @field_validator("url")
    @classmethod
    def _is_one_address(cls, url: SecretStr) -> SecretStr:
        if problem := url_problem(url.get_secret_value().strip()):
            raise ValueError(problem)
        return SecretStr(url.get_secret_value().strip())

    @field_validator("headers", "header_files")
    @classmethod
    def _can_be_sent(cls, headers: dict[str, Any]) -> dict[str, Any]:
        for name, value in headers.items():
            if problem := header_problem(name, value if isinstance(value, str) else ""):
                raise ValueError(problem)
        return headers


class SinkSettings(Section):
    """`[sinks.NAME]`: one sink's topics, handler, group membership and batch limits."""

    topics: Topics = []
    group: str | None = None
    format: SinkFormat = "json"
    decode_types: bool = False
    decode_keys: bool = True
    start: Literal["earliest", "latest", "error"] = "earliest"
    group_offsets: Literal["honour", "ignore"] = "honour"
    on_id_collision: Literal["drop", "park"] = "drop"
    event_types: Names = []
    event_id: Source | None = None
    aggregate_id: Source | None = None
    python: str | None = None
    python_batch: str | None = None
    sql: File | None = None
    upsert: UpsertSettings | None = None
    sagas: bool = False
    call: str | None = None
    webhook: WebhookSettings | None = None
    concurrency: Annotated[int, Field(ge=1, le=256)] = 32
    hold: bool = True
    check_order: bool = False
    spans: bool = False
    retention: Retention | None = None
    protocol: Literal["cooperative", "eager", "consumer"] = "cooperative"
    static_membership: bool = False
    workers: Workers = 1
    batch_size: BatchSize = 5000
    batch_bytes: BatchBytes = ByteSize(8 * 1024 * 1024)
    batch_time: Annotated[Duration, Field(gt=0)] = 1
    handler_timeout: Timeout = 30

    @property
    def calls_out(self) -> bool:
        return bool(self.call or self.webhook)

    @model_validator(mode="after")
    def _one_handler(self) -> Self:
        given = [name for name in _HANDLERS if getattr(self, name)]
        if len(given) > 1:
            raise ValueError(f"a sink has one handler, and this one has {' and '.join(given)}")
        if self.sagas and not FORMATS[self.format].is_json:
            raise ValueError(f'saga replies are JSON, so this sink cannot have format = "{self.format}"')
        return self

    @model_validator(mode="after")
    def _every_setting_can_take_effect(self) -> Self:
        if self.decode_types and not FORMATS[self.format].has_types:
            raise ValueError(
                f'decode_types needs records with a schema, and format = "{self.format}" has none'
            )
        if not (self.decode_keys or FORMATS[self.format].may_use_registry):
            raise ValueError('decode_keys is only for the formats "registry" and "debezium"')
        if "concurrency" in self.model_fields_set and not self.calls_out:
            raise ValueError("concurrency is only for `call` and `webhook`. Other handlers have `workers`")
        deleting = self.upsert.delete_on if self.upsert and self.event_types else []
        if skipped := [name for name in deleting if name not in self.event_types]:
            raise ValueError(f"upsert.delete_on has {skipped[0]!r}, which event_types skips: add it there")
        return self


class SagaSettings(Section):
    """`[sagas]`: how long finished sagas are kept."""

    retention: Retention | None = None


class RetrySettings(Section):
    """`[retry]`: how often and how soon a parked event is tried again."""

    attempts: int = Field(default=8, ge=1)
    backoff: Duration = 2
    max_backoff: Duration = 300


class HttpSettings(Section):
    """`[http]`: where the health checks and metrics are served."""

    listen: Listen = DEFAULT_LISTEN


class DaemonSettings(Section):
    """`[daemon]`: how long a stop may take."""

    grace: Timeout = 20


class LogSettings(Section):
    """`[log]`: the level and format of log lines."""

    level: Literal["debug", "info", "warning", "error"] = "info"
    format: Literal["auto", "json", "text"] = "auto"


class Settings(Section):
    """All settings, with one field for each table of the file."""

    database: DatabaseSettings = DatabaseSettings()
    kafka: KafkaSettings = KafkaSettings()
    registry: RegistrySettings = RegistrySettings()
    outbox: OutboxSettings = OutboxSettings()
    inbox: InboxSettings = InboxSettings()
    sinks: dict[Annotated[str, Field(pattern=r"^[\w.:-]+$", max_length=200)], SinkSettings] = {}
    sagas: SagaSettings = SagaSettings()
    retry: RetrySettings = RetrySettings()
    http: HttpSettings = HttpSettings()
    daemon: DaemonSettings = DaemonSettings()
    log: LogSettings = LogSettings()

    _file: Path | None = None
    _chosen_outbox: str | None = None

    @model_validator(mode="after")
    def _sagas_have_one_outbox(self) -> Self:
        if self.outbox.tables and any(sink.sagas for sink in self.sinks.values()):
            raise ValueError(
                "a sink with sagas = true writes to one outbox, so it cannot go with outbox.tables. Give it settings "
                "of its own, with outbox.table"
            )
        return self

    @property
    def chosen_outbox(self) -> str | None:
        """The name that a command was given as --outbox."""
        return self._chosen_outbox

    def choosing(self, outbox: str | None) -> Self:
        chosen = self.model_copy()
        chosen._chosen_outbox = outbox
        return chosen

    def for_outbox(self, table: str) -> Self:
        """The settings of one of `outbox.tables`. The name is as in SQL."""
        return self.model_copy(update={"outbox": self.outbox.model_copy(update={"table": table})})

    @property
    def directory(self) -> Path:
        """Where relative paths and handler modules are looked for."""
        return self._file.parent if self._file else Path()

    def group_of(self, sink: str) -> str:
        return (self.sinks[sink].group if sink in self.sinks else None) or sink
