import contextlib
import os
import pty
import re
import sys
from pathlib import Path

import pytest

from relay.sandbox import Workspace
from relay.sandbox.demo.audit import Change, faults

CREATED, PAID = Change("order-1", "CREATED", "a"), Change("order-1", "PAID", "b")
WRITTEN = [CREATED, PAID]


@pytest.mark.parametrize(
    ("topic", "inbox", "found"),
    [
        ([CREATED, PAID, CREATED], WRITTEN, {}),
        (WRITTEN, [CREATED], {"lost": 1}),
        (WRITTEN, [CREATED, PAID, PAID], {"doubled": 1}),
        (WRITTEN, [PAID, CREATED], {"out of order": 1}),
        ([PAID, CREATED], WRITTEN, {"out of order": 1}),
        ([*WRITTEN, Change("order-2", "CREATED", "c")], WRITTEN, {"sent but never committed": 1}),
    ],
)
def test_the_verdict_counts_each_fault(topic, inbox, found):
    assert {kind: count for kind, count in faults(WRITTEN, topic, inbox).items() if count} == found


def test_on_a_terminal_the_demo_shows_progress_survives_both_kills_and_ignores_the_users_settings():
    screen, terminal = pty.openpty()
    env = os.environ | {"TERM": "xterm", "COLUMNS": "120", "RELAY_OUTBOX_TABLE": "someone_elses"}
    shown = b""
    with Workspace() as workspace, open(screen, "rb", buffering=0) as reader:
        command = [sys.executable, "-m", "relay", "demo"]
        demo = workspace.start("demo", command, env=env, stdout=Path(os.ttyname(terminal)))
        os.close(terminal)
        with contextlib.suppress(OSError):  # Linux reports a closed terminal as an error.
            while data := reader.read(1 << 16):
                shown += data
        demo.check_success()
    text = re.sub(r"\x1b\[[0-9;?]*[A-Za-z]", "", shown.decode())
    assert len(set(re.findall(r"delivered +━\S* +([\d,]+)", text))) > 3
    assert re.findall(r"SIGKILL to ([a-z]+)", text) == ["publisher", "sink"]
    counts = {
        label: int(n.replace(",", "")) for label, n in re.findall(r"([a-z][a-z ]*?)  +([\d,]+) *\r", text)
    }
    assert counts["written"] == counts["delivered"] == 5 * counts["orders"] >= 1500
    assert counts["repeats dropped"] == counts["in the topic"] - counts["written"] > 0
    assert counts["rolled back"] > 0
    assert counts["lost"] == counts["doubled"] == counts["out of order"] == 0
    assert "PASSED" in text
