"""Installs the relay in the guest by the manual's own steps, and checks the unit under its systemd.

PostgreSQL and Kafka run outside, under the names that the manual uses. `relay@orders` is the manual's instance, and
publishes. `relay@views` is a sink with a Python handler, which logs in with a client certificate.
"""

import contextlib
import json
import shutil
import traceback
from datetime import datetime
from pathlib import Path

import psycopg
from confluent_kafka import admin

from relay.sandbox import Kafka, Postgres
from tests.guest import debian, manual, sandboxed
from tests.guest.machine import GUEST, HOST, PATIENCE, Guest
from tests.support import checker
from tests.support.certificates import issue
from tests.support.databases import Database
from tests.support.programs import program
from tests.support.runner import ROOT, Relay
from tests.support.topics import Topics
from tests.support.waiting import wait_until
from tests.support.writers import TABLES, write_events

TOPIC = "outbox.event.order"
CHECKOUT = "root/outbox-relay"
NEW_PASSWORD, KAFKA_PASSWORD = "changed-4f1c9a", "scram-77e02b"
# Longer than the unit's TimeoutStopSec, and than its WatchdogSec.
LONG = 40
PROPERTIES = (
    "Type,UnitFileState,ActiveState,SubState,Result,NRestarts,MainPID,ExecMainStatus,UID,"
    "ActiveEnterTimestampMonotonic"
)

WITHOUT_HTTP = '[kafka]\nbrokers = "kafka:9092"\n[http]\nlisten = "off"\n'
ORDERS_WITH_SCRAM = f"""
[kafka]
brokers = "kafka:9093"
[kafka.properties]
"security.protocol" = "SASL_PLAINTEXT"
"sasl.mechanism" = "SCRAM-SHA-512"
"sasl.username" = "orders"
[outbox]
drain_on_stop = {LONG}
"""
VIEWS = f"""
[kafka]
brokers = "kafka:9092"
properties = {{"session.timeout.ms" = "20000"}}
[http]
listen = "127.0.0.1:9471"
[outbox]
enabled = false
[sinks.views]
topics = ["{TOPIC}"]
python = "sandboxed:handle"
"""
VIEWS_DROP_IN = """[Service]
LoadCredential=client-key:/etc/relay/views.key
Environment=PGSSLKEY=%d/client-key
StateDirectory=relay-%i
"""


class Instance:
    """One instance of the unit, as systemd and the journal show it."""

    def __init__(self, guest, name, port=None):
        self._guest, self.unit, self._port = guest, f"relay@{name}", port

    def systemctl(self, verb):
        self._guest.shell(f"systemctl {verb} {self.unit}")

    def edit(self, drop_in):
        """`systemctl edit` insists on a terminal."""
        self._guest.write("/root/drop-in", drop_in)
        self._guest.shell(
            f"SYSTEMD_EDITOR='cp /root/drop-in' script -qec 'systemctl edit {self.unit}' /dev/null"
        )

    def state(self):
        lines = self._guest.shell(f"systemctl show --property {PROPERTIES} {self.unit}").splitlines()
        return dict(line.split("=", 1) for line in lines)

    def restarts(self):
        return int(self.state()["NRestarts"])

    def expect(self, **wanted):
        state = self.state()
        found = {name: state[name] for name in wanted}
        assert found == {name: str(value) for name, value in wanted.items()}, f"{self.unit} has {found}"
        return state

    def journal(self, boot=0):
        return self._guest.shell(f"journalctl --boot={boot} --unit {self.unit} --output cat")

    def logs(self, event):
        lines = [json.loads(line) for line in self.journal().splitlines() if line.startswith('{"')]
        return [line for line in lines if line["event"] == event]

    def http_status(self, path):
        request = (
            f"exec 3<>/dev/tcp/127.0.0.1/{self._port}; printf 'GET {path} HTTP/1.0\\r\\n\\r\\n' >&3; cat <&3"
        )
        return int(self._guest.shell(request).split()[1])

    def wait_for_restart(self):
        eventually(lambda: self.restarts() and self.state()["SubState"] == "running", "a restart")
        self.expect(NRestarts=1)


def eventually(condition, what):
    """Asks seldom, since each question takes the guest's one CPU from what is awaited."""
    return wait_until(condition, PATIENCE, what, 2)


class Site(contextlib.ExitStack):
    """The guest, and the servers that it uses."""

    def start(self):
        self._start_postgres()
        self._start_kafka()
        self.guest = guest = self.enter_context(Guest())
        tracked = debian.run(program("git"), "ls-files", "-z", "-co", "--exclude-standard", cwd=ROOT)
        for name in filter(None, tracked.split("\0")):
            (guest.root / CHECKOUT / name).parent.mkdir(parents=True, exist_ok=True)
            with contextlib.suppress(FileNotFoundError):  # deleted, and not yet committed
                shutil.copy(ROOT / name, guest.root / CHECKOUT / name, follow_symlinks=False)
        shutil.copytree(debian.wheels(), guest.root / "srv/wheels")
        guest.add({"etc/pip.conf": "[global]\nno-index = true\nfind-links = /srv/wheels\n"})
        # Under emulation, pip alone would take longer than all of the checks.
        installing, *self.steps = (f"cd /{CHECKOUT}\n{step}" for step in manual.install_steps())
        guest.prepare(installing)
        guest.make_disk()
        guest.boot()
        self.orders, self.views = Instance(guest, "orders", 9470), Instance(guest, "views", 9471)

    def _start_postgres(self):
        self.postgres = server = Postgres({"listen_addresses": f"127.0.0.1,{HOST}", "fsync": "off"})
        server.port, folder = 5432, server.workspace.path
        self.authority = issue(folder, "authority")
        own = issue(folder, "db", self.authority)
        server.settings |= {
            "ssl": "on",
            "ssl_ca_file": self.authority.certificate,
            "ssl_cert_file": own.certificate,
            "ssl_key_file": server.workspace.write("server.key", own.key.read_text()),
        }
        server.hba = [f"host all relay {GUEST}/32 scram-sha-256", f"hostssl all all {GUEST}/32 cert"]
        self.enter_context(server)
        with psycopg.connect(server.superuser_url, autocommit=True) as conn:
            conn.execute("CREATE ROLE relay LOGIN PASSWORD 'PASSWORD'")
            for name in ("orders", "unmigrated"):
                conn.execute(f"CREATE DATABASE {name} OWNER relay")
        self.target = Database(server.superuser_url)
        self.target.execute(sandboxed.TABLES)
        self.client = issue(folder, self.target.name, self.authority)
        with contextlib.closing(Relay()) as relay:
            relay.run("migrate", database=self.target)

    def _start_kafka(self):
        scram = "org.apache.kafka.common.security.scram.ScramLoginModule required;"
        self.kafka = Kafka(
            properties={
                "sasl.enabled.mechanisms": "SCRAM-SHA-512",
                "listener.name.scram.scram-sha-512.sasl.jaas.config": scram,
            },
            listeners={"GUEST": "PLAINTEXT", "SCRAM": "SASL_PLAINTEXT"},
        )
        [broker] = self.kafka.brokers
        local = [f"{name}://{self.kafka.listener(name)}" for name in ("PLAINTEXT", "INTERNAL", "CONTROLLER")]
        for setting, host in (("listeners", HOST), ("advertised.listeners", "kafka")):
            broker.properties[setting] = ",".join([*local, f"GUEST://{host}:9092", f"SCRAM://{host}:9093"])
        self.enter_context(self.kafka)
        self.topics = Topics(self.kafka.bootstrap, {"log_level": 0})
        self.topics.create(TOPIC)
        method = admin.ScramCredentialInfo(admin.ScramMechanism.SCRAM_SHA_512, 4096)
        user = admin.UserScramCredentialUpsertion("orders", method, KAFKA_PASSWORD.encode())
        self.topics.admin.alter_user_scram_credentials([user])["orders"].result(PATIENCE)

    def source(self):
        """A superuser's connection to the manual's database."""
        return psycopg.connect(self.postgres.superuser_url, dbname="orders")

    def write(self, event_type="OrderChanged", count=3):
        with self.source() as conn:
            conn.execute(TABLES)
            write_events(conn, "order", "order-1", count, event_type=event_type)

    def committed(self):
        with self.source() as conn:
            rows = conn.execute("SELECT event_id, aggregate_id, number FROM written_events")
            return [checker.Written(*row) for row in rows]

    def check_published(self):
        committed = self.committed()
        eventually(lambda: not checker.check_topic(committed, self.topics.read(TOPIC)).lost, "publishing")
        checker.check_topic(committed, self.topics.read(TOPIC)).assert_clean()

    def check_applied(self):
        def findings():
            return checker.check(
                self.committed(), self.target.column("SELECT event_id FROM effects ORDER BY id")
            )

        eventually(lambda: not findings().lost, "the effects")
        findings().assert_clean()

    def check_kept_secret(self, secret):
        """From the journal, from systemd's properties, and from the daemon's environment and arguments."""
        shown = self.guest.shell(
            "journalctl --output cat; systemctl show relay@orders; "
            "cat /proc/$(systemctl show --value -p MainPID relay@orders)/{environ,cmdline}"
        )
        assert "CREDENTIALS_DIRECTORY=" in shown
        assert secret not in shown


def install(site):
    """The manual's steps install and start it"""
    for step in site.steps:
        site.guest.shell(step)
    site.orders.expect(Type="notify", SubState="running", UnitFileState="enabled", NRestarts=0)
    # It had got this far by the time that `systemctl` returned.
    assert site.orders.http_status("/healthz") == 200
    eventually(lambda: site.orders.http_status("/readyz") == 200, "/readyz")
    site.write()
    site.check_published()
    return site.guest.shell("systemctl --version | sed -n 1p; python3 --version").replace("\n", ", ")


def handler(site):
    """A Python handler works in the sandbox, with a client key as a credential"""
    guest, name = site.guest, site.target.name
    tls = "sslmode=verify-ca&sslrootcert=/etc/relay/ca.crt&sslcert=/etc/relay/views.crt"
    guest.write("/etc/relay/views.url", f"postgresql://{name}@db/{name}?{tls}\n", "600")
    guest.write("/etc/relay/views.toml", VIEWS)
    guest.write("/etc/relay/ca.crt", site.authority.certificate.read_text())
    guest.write("/etc/relay/views.crt", site.client.certificate.read_text())
    guest.write("/etc/relay/views.key", site.client.key.read_text(), "600")
    guest.write("/etc/relay/sandboxed.py", Path(sandboxed.__file__).read_text())
    guest.shell(sandboxed.MAKE_PUBLIC)
    site.views.edit(VIEWS_DROP_IN)
    site.views.systemctl("enable --now")
    site.write("TryEverything", 1)
    site.check_applied()
    errors = dict(site.target.execute("SELECT what, error FROM attempts"))
    assert not (failed := {what: errors[what] for what in sandboxed.ALLOWED if errors[what]}), failed
    assert not (possible := [what for what in sandboxed.REFUSED if not errors[what]]), possible
    return f"{len(sandboxed.ALLOWED)} things work, and {len(sandboxed.REFUSED)} are refused"


def begin_stall(site):
    """A handler hangs beyond interruption, while the next checks run"""
    site.guest.write(sandboxed.HANG_WHILE, "")
    site.write("Hang", 1)
    eventually(lambda: "hanging" in site.views.journal().splitlines(), "the handler")
    site.guest.shell(f"rm {sandboxed.HANG_WHILE}")


def frozen(site):
    """The watchdog spares a healthy daemon, and restarts a frozen one"""
    eventually(lambda: _seconds_up(site, site.orders) > LONG, "more than one watchdog period")
    pid = site.orders.expect(NRestarts=0)["MainPID"]
    site.guest.shell(f"kill -STOP {pid}")
    site.write()
    site.orders.wait_for_restart()
    assert "Failed with result 'watchdog'" in site.orders.journal()
    site.check_published()


def bad_configuration(site):
    """Bad configuration keeps it down with 78, and the journal says why"""
    cases = {
        "misspelt": (WITHOUT_HTTP.replace("brokers", "brokres"), "644", "brokres"),
        "unreadable": (WITHOUT_HTTP, "600", "Permission denied"),
        # This one is found only after the daemon has reported ready.
        "unmigrated": (WITHOUT_HTTP, "644", "relay migrate"),
    }
    for name, (text, mode, cause) in cases.items():
        instance = Instance(site.guest, name)
        site.guest.write(f"/etc/relay/{name}.toml", text, mode)
        site.guest.write(f"/etc/relay/{name}.url", "postgresql://relay:PASSWORD@db/unmigrated", "600")
        instance.systemctl("start --no-block")
        try:
            # While a restart is pending, the state is "activating".
            eventually(lambda i=instance: i.state()["ActiveState"] == "failed" or i.restarts(), name)
            instance.expect(ActiveState="failed", ExecMainStatus=78, NRestarts=0)
            assert cause in instance.journal()
        finally:
            instance.systemctl("stop")


def clean_stop(site):
    """It stops cleanly"""
    site.orders.systemctl("stop")
    site.orders.expect(ActiveState="inactive", Result="success")
    assert len(site.orders.logs("stopped")) == 1


def late_credential(site):
    """Without a credential's file it keeps trying, and starts once that is there"""
    guest, orders = site.guest, site.orders
    with site.source() as conn:
        conn.execute(f"ALTER ROLE relay PASSWORD '{NEW_PASSWORD}'")
    guest.shell(f"sed -i s/PASSWORD/{NEW_PASSWORD}/ /etc/relay/orders.url")
    guest.write("/etc/relay/orders.toml", ORDERS_WITH_SCRAM)
    orders.edit(manual.kafka_password_drop_in())
    orders.systemctl("start --no-block")
    eventually(lambda: orders.restarts() > 6, "more starts than systemd's default limit")
    assert "status=243/CREDENTIALS" in orders.journal()
    guest.write("/etc/relay/orders.kafka", f"{KAFKA_PASSWORD}\n", "600")
    eventually(lambda: orders.state()["SubState"] == "running", "the start")


def credentials(site):
    """It uses the changed URL and the manual's Kafka password, which only root and the daemon can read"""
    guest, orders = site.guest, site.orders
    site.write()
    site.check_published()
    assert 61184 <= int(orders.state()["UID"]) <= 65519  # systemd's range of dynamic users
    for file in ("/etc/relay/orders.url", "/run/credentials/relay@orders.service/database-url"):
        assert NEW_PASSWORD in guest.shell(f"cat {file}")
        assert "Permission denied" in guest.attempt(f"runuser -u nobody cat {file}")[1]
    site.check_kept_secret(NEW_PASSWORD)
    site.check_kept_secret(KAFKA_PASSWORD)


def stalled(site):
    """The watchdog restarts the daemon whose loop stalled, and its event takes effect once"""
    site.views.wait_for_restart()
    assert "Failed with result 'watchdog'" in site.views.journal()
    site.check_applied()


def long_stop(site):
    """At shutdown, a drain may outlast TimeoutStopSec"""
    site.kafka.brokers[0].process.freeze()
    site.write()
    site.guest.shut_down()
    site.postgres.stop()
    site.guest.boot()
    for instance in (site.orders, site.views):
        last_stop = instance.journal(boot=-1).rpartition("Stopping relay@")[2]
        assert '"event": "stopped"' in last_stop, last_stop
        assert "Deactivated successfully" in last_stop, last_stop
    lines = [json.loads(line) for line in site.orders.journal(boot=-1).splitlines() if line.startswith('{"')]
    times = {line["event"]: datetime.fromisoformat(line["timestamp"]) for line in lines}
    took = (times["stopped"] - times["stopping"]).total_seconds()
    assert took >= LONG
    return f"{took:.0f} s"


def servers_down_at_boot(site):
    """At boot it waits for a database that is down and a broker that is silent, without a restart"""
    instances = (site.orders, site.views)
    site.guest.shell("systemctl start multi-user.target")  # waits for the boot's own jobs
    eventually(
        lambda: all(_seconds_up(site, each) > LONG for each in instances), "more than one watchdog period"
    )
    for instance in instances:
        instance.expect(SubState="running", NRestarts=0)
        assert (instance.http_status("/healthz"), instance.http_status("/readyz")) == (200, 503)
        assert instance.logs("outage")
    site.postgres.start()
    site.kafka.brokers[0].process.thaw()
    site.write()
    site.check_published()
    site.check_applied()
    for instance in instances:
        eventually(lambda i=instance: i.http_status("/readyz") == 200, "/readyz")
        instance.expect(SubState="running", NRestarts=0)


def _seconds_up(site, instance):
    ready_at = int(instance.expect(SubState="running")["ActiveEnterTimestampMonotonic"]) / 1e6
    return float(site.guest.shell("cat /proc/uptime").split()[0]) - ready_at


# In this order: each leaves the site as the next needs it.
CHECKS = (
    install,
    handler,
    begin_stall,
    frozen,
    bad_configuration,
    clean_stop,
    late_credential,
    credentials,
    stalled,
    long_stop,
    servers_down_at_boot,
)


def run(say):
    """Returns the checks that failed. A boot is slow, so it goes on after a failure."""
    failures = []
    with Site() as site:
        site.start()
        say("The guest is up")
        for check in CHECKS:
            try:
                remark = check(site)
            except Exception:
                failures.append(check.__doc__)
                journal = site.guest.shell("journalctl --unit 'relay@*' --lines 40")
                say(f"FAILED  {check.__doc__}\n{traceback.format_exc()}{journal}")
                if check is install:
                    break
            else:
                say(f"ok  {check.__doc__}" + (f" ({remark})" if remark else ""))
    return failures
