"""Runs the `relay` of the released commit, which it takes from this clone's history."""

import atexit
import functools
import os
import subprocess
import sys

from relay.sandbox import Workspace
from tests.support.programs import program
from tests.support.runner import PYTHON_M_RELAY, ROOT, Relay

COMMIT = "2684555b2db833d333931c07653b30b596122b6f"


@functools.cache
def released_source():
    """A temporary folder with the released package and its SQL, kept until this process ends."""
    git = [program("git"), "-C", ROOT]
    archive = subprocess.run([*git, "archive", COMMIT, "relay", "sql"], capture_output=True)
    if archive.returncode:
        raise RuntimeError(
            f"Could not read the released commit {COMMIT} from {ROOT}: {archive.stderr.decode().strip()}\n"
            "Use a Git clone with its whole history. In a shallow one, run `git fetch --unshallow`."
        )
    workspace = Workspace()
    atexit.register(workspace.close)
    subprocess.run(["tar", "-x", "-C", workspace.path], input=archive.stdout, check=True)
    return workspace.path


class ReleasedRelay(Relay):
    """A `Relay` whose processes import the released package, with today's interpreter and dependencies."""

    def __init__(self, brokers=None):
        source = released_source()
        super().__init__(brokers, PYTHON_M_RELAY)
        # ROOT comes last, and supplies only the tests' handlers.
        self.env["PYTHONPATH"] = os.pathsep.join(map(str, (self.folder, source, ROOT)))
        imported = run_python(self, "-c", "import relay; print(relay.__file__)").strip()
        assert os.path.samefile(imported, source / "relay" / "__init__.py"), (
            f"The released relay is in {source}, but its processes import {imported}"
        )


def run_python(relay, *arguments):
    """Runs Python with the same imports as the processes of `relay`, and returns what it printed."""
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(
        command, cwd=relay.folder, env=os.environ | relay.env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout
