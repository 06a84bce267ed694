"""Runs one command, and ends it when its owner is gone.

An owner that gets SIGKILL can clean up nothing, so the cleaning is done here, in a process of its own.
Linux's parent-death signal would not do: it fires when the starting *thread* ends, and a stopped process
does not act on it. Run as a script, with the standard library alone, so that it starts in milliseconds.
"""

import contextlib
import json
import os
import select
import signal
import subprocess
import sys

# PostgreSQL gives its stuck children five seconds before it kills them itself.
GRACE_SECONDS = 8


def guard(owner: int, report_fd: int, last_signal: int, options: str, command: list[str]) -> None:
    asked_to_end: list[int] = []
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda received, _frame: asked_to_end.append(received))
    # Any signal ends the wait below at once, the child's end among them.
    wakeup, wakeup_writer = os.pipe()
    os.set_blocking(wakeup_writer, False)
    signal.set_wakeup_fd(wakeup_writer)
    signal.signal(signal.SIGCHLD, lambda *_: None)

    def report(value: object) -> None:
        with contextlib.suppress(BrokenPipeError):
            os.write(report_fd, json.dumps(value).encode() + b"\n")

    try:
        child = subprocess.Popen(command, process_group=0, **json.loads(options))
    except OSError as error:
        report(str(error))
        return
    report(child.pid)
    while child.poll() is None and os.getppid() == owner and not asked_to_end:
        if select.select([wakeup], [], [], 0.25)[0]:
            os.read(wakeup, 64)
    child.send_signal(last_signal)
    child.send_signal(signal.SIGCONT)
    with contextlib.suppress(subprocess.TimeoutExpired):
        child.wait(GRACE_SECONDS)
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(child.pid, signal.SIGKILL)
    report(child.wait())


if __name__ == "__main__":
    guard(int(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]), sys.argv[4], sys.argv[5:])
