"""Runs the commands of docs/tutorial.md as a reader would, and compares their output with the page's."""

import dataclasses
import difflib
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from relay.sandbox.postgres import find_binaries
from tests.support.runner import ROOT
from tests.support.waiting import wait_until

PAGE = ROOT / "docs/tutorial.md"
ADDRESS = re.compile(r"postgresql://\S+|127\.0\.0\.1:\d+")
MASKS = [
    (r"(?<=:)[0-9a-f]{16}(?=@)", "PASSWORD"),
    (r"(?<=127\.0\.0\.1:)\d+", "PORT"),
    (r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", "UUID"),
    (r"(\d{4}-\d\d-\d\d[ T])?\d\d:\d\d:\d\d(\.\d+)?(Z|[+-]\d\d(:\d\d)?)?", "TIME"),
    (r"(?<= )\d+s(?= )", "AGE"),
    # A table's padding and rules follow the width of the values above.
    (r"([-─])\1{2,}", r"\1\1\1"),
    (r" +", " "),
]


@dataclasses.dataclass
class Command:
    """One command of the page, with the output that the page shows for it."""

    line: int
    terminal: str
    text: str
    output: str = ""


def commands_of(page):
    commands, in_block, heredoc_end = [], False, None
    for number, line in enumerate(page.splitlines(), 1):
        if line.startswith("```"):
            in_block = line == "```console"
        elif not in_block:
            continue
        elif heredoc_end:
            commands[-1].text += f"\n{line}"
            heredoc_end = None if line == heredoc_end else heredoc_end
        elif prompt := re.fullmatch(r"(\w*)\$ (.+?(?:<<'(\w+)')?)", line):
            commands.append(Command(number, prompt[1], prompt[2]))
            heredoc_end = prompt[3]
        else:
            commands[-1].output += f"{line}\n"
    return commands


def masked(output):
    for pattern, replacement in MASKS:
        output = re.sub(pattern, replacement, output)
    return [line.strip() for line in output.strip().splitlines()]


def mismatch(command, output):
    """A report of how the real output differs from the page's, or "" if it does not."""
    diff = "\n".join(
        difflib.unified_diff(masked(command.output), masked(output), "page", "real", lineterm="")
    )
    where = f"docs/tutorial.md:{command.line}: {command.text}"
    return diff and f"{where}\n{diff}\n\nIf the real output is right, paste it into the page:\n{output}\n"


@pytest.fixture
def environment(tmp_path):
    """A reader's shell: `relay` and `psql` on the path, and no settings but the sandbox's own."""
    kept = {
        key: value
        for key, value in os.environ.items()
        if key.startswith("RELAY_SANDBOX_") or not key.startswith(("RELAY_", "PG", "COLUMNS", "FORCE_COLOR"))
    }
    return kept | {
        "PATH": os.pathsep.join(
            map(str, [Path(sys.executable).parent, find_binaries(), *os.get_exec_path()])
        ),
        "PYTHONPATH": str(ROOT),
        "PSQLRC": str(tmp_path / "no-psqlrc"),
        "LC_ALL": "C.UTF-8",
        "RELAY_HTTP_LISTEN": "off",  # Something else on this machine may have the default port.
    }


@pytest.fixture
def sandbox_output(environment, tmp_path):
    """Runs the page's first command, which starts the servers, until the test ends."""
    log = tmp_path / "sandbox.out"
    script = f"exec {commands_of(PAGE.read_text('utf-8'))[0].text}"
    with (
        log.open("w") as file,
        subprocess.Popen(["bash", "-c", script], env=environment, stdout=file, stderr=file) as process,
    ):
        try:
            wait_until(lambda: "Ready" in log.read_text() or process.poll() is not None, 300, "the sandbox")
            assert process.poll() is None, log.read_text()
            output = log.read_text()
            yield output[output.index("export ") :]  # A first start reports its downloads before that.
        finally:
            process.terminate()


def test_the_tutorial_prints_what_the_page_shows(environment, sandbox_output):
    first, *rest = commands_of(PAGE.read_text("utf-8"))
    assert len(rest) > 15
    mismatches = mismatch(first, sandbox_output)
    # A reader pastes their own sandbox's addresses in place of the page's.
    addresses = dict(zip(ADDRESS.findall(first.output), ADDRESS.findall(sandbox_output), strict=True))
    exports = {command.terminal: "" for command in rest}
    for command in rest:
        text = ADDRESS.sub(lambda found: addresses[found[0]], command.text)
        done = subprocess.run(
            ["bash", "-o", "pipefail", "-c", exports[command.terminal] + text],
            cwd=ROOT,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            timeout=120,
        )
        mismatches += mismatch(command, done.stdout)
        if done.returncode:
            mismatches += f"docs/tutorial.md:{command.line}: {command.text}\nexited with {done.returncode}\n"
            break
        if text.startswith("export "):
            exports[command.terminal] += f"{text}\n"
    if mismatches:
        pytest.fail(mismatches, pytrace=False)


@pytest.mark.parametrize(
    ("page", "real", "same"),
    [
        ("1 | 2026-12-29 04:13:24.101532+00", "1 |  2031-01-02 11:00:00.5+01", True),
        ("parked   placed-2   1s    invalid", "parked   placed-2   12s   invalid", True),
        ("ORD-2 | paid | 10", "ORD-2 | paid | 11", False),
        ("parked   placed-2   1s    invalid", "held   placed-2   1s    invalid", False),
        ("exit code 3", "exit code 0", False),
        ("", "a warning", False),
    ],
)
def test_only_what_varies_is_masked(page, real, same):
    assert (mismatch(Command(1, "view", "command", page), real) == "") == same
