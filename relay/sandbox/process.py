"""Processes and folders that cannot outlive the process that made them."""

import contextlib
import json
import os
import pwd
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Self

LOOPBACK = "127.0.0.1"
START_SECONDS = 120

Command = Sequence[str | Path]

_ports_given: set[int] = set()


class SandboxError(Exception):
    """A server or program of the sandbox could not be fetched or started, or has failed."""


def free_port() -> int:
    """An unused port below the ephemeral range, so that no outgoing connection takes it while its server restarts."""
    while True:
        port = 12000 + secrets.randbelow(20000)
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind((LOOPBACK, port))
            if port not in _ports_given:
                _ports_given.add(port)
                return port


class Process:
    """A command under a guard (see guard.py). `pid` is the command's own. Made by `Workspace.start`."""

    def __init__(self, name: str, guard: "subprocess.Popen[bytes]", report_fd: int, log: Path) -> None:
        self.name = name
        self.log = log
        self._guard = guard
        self._reports = os.fdopen(report_fd)
        self._returncode: int | None = None
        started = json.loads(self._reports.readline() or '"its guard ended"')
        if not isinstance(started, int):
            self.wait()
            raise SandboxError(f"Could not start {name}: {started}")
        self.pid = started

    @property
    def returncode(self) -> int | None:
        """None while it runs; minus the signal's number if a signal ended it."""
        if self._returncode is None and self._guard.poll() is not None:
            with self._reports:
                self._returncode = int(self._reports.readline() or -signal.SIGKILL)
        return self._returncode

    def wait(self, timeout: float | None = None) -> int:
        self._guard.wait(timeout)
        assert self.returncode is not None
        return self.returncode

    def signal(self, number: int) -> None:
        if self.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def freeze(self) -> None:
        self.signal(signal.SIGSTOP)

    def thaw(self) -> None:
        self.signal(signal.SIGCONT)

    def stop(self, number: int = 15, timeout: float = 60) -> int:
        self.signal(number)
        self.thaw()
        return self.wait(timeout)

    def kill(self) -> int:
        return self.stop(signal.SIGKILL)

    def end(self) -> None:
        """Has the guard end the command, as it would if the owner died."""
        self._guard.terminate()
        self.wait()

    def failure(self, what: str) -> SandboxError:
        tail = self.log.read_text(errors="replace").splitlines()[-20:]
        printable = ("".join(c if c.isprintable() else " " for c in line) for line in tail)
        return SandboxError("\n  ".join([f"{self.name} {what}. The end of its log:", *printable]))

    def check_running(self) -> None:
        if self.returncode is not None:
            raise self.failure(f"ended with status {self.returncode}")

    def check_success(self) -> None:
        if self.wait() != 0:
            raise self.failure(f"failed with status {self.returncode}")

    def wait_ready(self, ready: Callable[[], bool]) -> None:
        deadline = time.monotonic() + START_SECONDS
        while not ready():
            self.check_running()
            if time.monotonic() > deadline:
                raise self.failure(f"was not ready after {START_SECONDS} s")
            time.sleep(0.05)


class Workspace:
    """A private temporary folder and the processes that work in it, run as `user` if one is given."""

    def __init__(self, user: str | None = None) -> None:
        self.path = Path(tempfile.gettempdir(), f"relay-sandbox-{secrets.token_hex(6)}")
        self._processes: list[Process] = []
        self._identity: dict[str, object] = {}
        # The owner and every guard hold this pipe open, so the folder goes only after the last of them.
        self._cleaner = subprocess.Popen(
            ["/bin/sh", "-c", 'trap "" TERM INT HUP; read _; command -p rm -rf "$1"', "cleaner", self.path],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        self.path.mkdir(mode=0o700)
        if user:
            account = pwd.getpwnam(user)
            os.chown(self.path, account.pw_uid, account.pw_gid)
            self._identity = {"user": account.pw_uid, "group": account.pw_gid, "extra_groups": []}

    def write(self, name: str | Path, content: str) -> Path:
        """Owned by the workspace's user and private, as PostgreSQL demands of a TLS key."""
        file, folder = self.path / name, self.path.stat()
        file.write_text(content, encoding="utf-8")
        file.chmod(0o600)
        os.chown(file, folder.st_uid, -1)
        return file

    def start(
        self,
        name: str,
        command: Command,
        *,
        env: Mapping[str, str] | None = None,
        cwd: Path | None = None,
        stdout: Path | None = None,
        last_signal: int = signal.SIGKILL,
    ) -> Process:
        """Output is appended to NAME.log. The command gets `last_signal` when its owner is gone."""
        assert self._cleaner.stdin
        log = self.path / f"{name}.log"
        options = json.dumps({"cwd": str(cwd or self.path), **self._identity})
        reader, writer = os.pipe()
        script = [sys.executable, "-I", "-S", str(Path(__file__).with_name("guard.py"))]
        with log.open("ab") as errors, (stdout or log).open("ab") as output:
            guard = subprocess.Popen(
                [*script, str(os.getpid()), str(writer), str(int(last_signal)), options, *map(str, command)],
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=errors,
                pass_fds=(writer, self._cleaner.stdin.fileno()),
                start_new_session=True,
            )
        os.close(writer)
        process = Process(name, guard, reader, log)
        self._processes.append(process)
        return process

    def close(self) -> None:
        assert self._cleaner.stdin
        for process in reversed(self._processes):
            process.end()
        shutil.rmtree(self.path, ignore_errors=True)
        # A line rather than the end of the pipe, which a forked child of the owner may still hold.
        if self._cleaner.returncode is None:
            self._cleaner.communicate(b"\n")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Server(ABC):
    """A throwaway server. As a context it is started, and is removed at the end or if its start fails."""

    workspace: Workspace

    @abstractmethod
    def start(self) -> None:
        """Returns once it answers."""

    def close(self) -> None:
        self.workspace.close()

    def __enter__(self) -> Self:
        try:
            self.start()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
