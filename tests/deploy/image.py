"""Carries out a Dockerfile's steps and starts what they made, without a container engine.

An image is a folder. Bubblewrap makes it the read-only root of a local process, with the image's user, no
capabilities and process ids of its own. conda-forge's Python and the machine's /usr stand in for the base image.
The network is the machine's, so the daemon's port is moved to a free one on loopback.
"""

import dataclasses
import json
import os
import re
import secrets
import shlex
import shutil
import signal
import string
import urllib.error
from pathlib import Path, PurePosixPath

import psutil

from relay.sandbox import conda_package, free_port
from tests.deploy.support import DIRECT, run
from tests.support.programs import program
from tests.support.waiting import wait_until

_SYSTEM = ("/usr", "/bin", "/lib", "/lib64")
# What pip needs to reach its index. Only a build gets these.
_NETWORK_FILES = ("/etc/resolv.conf", "/etc/hosts", "/etc/ssl", "/etc/pki", "/etc/pip.conf")
_NETWORK_VARIABLES = re.compile(r"PIP_\w+|SSL_CERT_\w+|\w+_proxy", re.IGNORECASE)


@dataclasses.dataclass
class Image:
    root: Path
    python: Path
    env: dict
    workdir: str = "/"
    user: str = "0:0"
    exposed: tuple = ()
    entrypoint: tuple = ()
    cmd: tuple = ()
    stop_signal: int = signal.SIGTERM

    def path(self, inside):
        return self.root / PurePosixPath(self.workdir, inside).relative_to("/")

    def bubblewrap(self, env, user=None):
        uid, gid = (user or self.user).split(":")
        command = [program("bwrap"), "--unshare-user", "--unshare-pid", "--die-with-parent"]
        command += ["--uid", uid, "--gid", gid, "--cap-drop", "ALL", "--bind", self.root, "/"]
        command += ["--proc", "/proc", "--dev", "/dev", "--chdir", self.workdir, "--clearenv"]
        for folder in (*_SYSTEM, self.python):
            command += ["--ro-bind-try", folder, folder]
        for variable in ({"HOME": "/"} | self.env | env).items():
            command += ["--setenv", *variable]
        return command


def build(context, folder, bases=None):
    """Returns the last stage of the context's Dockerfile. `bases` are the images that FROM may name."""
    stages, image = dict(bases or {}), None
    text = re.sub(r"^#.*\n", "", (context / "Dockerfile").read_text(), flags=re.MULTILINE)
    for line in filter(str.strip, text.replace("\\\n", " ").splitlines()):
        instruction, _, rest = line.partition(" ")
        words = shlex.split(rest)
        match instruction:
            case "FROM":
                image = stages[words[-1]] = _begin(words[0], stages, folder / secrets.token_hex(4))
            case "WORKDIR":
                image.workdir = str(PurePosixPath(image.workdir, rest))
                image.path(".").mkdir(parents=True, exist_ok=True)
            case "COPY" if words[0].startswith("--from="):
                stage = stages[words[0].removeprefix("--from=")]
                _copy([stage.path(name) for name in words[1:-1]], image, words[-1], lambda path: False)
            case "COPY":
                _copy([context / name for name in words[:-1]], image, words[-1], _ignored_in(context))
            case "RUN":
                env = {key: value for key, value in os.environ.items() if _NETWORK_VARIABLES.fullmatch(key)}
                files = [part for file in _NETWORK_FILES for part in ("--ro-bind-try", file, file)]
                run(*image.bubblewrap(env), *files, "--tmpfs", "/tmp", "/bin/sh", "-c", rest, timeout=900)
            case "ENV":
                pairs = (string.Template(word).substitute(image.env).split("=", 1) for word in words)
                image.env = image.env | dict(pairs)
            case "USER":
                image.user = rest
            case "EXPOSE":
                image.exposed += tuple(map(int, words))
            case "ENTRYPOINT":
                image.entrypoint, image.cmd = tuple(json.loads(rest)), ()
            case "CMD":
                image.cmd = tuple(json.loads(rest))
            case "STOPSIGNAL":
                image.stop_signal = signal.Signals[rest]
            case _:
                raise AssertionError(f"Teach {__name__} this instruction: {line}")
    return image


def _begin(base, stages, root):
    if base in stages:
        return dataclasses.replace(stages[base], root=shutil.copytree(stages[base].root, root, symlinks=True))
    python = conda_package(f"python={re.fullmatch(r'python:([0-9.]+)-slim', base)[1]}", "pip")
    root.mkdir(parents=True)
    return Image(root, python, {"PATH": f"{python}/bin:/usr/bin:/bin"})


def _ignored_in(context):
    """By .dockerignore, in which the last pattern that fits a path or a folder above it decides."""
    file = context / ".dockerignore"
    patterns = file.read_text().split() if file.exists() else []

    def ignored(path):
        for pattern in reversed(patterns):
            regex = re.escape(pattern.removeprefix("!")).replace(r"\*\*/", "(.+/)?").replace(r"\*", "[^/]*")
            if re.fullmatch(f"{regex}(/.*)?", str(path.relative_to(context))):
                return not pattern.startswith("!")
        return False

    return ignored


def _copy(sources, image, target, ignored):
    def left_out(folder, names):
        return [name for name in names if ignored(Path(folder, name))]

    for source in sources:
        assert not ignored(source), f".dockerignore leaves out {source}"
        if source.is_dir():
            shutil.copytree(source, image.path(target), symlinks=True, ignore=left_out, dirs_exist_ok=True)
        else:
            (image.path(target) if target.endswith("/") else image.path(target).parent).mkdir(
                parents=True, exist_ok=True
            )
            shutil.copy(source, image.path(target))


class Container:
    """A process of an image. It is process 1, unless it has an `init`.

    `mounts` gives each path a folder of this machine, read-only, or None for an empty and writable one.
    """

    def __init__(
        self, workspace, image, args=None, *, entrypoint=None, env=None, mounts=None, user=None, init=False
    ):
        self.stop_signal, self._init = image.stop_signal, init
        env = image.env | (env or {})
        host, _, port = env["RELAY_HTTP_LISTEN"].rpartition(":")
        assert host == "0.0.0.0", "Neither a probe nor Prometheus could reach it"
        self.ports = {int(port): free_port()}
        env["RELAY_HTTP_LISTEN"] = f"127.0.0.1:{self.ports[int(port)]}"
        self._bubblewrap = image.bubblewrap(env, user)
        for target, source in (mounts or {}).items():
            self._bubblewrap += ["--ro-bind", source, target] if source else ["--tmpfs", target]
        self._bubblewrap += ["--remount-ro", "/", *([] if init else ["--as-pid-1"])]
        self.command = [*(entrypoint or image.entrypoint), *(args or (() if entrypoint else image.cmd))]
        self.process = workspace.start(f"container-{secrets.token_hex(4)}", self._bubblewrap + self.command)

    @property
    def returncode(self):
        return self.process.returncode

    @property
    def log(self):
        return self.process.log.read_text(errors="replace")

    def execute(self, *command, expect=0):
        """Runs another command with the same files, variables and user."""
        return run(*self._bubblewrap, *command, expect=expect)

    def get(self, port, path, timeout=5):
        """The status of the answer on one of the container's ports, or None without one."""
        try:
            with DIRECT.open(f"http://127.0.0.1:{self.ports[port]}{path}", timeout=timeout) as response:
                return response.status
        except urllib.error.HTTPError as error:
            return error.code
        except OSError:
            return None

    def ask_to_stop(self):
        """Sends the stop signal to the command, and not to bubblewrap."""

        def sent():
            try:
                process = psutil.Process(self.process.pid)
                for _ in range(1 + self._init):
                    process = process.children()[0]
                process.send_signal(self.stop_signal)
            except (psutil.NoSuchProcess, IndexError):
                return False
            return True

        wait_until(lambda: self.returncode is not None or sent())

    def stop(self, grace=30):
        self.ask_to_stop()
        return self.process.wait(grace)
