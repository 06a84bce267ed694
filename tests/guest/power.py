"""Cuts the power under PostgreSQL while writers, publishers and sinks work, and checks what went through.

The guest holds the outboxes and the sinks' databases. Kafka, the writers and the daemons are outside. Several modes run
at once, so that one cut and one boot serve them all. With every mode at once, the polls alone would saturate the guest.
"""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import psycopg

from relay.sandbox import Kafka
from tests.guest import debian
from tests.guest.machine import GUEST, HOST, PATIENCE, Guest
from tests.guest.pipeline import Mode, Pipeline
from tests.support.databases import Database
from tests.support.topics import Topics
from tests.support.waiting import wait_until

# Clusters go by their ports. A commit that waits for the disk also saves every earlier one of its cluster, so each
# outbox has a cluster of its own, apart from the sinks whose commits wait.
MODES = {
    5441: Mode("mark", publishers=2),
    5442: Mode("delete", "delete"),
    5443: Mode("leave", "leave"),
    5444: Mode("transactional mark", transactional=True, publishers=2),
    5445: Mode("transactional delete", "delete", transactional=True),
    5446: Mode("transactional leave", "leave", transactional=True),
    5447: Mode("mark, asynchronous sink", asynchronous_sink=True),
}
SINKS, NO_FSYNC = 5440, 5439
# Each has a guest and cuts of its own.
GROUPS = ((5444, 5445, 5446), (5441, 5442, 5443, 5447))
# Its outbox forgets commits that were acknowledged, which the checker must find.
CONTROL = Mode("control: fsync = off")
EVENTS_BEFORE_A_CUT = 200

# Neither PostgreSQL nor the kernel writes anything out before it must, so that a cut loses all that it may.
_SETTINGS = """
listen_addresses = '*'
shared_buffers = 32MB
jit = off
autovacuum = off
wal_writer_delay = 10s
wal_writer_flush_after = 1GB
wal_init_zero = off
recovery_init_sync_method = syncfs
"""
_WITHOUT_FSYNC = "fsync = off\ncheckpoint_timeout = 1d\n"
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
""",
}


class Cut(NamedTuple):
    """A cut under load hits work in progress. Just after the last event, it undoes work that was finished."""

    under_load: bool
    kills_daemons: bool

    def __str__(self):
        moment = "under load" if self.under_load else "just after the last event"
        return f"{moment}, with the daemons killed too" if self.kills_daemons else moment


CUTS = (Cut(True, False), Cut(False, False), Cut(True, True), Cut(False, True))
# PostgreSQL flushes by itself every 10 s, so a cut may find nothing to undo in some mode. Then these follow.
SPARE_CUTS = (Cut(False, False),) * 4


def _url(cluster):
    return f"postgresql://postgres@{GUEST}:{cluster}/postgres"


def _make_guest(guest):
    guest.add(_FILES)
    for cluster in (SINKS, *MODES, NO_FSYNC):
        data = guest.root / f"srv/{cluster}"
        debian.run("cp", "--archive", guest.root / debian.EMPTY_CLUSTER, data)
        (data / "postgresql.conf").write_text(_SETTINGS + (_WITHOUT_FSYNC if cluster == NO_FSYNC else ""))
        (data / "pg_hba.conf").write_text(f"host all all {HOST}/32 trust\n")
    guest.make_disk()


class Outages(contextlib.ExitStack):
    """The guest, Kafka and a pipeline for each mode of a group, and the cuts that are done to them."""

    def start(self, group):
        self._clusters, self.lost_a_file = (SINKS, *group), False
        topics = Topics(self.enter_context(Kafka()).bootstrap, {"log_level": 0})
        self.guest = self.enter_context(Guest(cpus=2))
        _make_guest(self.guest)
        self._boot(*self._clusters, NO_FSYNC)

        shared = Database(_url(SINKS))

        def pipeline(cluster, mode):
            source = Database(_url(cluster))
            target = Database(_url(cluster)) if mode.asynchronous_sink else shared
            return self.enter_context(Pipeline(mode, topics, source, target))

        self.pipelines = [pipeline(cluster, MODES[cluster]) for cluster in group]
        self.control = pipeline(NO_FSYNC, CONTROL)
        # The modes in which no cut is yet known to have undone finished work.
        self.untried = list(self.pipelines)
        everyone = [*self.pipelines, self.control]
        _together(Pipeline.migrate, everyone)
        for each in everyone:
            each.start_daemons()
        self._load(everyone, 1)
        self._finish(everyone)
        # The control is to lose its later commits, not its database.
        with psycopg.connect(_url(NO_FSYNC), autocommit=True) as conn:
            conn.execute("CHECKPOINT")
        self.guest.shell("sync")
        self._load([self.control], EVENTS_BEFORE_A_CUT // 5)

    def cut(self, cut):
        guest, pipelines = self.guest, self.pipelines
        if not cut.under_load:
            self._finish(pipelines)
            before = {each: each.redone() for each in self.untried}
        guest.shell("echo kept | dd of=/srv/flushed conv=fsync; echo kept > /srv/not-flushed")
        self._load(pipelines, EVENTS_BEFORE_A_CUT)
        if not cut.under_load:
            self._finish(pipelines)
        guest.cut_power()
        for each in (*pipelines, self.control):
            each.disconnect()
            if cut.kills_daemons:
                each.kill_daemons()
        self._boot(*self._clusters)
        assert guest.shell("cat /srv/flushed") == "kept", "The cut lost a file that was flushed"
        # The kernel may write it out unasked, so not every cut loses it.
        self.lost_a_file |= "kept" not in guest.attempt("cat /srv/not-flushed")[1]
        guest.shell("rm -f /srv/flushed /srv/not-flushed")
        if cut.kills_daemons:
            for each in pipelines:
                each.start_daemons()
        if not cut.under_load:
            self._finish(pipelines)
            self.untried = [each for each in self.untried if not _redid(each, before[each])]

    def judge_control(self):
        """After one cut, since a cluster without fsync may not survive a second."""
        self.control.kill_daemons()
        self.control.stop_writing()
        self.guest.shell(f"systemctl start cluster@{NO_FSYNC}")
        verdict = _verdict(self.control)
        self.guest.shell(f"systemctl stop cluster@{NO_FSYNC}")
        return verdict

    def carry_new_events(self):
        self._load(self.pipelines, EVENTS_BEFORE_A_CUT // 5)
        self._finish(self.pipelines)

    def _boot(self, *clusters):
        self.guest.boot()
        self.guest.shell(f"systemctl start {' '.join(f'cluster@{cluster}' for cluster in clusters)}")

    def _load(self, pipelines, events):
        """Starts the writers, and returns once each sink has applied this many new events."""
        goals = {each: each.written() + events for each in pipelines}
        _together(Pipeline.start_writing, pipelines)
        self._wait(pipelines, lambda each: each.applied() >= goals[each], "new events to be applied")

    def _finish(self, pipelines):
        _together(Pipeline.stop_writing, pipelines)
        self._wait(pipelines, Pipeline.is_idle, "every event to be settled and applied")

    def _wait(self, pipelines, condition, what):
        behind = list(pipelines)

        def met():
            for pipeline in pipelines:
                pipeline.check_running()
            while behind and condition(behind[0]):
                behind.pop(0)
            return not behind

        try:
            wait_until(met, PATIENCE, what, 0.25)
        except AssertionError as error:
            error.add_note(f"{behind[0].describe()}\nSo far: {behind[0].faults()}")
            raise


def _together(work, pipelines):
    with ThreadPoolExecutor(len(pipelines)) as pool:
        list(pool.map(work, pipelines))


def _redid(pipeline, before):
    now = pipeline.redone()
    return now.handled > before.handled if pipeline.mode.asynchronous_sink else now.settled > before.settled


def _verdict(pipeline):
    """The figures, and the faults."""
    settled, handled = pipeline.redone()
    return {"events": pipeline.written(), "resettled": settled, "rehandled": handled}, pipeline.faults()


def _row(label, cells):
    return f"{label:<24}" + "".join(f"{cell:>10}" for cell in cells)


def run(say):
    """Returns what failed."""
    return [failure for group in GROUPS for failure in _run_group(group, say)]


def _run_group(group, say):
    with Outages() as outages:
        outages.start(group)
        say(f"Events flow with {'; '.join(MODES[cluster].name for cluster in group)}")
        for number, cut in enumerate((*CUTS, *SPARE_CUTS)):
            if number >= len(CUTS) and not outages.untried:
                break
            outages.cut(cut)
            say(f"Up again after a cut {cut}")
            if number == 0:
                control = outages.judge_control()
        outages.carry_new_events()
        verdicts = {pipeline.mode.name: _verdict(pipeline) for pipeline in outages.pipelines}
        failures = [f"no cut undid finished work of {each.mode.name}" for each in outages.untried]
        if not outages.lost_a_file:
            failures.append("every cut kept what was not flushed")

    say(_row("", [*control[0], *control[1]]))
    for name, (figures, faults) in {**verdicts, CONTROL.name: control}.items():
        say(_row(name, [*figures.values(), *faults.values()]))
    failures += [f"{name} has faults" for name, (_, faults) in verdicts.items() if any(faults.values())]
    if not (control[1]["phantom"] and control[1]["forgotten"]):
        failures.append("the checker found nothing wrong with the control")
    return failures
