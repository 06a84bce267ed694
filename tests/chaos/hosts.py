"""A PostgreSQL server that can fail over to a second host, and whose disk can fill."""

import contextlib
import shutil
import time

import psycopg

from relay.sandbox import Postgres
from relay.sandbox.process import LOOPBACK
from tests.chaos.disks import SmallDisk
from tests.chaos.faults import Missed
from tests.support.databases import Database
from tests.support.proxy import Proxy
from tests.support.waiting import wait_until

NO_SPACE = "No space left on device"

_PATIENCE = 120
_FILLING_TIME = 10
# The standby hears nothing for this long before the primary dies, so commits that did not wait for it are lost.
_DEAF_TIME = 0.5
_SYNCHRONOUS = "SELECT pg_current_wal_insert_lsn() FROM pg_stat_replication WHERE sync_state = 'sync'"
_HAS_RECEIVED = "SELECT flush_lsn >= %s FROM pg_stat_replication WHERE sync_state = 'sync'"


class HostPair(contextlib.ExitStack):
    """Two hosts with a disk of `disk_size` bytes each, of which one runs the primary. Clients' URLs name both.

    To the other faults it is both a server and the link to one.
    """

    def __init__(self, settings, disk_size):
        super().__init__()
        self._settings, self._disk_size = settings, disk_size

    def __enter__(self):
        with contextlib.ExitStack() as undo:
            undo.push(self)
            hosts = [self.enter_context(contextlib.closing(Postgres(self._settings))) for _ in range(2)]
            self._disks = {host: SmallDisk(host.workspace, self._disk_size) for host in hosts}
            self._proxies = {host.port: self.enter_context(Proxy(host.port)) for host in hosts}
            self.primary, self._spare = hosts
            self._spare.superuser_password = self.primary.superuser_password
            for host, disk in self._disks.items():
                host.data = disk.path / "data"
            self.primary.start()
            undo.pop_all()
        return self

    @property
    def superuser_url(self):
        return self.primary.superuser_url

    def database(self):
        """A new, empty database, whose URLs follow the primary."""
        database = Database(self.superuser_url)
        both = ",".join(f"{LOOPBACK}:{port}" for port in self._proxies)
        database.url, database.superuser_url = (
            url.replace(f"{LOOPBACK}:{database.port}", both) + "?target_session_attrs=read-write"
            for url in (database.url, database.superuser_url)
        )
        return database

    def proxied(self, url):
        """A daemon's form of a URL from `database`. The daemon has to look for the primary unasked."""
        for port, proxy in self._proxies.items():
            url = url.replace(f"{LOOPBACK}:{port}", f"{LOOPBACK}:{proxy.port}")
        return url.partition("?")[0]

    def has_port(self, port):
        return port in self._proxies

    def logs(self):
        return [log for host in self._disks for log in host.workspace.path.glob("postgres.log")]

    def crash(self):
        self.primary.crash()

    def start(self):
        self.primary.start()

    def cut(self):
        for proxy in self._proxies.values():
            proxy.cut()

    def silence(self, **directions):
        for proxy in self._proxies.values():
            proxy.silence(**directions)

    def restore(self):
        for proxy in self._proxies.values():
            proxy.restore()

    @contextlib.contextmanager
    def failover(self):
        """The primary dies under load. Inside the context only its standby is up, which is promoted on leaving.

        Each failover builds its standby from a base backup, so that none takes processor time in between.
        """
        old, new = self.primary, self._spare
        with Proxy(old.port) as replication:
            self._start_standby(replication.port)
            self._make_synchronous()
            replication.silence()
            time.sleep(_DEAF_TIME)
            old.crash()
        try:
            yield
        finally:
            assert _value(new, "SELECT pg_promote(true, %s)", _PATIENCE), "The standby was not promoted"
            self.primary, self._spare = new, old
            shutil.rmtree(old.data)

    def _start_standby(self, primary_port):
        standby = self._spare
        options = ["--checkpoint=fast", "--no-sync", "--no-manifest", "--create-slot", "--slot=standby"]
        standby.run("pg_basebackup", "-d", self.superuser_url, "-D", standby.data, "-R", *options)
        # -R has made standby.signal. Its settings would go around the proxy.
        standby.workspace.write(standby.data / "postgresql.auto.conf", "")
        standby.settings |= {
            "primary_conninfo": self.superuser_url.replace(f":{self.primary.port}/", f":{primary_port}/"),
            "primary_slot_name": "standby",
        }
        standby.start()

    def _make_synchronous(self):
        """Returns once the standby has every commit that did not have to wait for it."""
        primary = self.primary
        _value(primary, "ALTER SYSTEM SET synchronous_standby_names = '*'")
        _value(primary, "SELECT pg_reload_conf()")
        # Sessions learn of the setting from the checkpointer, which has read it once it has done a checkpoint.
        _value(primary, "CHECKPOINT")
        position = wait_until(lambda: _value(primary, _SYNCHRONOUS), _PATIENCE, "a synchronous standby")
        _value(primary, "SELECT pg_switch_wal()")  # or an idle server might never flush up to there
        wait_until(lambda: _value(primary, _HAS_RECEIVED, position), _PATIENCE, "the standby to catch up")

    @contextlib.contextmanager
    def full_disk(self):
        """Begins once PostgreSQL has logged that a write found no room. If that was its WAL, it may have exited."""
        server, deadline = self.primary, time.monotonic() + _FILLING_TIME
        try:
            with server.process.log.open(errors="replace") as log, self._disks[server].filled() as fill:
                log.seek(0, 2)
                while not (refused := NO_SPACE in log.read()) and time.monotonic() < deadline:
                    fill()
                    time.sleep(0.1)
                yield
        finally:
            wait_until(self._is_back, _PATIENCE, "PostgreSQL to recover from a full disk")
        if not refused:
            raise Missed

    def _is_back(self):
        if self.primary.process.returncode is not None:
            self.primary.start()
        with contextlib.suppress(psycopg.OperationalError):
            return _value(self.primary, "SELECT true")


def _value(server, query, *parameters):
    """The first value of the result, if there is any."""
    with psycopg.connect(server.superuser_url, autocommit=True) as conn:
        cursor = conn.execute(query, parameters or None)
        return next((row[0] for row in cursor), None) if cursor.description else None
