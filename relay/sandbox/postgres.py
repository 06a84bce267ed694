"""A private PostgreSQL cluster on a loopback port."""

import os
import re
import secrets
import shutil
import signal
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from urllib.parse import urlsplit

import psycopg
from psycopg import sql

from relay.sandbox.downloads import conda_package
from relay.sandbox.process import LOOPBACK, Process, SandboxError, Server, Workspace, free_port

OLDEST_VERSION = 14
DOWNLOADED_VERSION = 18


def _installed_folders() -> Iterator[Path]:
    if initdb := shutil.which("initdb"):
        yield Path(initdb).resolve().parent
    if pg_config := shutil.which("pg_config"):
        yield Path(subprocess.run([pg_config, "--bindir"], capture_output=True, text=True).stdout.strip())
    yield from sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)


def find_binaries(version: int | None = None) -> Path:
    """The machine's server if it has a fitting one, else conda-forge's."""
    wanted = str(version or os.environ.get("RELAY_SANDBOX_POSTGRES_VERSION", ""))
    if wanted and not (re.fullmatch("[0-9]{2}", wanted) and int(wanted) >= OLDEST_VERSION):
        raise SandboxError(
            f"RELAY_SANDBOX_POSTGRES_VERSION must be a major version, {OLDEST_VERSION} or later, "
            f"not {wanted!r}."
        )
    for folder in _installed_folders():
        if folder.is_absolute() and (server := shutil.which("postgres", path=folder)):
            banner = subprocess.run([server, "--version"], capture_output=True, text=True).stdout
            major = re.search(r"\) (\d+)", banner)
            if major and int(major[1]) >= OLDEST_VERSION and wanted in ("", major[1]):
                return folder
    return conda_package(f"postgresql={wanted or DOWNLOADED_VERSION}") / "bin"


def create_database(superuser_url: str, name: str, *, template: str = "template1") -> str:
    """Makes a database and an ordinary role of the same name that owns it. Returns that role's URL."""
    password = secrets.token_hex(8)
    names = {"name": sql.Identifier(name), "template": sql.Identifier(template)}
    with psycopg.connect(superuser_url, autocommit=True) as conn:
        conn.execute(sql.SQL("CREATE ROLE {name} LOGIN PASSWORD {secret}").format(secret=password, **names))
        conn.execute(sql.SQL("CREATE DATABASE {name} OWNER {name} TEMPLATE {template}").format(**names))
    server = urlsplit(superuser_url)
    address = server.netloc.rpartition("@")[2]
    return server._replace(netloc=f"{name}:{password}@{address}", path=f"/{name}").geturl()


class Postgres(Server):
    """A throwaway PostgreSQL server.

    `settings` and `hba` are written at every start, so they may change while it is stopped.
    """

    process: Process

    def __init__(
        self,
        settings: Mapping[str, object] | None = None,
        *,
        hba: Sequence[str] = (),
        version: int | None = None,
    ) -> None:
        self.bin = find_binaries(version)
        self.settings = dict(settings or {})
        self.hba = list(hba)
        self.port = free_port()
        self.superuser_password = secrets.token_hex(8)
        # PostgreSQL refuses to run as root.
        self.workspace = Workspace(user="nobody" if os.geteuid() == 0 else None)
        self.data = self.workspace.path / "data"

    @property
    def superuser_url(self) -> str:
        return f"postgresql://postgres:{self.superuser_password}@{LOOPBACK}:{self.port}/postgres"

    def create_database(self, name: str) -> str:
        return create_database(self.superuser_url, name)

    def run(self, program: str, *arguments: str | Path) -> None:
        """Runs one of PostgreSQL's programs to its end, as the cluster's user."""
        self._spawn(program, *arguments).check_success()

    def start(self) -> None:
        """Creates the cluster unless `data` already holds one, such as a base backup."""
        if not self.data.exists():
            password = self.workspace.write("password", self.superuser_password)
            options = ["--username=postgres", "--encoding=UTF8", "--locale=C", "--no-sync"]
            self.run("initdb", *options, "--auth=scram-sha-256", f"--pwfile={password}", self.data)
        settings = {
            "listen_addresses": LOOPBACK,
            "port": self.port,
            "unix_socket_directories": "",
            "timezone": "UTC",
            **self.settings,
        }
        quoted = {key: str(value).replace("'", "''") for key, value in settings.items()}
        lines = (f"{key} = '{value}'\n" for key, value in quoted.items())
        self.workspace.write(self.data / "postgresql.conf", "".join(lines))
        defaults = [f"host {database} all {LOOPBACK}/32 scram-sha-256" for database in ("all", "replication")]
        self.workspace.write(self.data / "pg_hba.conf", "\n".join([*self.hba, *defaults, ""]))
        self.process = self._spawn("postgres", "-D", self.data)
        self.process.wait_ready(self.accepts_connections)

    def stop(self) -> None:
        """A fast shutdown: sessions are ended and a checkpoint is written."""
        self.process.stop(signal.SIGINT)

    def crash(self) -> None:
        """Every process exits at once without a checkpoint, so the next start recovers from the WAL."""
        self.process.stop(signal.SIGQUIT)

    def _spawn(self, program: str, *arguments: str | Path) -> Process:
        env = {key: value for key, value in os.environ.items() if not key.startswith("PG")}
        command = [self.bin / program, *arguments]
        try:
            # After SIGKILL the server would leave its shared memory behind; after SIGQUIT it does not.
            return self.workspace.start(
                program, command, env=env | {"LC_ALL": "C"}, last_signal=signal.SIGQUIT
            )
        except SandboxError as error:
            raise SandboxError(
                f"{error}. Under root PostgreSQL runs as 'nobody', who must be able to reach its programs "
                "(PATH or RELAY_SANDBOX_CACHE) and the temporary folder (TMPDIR)."
            ) from error

    def accepts_connections(self) -> bool:
        return (
            psycopg.pq.PGconn.ping(f"{self.superuser_url}?connect_timeout=5".encode()) == psycopg.pq.Ping.OK
        )
