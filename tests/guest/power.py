"""Cuts the power under PostgreSQL while writers, publishers and sinks work, and checks what went through.

The guest holds the outboxes and the sinks' databases. Kafka, the writers and the daemons are outside. Every mode runs
at once, in a database of its own, so that one cut and one boot serve them all.
"""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import psycopg

from relay.sandbox import Kafka
from tests.chaos.orders import IN_THE_CURSOR
from tests.guest import debian
from tests.guest.machine import GUEST, HOST, PATIENCE, Guest
from tests.support import checker
from tests.support.databases import Database
from tests.support.runner import QUICK_SESSIONS, Relay
from tests.support.topics import Topics, unique_name
from tests.support.waiting import wait_until
from tests.support.writers import Writers

# Clusters, by their ports. A commit that waits for the disk also saves every earlier one of its cluster, so sinks
# and transactional publishers, whose commits do, are kept from the outboxes whose settlements do not.
PLAIN, TRANSACTIONAL, SINKS, NO_FSYNC = 5432, 5433, 5434, 5435
CLUSTERS = (PLAIN, TRANSACTIONAL, SINKS)
RATE = 40  # events a second, for each outbox
EVENTS_BEFORE_A_CUT = 400

# Neither PostgreSQL nor the kernel writes anything out before it must, so that a cut loses all that it may.
_SETTINGS = """
listen_addresses = '*'
shared_buffers = 64MB
wal_writer_delay = 10s
wal_writer_flush_after = 1GB
wal_init_zero = off
recovery_init_sync_method = syncfs
"""
_FILES = {
    "etc/sysctl.d/no-writeback.conf": "vm.dirty_writeback_centisecs = 0\nvm.dirty_background_ratio = 50\n"
    "vm.dirty_ratio = 60\n",
    # After a boot, the process id in the lock file may be another cluster's.
    "etc/systemd/system/cluster@.service": """
[Service]
Type=notify
User=postgres
ExecStartPre=rm -f /srv/%i/postmaster.pid
ExecStart=sh -c 'exec /usr/lib/postgresql/*/bin/postgres -D /srv/%i -p %i -k ""'
TimeoutStartSec=infinity
[Install]
WantedBy=multi-user.target
""",
}
# A writer that waits for an answer would otherwise never learn of the cut.
_KEEPALIVES = "keepalives_idle=5&keepalives_interval=2&keepalives_count=5&tcp_user_timeout=15000"
_EFFECTS = "CREATE TABLE effects (id bigserial PRIMARY KEY, event_id text NOT NULL)"
_HANDLER = """
def apply(events, conn):
    conn.execute("INSERT INTO effects (event_id) SELECT unnest(%s::text[])", [[event.id for event in events]])
"""


class Mode(NamedTuple):
    """How one outbox is published, and in which clusters it and its sink's database are."""

    name: str
    after_publish: str = "mark"
    publishers: int = 1
    source: int = PLAIN
    target: int = SINKS

    @property
    def transactional(self):
        return self.source == TRANSACTIONAL


MODES = (
    Mode("mark", publishers=2),
    Mode("delete", "delete"),
    Mode("leave", "leave", publishers=2),
    Mode("transactional mark", publishers=2, source=TRANSACTIONAL),
    Mode("transactional delete", "delete", source=TRANSACTIONAL),
    Mode("transactional leave", "leave", source=TRANSACTIONAL),
    # This sink's database has synchronous_commit off, so a cut leaves it behind its consumer group's offsets.
    Mode("mark, asynchronous sink", target=PLAIN),
)
# Its outbox forgets commits that were acknowledged, which the checker must find.
CONTROL = Mode("control: fsync = off", source=NO_FSYNC)


class Cut(NamedTuple):
    """A cut under load hits work in progress. Just after the last event, it undoes the most settlements."""

    under_load: bool
    kills_daemons: bool

    def __str__(self):
        moment = "under load" if self.under_load else "just after the last event"
        return f"{moment}, with the daemons killed too" if self.kills_daemons else moment


CUTS = (Cut(True, False), Cut(False, False), Cut(True, True), Cut(False, True))


class Pipeline(contextlib.AbstractContextManager):
    """One mode's writers, outbox, publishers, topic and sink. The sink's handler is not idempotent."""

    def __init__(self, mode, topics):
        self.mode, self._topics, self._topic = mode, topics, topics.create()
        self._source, self._target = Database(_url(mode.source)), Database(_url(mode.target))
        self._target.execute(_EFFECTS)
        if mode.target == PLAIN:
            self._target.execute(f"ALTER DATABASE {self._target.name} SET synchronous_commit = off")
        self._relay, self._sink = Relay(topics.brokers), unique_name()
        self._relay.env |= QUICK_SESSIONS
        self._relay.workspace.write("effects.py", _HANDLER)
        outbox = {
            "topic": self._topic,
            "after_publish": mode.after_publish,
            "transactional": mode.transactional,
        }
        sinks = {self._sink: {"topics": [self._topic], "python_batch": "effects:apply"}}
        self._publishing = {"database": self._source, "settings": {"outbox": outbox}}
        self._sinking = {"database": self._target, "settings": {"outbox": {"enabled": False}, "sinks": sinks}}
        self._daemons, self._writers = [], []

    def migrate(self):
        for side in (self._publishing, self._sinking):
            self._relay.run("migrate", **side, timeout=PATIENCE)

    def start_daemons(self):
        commands = [(["publish"], self._publishing)] * self.mode.publishers
        commands.append((["sink", self._sink], self._sinking))
        self._daemons = [self._relay.start(*words, **side, http=False) for words, side in commands]

    def kill_daemons(self):
        for daemon in self._daemons:
            daemon.kill()

    def start_writing(self):
        self.stop_writing()
        options = {"threads": 2, "sizes": (1, 2, 5, 20), "rate": RATE, "seed": len(self._writers)}
        self._writers.append(Writers(f"{self._source.url}?{_KEEPALIVES}", **options).start())

    def stop_writing(self):
        for writers in self._writers:
            writers.stop()

    def check_running(self):
        for daemon in self._daemons:
            assert daemon.returncode is None, f"{self.mode.name}: a daemon ended:\n{daemon.describe()}"
            assert "transactions_stopped" not in daemon.stderr, f"{self.mode.name}:\n{daemon.describe()}"

    def acknowledged(self):
        return [event_id for writers in self._writers for event_id in writers.acknowledged]

    def pending(self):
        unpublished = IN_THE_CURSOR if self.mode.after_publish == "leave" else "published_at IS NULL"
        return self._source.value(f"SELECT count(*) FROM outbox WHERE {unpublished}")

    def applied(self):
        return self._target.value("SELECT count(*) FROM effects")

    def in_topic(self):
        return self._topics.read(self._topic, PATIENCE)

    def has_applied_the_topic(self):
        return self.applied() >= len({record.header("id") for record in self.in_topic()})

    def logged(self, event, **fields):
        return [line for each in self._relay.processes for line in each.logs(event, **fields)]

    def describe(self):
        return f"{self.mode.name}:\n{self._relay.describe()}"

    def verdict(self):
        """The figures, and the faults. The ledger is under the cut too, so it is held to what the writers heard."""
        committed, records = self._writers[-1].committed(), self.in_topic()
        ids = [record.header("id") for record in records]
        findings = [
            checker.check_topic(committed, records),
            checker.check(committed, ids, allow_repeats=not self.mode.transactional),
            checker.check(committed, self._target.column("SELECT event_id FROM effects ORDER BY id")),
        ]
        kinds = ("lost", "phantom", "doubled", "overtaken")
        faults = {kind: len({each for found in findings for each in getattr(found, kind)}) for kind in kinds}
        faults["forgotten"] = len(set(self.acknowledged()) - {event.id for event in committed})
        faults["parked"] = len(self.logged("parked"))
        faults["errors"] = len(self.logged(None, kind="internal"))
        return {"events": len(committed), "repeats": len(ids) - len(set(ids))}, faults

    def __exit__(self, *_):
        self._relay.close()
        self.stop_writing()


def _url(cluster):
    return f"postgresql://postgres@{GUEST}:{cluster}/postgres"


def _make_guest(guest):
    guest.add(_FILES)
    for cluster in (*CLUSTERS, NO_FSYNC):
        data = guest.root / f"srv/{cluster}"
        debian.run("cp", "--archive", guest.root / debian.EMPTY_CLUSTER, data)
        (data / "postgresql.conf").write_text(_SETTINGS + "fsync = off\n" * (cluster == NO_FSYNC))
        (data / "pg_hba.conf").write_text(f"host all all {HOST}/32 trust\n")
    guest.enable(*(f"cluster@{cluster}" for cluster in CLUSTERS))
    guest.make_disk()


class Outages(contextlib.ExitStack):
    """The guest, Kafka and a pipeline for each mode, and the cuts that are done to them."""

    def start(self):
        kafka = self.enter_context(Kafka())
        self._topics = Topics(kafka.bootstrap, {"log_level": 0})
        self.guest = self.enter_context(Guest())
        _make_guest(self.guest)
        self._boot(*CLUSTERS, NO_FSYNC)
        self.pipelines = [self.enter_context(Pipeline(mode, self._topics)) for mode in MODES]
        self.control = self.enter_context(Pipeline(CONTROL, self._topics))
        everyone = [*self.pipelines, self.control]
        _together(Pipeline.migrate, everyone)
        for pipeline in everyone:
            pipeline.start_daemons()
        self._load(everyone, 1)
        _together(Pipeline.stop_writing, everyone)
        self._settle(everyone)
        # The control is to lose its later commits, not its database.
        for cluster in (*CLUSTERS, NO_FSYNC):
            with psycopg.connect(_url(cluster), autocommit=True) as conn:
                conn.execute("CHECKPOINT")
        self.guest.shell("sync")

    def cut(self, cut):
        """Returns what the cut is known to have undone, by mode."""
        guest, pipelines, undone = self.guest, self.pipelines, {}
        guest.shell("echo kept | dd of=/srv/flushed conv=fsync; echo kept > /srv/not-flushed")
        self._load(pipelines, EVENTS_BEFORE_A_CUT)
        if not cut.under_load:
            _together(Pipeline.stop_writing, pipelines)
            self._settle(pipelines)
        guest.cut_power()
        if cut.kills_daemons:
            for pipeline in pipelines:
                pipeline.kill_daemons()
        self._boot(*CLUSTERS)
        assert guest.shell("cat /srv/flushed") == "kept", "The cut lost a file that was flushed"
        assert "kept" not in guest.attempt("cat /srv/not-flushed")[1], (
            "The cut kept a file that was not flushed"
        )
        guest.shell("rm -f /srv/flushed /srv/not-flushed")
        if cut.kills_daemons:
            for each in pipelines:
                if not cut.under_load:  # nothing was left to do before the cut, and nothing has run since
                    undone[each.mode.name] = each.pending(), len(each.acknowledged()) - each.applied()
                each.start_daemons()
        return undone

    def start_control(self):
        self._load([self.control], EVENTS_BEFORE_A_CUT // 4)

    def judge_control(self):
        """After one cut, since a cluster without fsync may not survive a second."""
        self.control.kill_daemons()
        self.control.stop_writing()
        self.guest.shell(f"systemctl start cluster@{NO_FSYNC}")
        verdict = self.control.verdict()
        self.guest.shell(f"systemctl stop cluster@{NO_FSYNC}")
        return verdict

    def finish(self):
        """The daemons must go on by themselves, with the old events and with new ones."""
        self._load(self.pipelines, EVENTS_BEFORE_A_CUT // 4)
        _together(Pipeline.stop_writing, self.pipelines)
        self._settle(self.pipelines)

    def _boot(self, *clusters):
        self.guest.boot()
        self.guest.shell(f"systemctl start {' '.join(f'cluster@{cluster}' for cluster in clusters)}")

    def _load(self, pipelines, events):
        """Starts the writers, and returns once each sink has applied this many of their events."""
        goals = {each: len(each.acknowledged()) + events for each in pipelines}
        for pipeline in pipelines:
            pipeline.start_writing()
        self._wait(pipelines, lambda each: each.applied() >= goals[each], "new events to be applied")

    def _settle(self, pipelines):
        self._wait(pipelines, lambda each: not each.pending() and each.has_applied_the_topic(), "the backlog")

    def _wait(self, pipelines, condition, what):
        behind = list(pipelines)

        def met():
            for pipeline in pipelines:
                pipeline.check_running()
            while behind and condition(behind[0]):
                behind.pop(0)
            return not behind

        try:
            wait_until(met, PATIENCE / 2, what, 1)
        except AssertionError as error:
            error.add_note(behind[0].describe())
            raise


def _together(work, pipelines):
    with ThreadPoolExecutor(len(pipelines)) as pool:
        list(pool.map(work, pipelines))


def _row(label, cells):
    return f"{label:<26}" + "".join(f"{cell:>10}" for cell in cells)


def run(say):
    """Returns what failed."""
    with Outages() as outages:
        outages.start()
        say("Every mode carries events")
        outages.start_control()
        undone = {}
        for cut in CUTS:
            undone |= outages.cut(cut)
            say(f"Up again after a cut {cut}")
            if cut == CUTS[0]:
                control = outages.judge_control()
        outages.finish()
        verdicts = {pipeline.mode.name: pipeline.verdict() for pipeline in outages.pipelines}
        resolved = [line["committed"] for each in outages.pipelines for line in each.logged("batch_resolved")]

    say(_row("", [*control[0], *control[1]]))
    for name, (figures, faults) in {**verdicts, CONTROL.name: control}.items():
        say(_row(name, [*figures.values(), *faults.values()]))
    for name, (settlements, effects) in undone.items():
        say(f"{name}: the last cut undid the settlement of {settlements} events, and the effect of {effects}")
    say(
        f"Batches in doubt: {resolved.count(True)} had committed in Kafka, and {resolved.count(False)} had not"
    )
    failures = [f"{name} has faults" for name, (_, faults) in verdicts.items() if any(faults.values())]
    if not (control[1]["phantom"] and control[1]["forgotten"]):
        failures.append("the checker found nothing wrong with the control")
    if not any(settlements for settlements, _ in undone.values()):
        failures.append("the last cut undid no settlement, so it showed too little")
    return failures
