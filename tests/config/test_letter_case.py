"""A choice among fixed words is taken in any letter case, and the user's own words keep theirs."""

from functools import reduce
from typing import Literal, get_args, get_origin

import click
import pytest

from relay import config
from relay.cli import main
from relay.config import Settings, SinkSettings
from relay.config.loading import keys_of, variable_of
from relay.errors import ConfigError
from tests.support.adoption import COMMON_OUTBOX, load, migrate, publish


def words_in(annotation):
    if get_origin(annotation) is Literal:
        return get_args(annotation)
    return [word for inner in get_args(annotation) for word in words_in(inner)]


def choices_of(model, prefix=()):
    for key, _ in keys_of(model):
        section = model
        for part in key[:-1]:
            annotation = section.model_fields[part].annotation
            section = (*get_args(annotation), annotation)[0]
        [field] = [field for name, field in section.model_fields.items() if (field.alias or name) == key[-1]]
        yield from (((*prefix, *key), word) for word in words_in(field.annotation))


def value_at(settings, key):
    return reduce(dict.get, key, settings.model_dump())


def test_every_choice_in_the_file_and_in_the_environment():
    choices = [*choices_of(Settings), *choices_of(SinkSettings, ("sinks", "view"))]
    assert {(("outbox", "after_publish"), "delete"), (("sinks", "view", "start"), "latest")} <= set(choices)
    for key, word in choices:
        assert value_at(load(f'{".".join(key)} = "{word.title()}"'), key) == word
        assert value_at(config.load(sink="view", environment={variable_of(key): word.upper()}), key) == word
        with pytest.raises(ConfigError, match=word):
            load(f'{".".join(key)} = "Neither"')


def test_every_choice_of_a_flag():
    def flags(command, parent):
        context = command.make_context("relay", [], parent, resilient_parsing=True)
        yield from ((flag, context) for flag in command.params if isinstance(flag.type, click.Choice))
        for name in command.list_commands(context) if isinstance(command, click.Group) else ():
            yield from flags(command.get_command(context, name), context)

    found = list(flags(main, None))
    assert {"--log-level", "--status", "--as"} <= {flag.opts[0] for flag, _ in found}
    for flag, context in found:
        for word in flag.type.choices:
            assert flag.type.convert(word.upper(), flag, context) == word


def test_a_keyword_before_the_users_own_words():
    settings = load("""
        http.listen = "OFF"
        [sinks.view]
        event_id = "Header.Message-ID"
        aggregate_id = "PAYLOAD.Order.Id"
        upsert = {table = "T", key = "Id", columns = {Id = "Aggregate_ID", Sum = "Payload.Sum"}}""")
    sink = settings.sinks["view"]
    assert (settings.http.listen, sink.event_id, sink.aggregate_id) == (
        "off",
        "header.Message-ID",
        "payload.Order.Id",
    )
    assert {name: source.name for name, source in sink.upsert.columns.items()} == {
        "Id": "aggregate_id",
        "Sum": "payload.Sum",
    }
    assert load('http.listen = "Office:80"').http.listen == "Office:80"


def test_null_and_now_in_a_marker(relay, empty_database, topics, topic):
    empty_database.execute(
        f"{COMMON_OUTBOX}; ALTER TABLE outbox ADD sent bigint, ADD state text DEFAULT 'NULL'"
    )
    toml = f"""[outbox]
        topic = "{topic}"
        pending = {{sent = "NULL", state = "NULL"}}
        published = {{sent = "NOW", state = "Now"}}"""
    migrate(empty_database, toml)
    empty_database.execute("SELECT relay.emit('order', 'k', 'Made', '{}')")
    publish(relay, empty_database, toml)
    assert topics.count(topic) == 1
    assert empty_database.value("SELECT state FROM outbox WHERE sent > 1e12") == "Now"
