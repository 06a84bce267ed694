"""`relay` processes forked from one that has done the imports, which are most of a short command's cost."""

import ctypes
import multiprocessing.connection
import os
import signal
import subprocess
import sys
import threading
from multiprocessing import forkserver

from relay.cli import _COMMANDS, main
from relay.sandbox import Process

_PR_SET_PDEATHSIG = 1

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    ["__main__", __name__, *(f"relay.cli.{target.partition(':')[0]}" for target in _COMMANDS.values())]
)


class ForkedRelay(Process):
    def __init__(self, name, arguments, env, folder, stdout):
        self.name, self.log = name, folder / f"{name}.log"
        for file in (stdout, self.log):
            file.touch()
        self._lock = threading.Lock()
        self._child = _context.Process(target=_relay, args=(arguments, env, folder, stdout, self.log))
        self._child.start()
        self.pid = self._child.pid

    @property
    def returncode(self):
        with self._lock:  # The status can be read only once.
            return self._child.exitcode

    def wait(self, timeout=None):
        if self.returncode is None:
            multiprocessing.connection.wait([self._child.sentinel], timeout)
        if self.returncode is None:
            raise subprocess.TimeoutExpired(self.name, timeout)
        return self.returncode

    def end(self):
        self.kill()


def _relay(arguments, env, folder, stdout, stderr):
    # The fork server ends with the tests once no child keeps it, and then the kernel ends this process.
    os.close(forkserver._forkserver._forkserver_alive_fd)
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    os.setsid()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job inherits it ignored
    os.chdir(folder)
    for number, file in enumerate((os.devnull, stdout, stderr)):
        os.dup2(os.open(file, os.O_RDWR | os.O_APPEND), number)
    sys.stdin = os.fdopen(0, closefd=False)
    os.environ.clear()
    os.environ.update(env)
    sys.path[:0] = [str(folder), *env.get("PYTHONPATH", "").split(os.pathsep)]
    main(arguments, prog_name="relay")
