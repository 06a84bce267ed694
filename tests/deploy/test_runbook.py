"""The runbook's commands exist, and its riskiest procedure works as it is written."""

import re
import shlex

import click
from confluent_kafka import TopicPartition

from relay.cli import main
from tests.deploy.support import RUNBOOK
from tests.support.checker import check_inbox
from tests.support.topics import unique_name
from tests.support.writers import Writers


def test_every_command_and_flag_exists():
    commands = re.findall(r"(?:`|^\$ )relay ([^`\n]+)", RUNBOOK.read_text(), re.MULTILINE)
    assert len(commands) > 10
    for line in commands:
        arguments, command = shlex.split(line, comments=True), main
        while isinstance(command, click.Group):
            command = command.get_command(click.Context(command), arguments.pop(0))
            assert command, line
        known = {flag for parameter in command.params for flag in parameter.opts}
        assert {argument for argument in arguments if argument.startswith("--")} <= known, line


def test_a_retention_gap_is_filled_from_the_outbox_in_order(relay, database, topics):
    topic, sink = topics.create(partitions=2), unique_name()
    settings = {"outbox": {"topic": topic}, "sinks": {sink: {"topics": [topic]}}}
    options = {"database": database, "settings": settings}

    def write(seed):
        return Writers(database, aggregates=8, transactions=30, seed=seed).run()

    since = database.value("SELECT now()").isoformat()
    write(1)
    relay.run("run", "--drain", **options)
    write(2)
    relay.run("publish", "--drain", **options)
    end = topics.end_offsets(topic)[0]
    for deletion in topics.admin.delete_records([TopicPartition(topic, 0, end)]).values():
        deletion.result(60)
    assert relay.run("sink", sink, "--drain", expect=3, **options).logs("retention_gap")

    committed = write(3)  # the application goes on while the daemons are stopped
    entry = RUNBOOK.read_text().partition("## RelayRetentionGap")[2].partition("\n## ")[0]
    values = {"SINK": sink, "TOPIC": topic, "TIME": since}
    for line in re.findall(r"^\$ relay (.+)", entry, re.MULTILINE):
        relay.run(*(values.get(word, word) for word in shlex.split(line, comments=True)), **options)
    relay.run("run", "--drain", **options)
    check_inbox(committed, database, sink).assert_clean()
