import os
import subprocess
import sys

import pytest
from click.testing import CliRunner

from relay.cli import main


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["replay", "--execute"], "Say which events"),
        (["replay", "--since", "1h", "--until", "2h"], "--since must be earlier"),
        (["replay", "--since", "yesterday"], "write a time"),
        (["verify", "--since", "9" * 30 + "d"], "write a time"),
        (["verify", "--until", "7"], "write a time"),
        (["trace", "not-utf8-\udcff"], "can't encode"),
        (["transactions", "reset", "--assume", "lost"], "'lost' is not one of"),
        (["prune", "--older-than", "7d"], "Say what --older-than is for"),
        (["prune", "--outbox", "--older-than", "7"], "write the unit too"),
    ],
)
def test_bad_arguments_are_refused_before_anything_is_touched(arguments, message):
    # Loading these settings would end the command with exit code 78.
    result = CliRunner().invoke(main, ["--config", "no-such-file.toml", *arguments])
    assert result.exit_code == 2 and message in result.output


def test_another_database_s_url_is_never_printed(relay, database):
    refused = relay.run(
        "trace", "a", "--with", "postgresql://app:sec@ret@127.0.0.1/db", database=database, expect=78
    )
    assert "is not a PostgreSQL URL" in refused.stderr
    assert not any(part in refused.stdout + refused.stderr for part in ("app:", "sec@", "ret@"))


def test_a_settings_file_that_cannot_be_read_is_bad_configuration(tmp_path):
    (file := tmp_path / "relay.toml").touch(0)
    # Root reads any file, except from a user namespace of its own.
    unprivileged = [] if os.geteuid() else ["unshare", "--user"]
    command = [*unprivileged, sys.executable, "-m", "relay", "--config", file, "run"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, "Permission denied" in done.stderr) == (78, True)
