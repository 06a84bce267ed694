"""A small filesystem of a run's own, which can be filled without harm to the machine."""

import contextlib
import os
from pathlib import Path

from relay.sandbox import SandboxError

_HOLD = (
    'mkdir disk && mount -t tmpfs -o size="$1",mode=700 chaos disk && touch mounted && exec sleep infinity'
)


class SmallDisk:
    """A tmpfs of `size` bytes at `path`, for the user of `workspace`. It needs no root.

    It is mounted in a namespace that one process of the workspace holds, and is reached through that process's
    entry in /proc. So the machine has no new mount, and the filesystem goes with the workspace, even after a kill.
    """

    def __init__(self, workspace, size):
        self._workspace = workspace
        private = ["unshare", "--user", "--map-root-user", "--mount"]
        holder = workspace.start("disk", [*private, "sh", "-c", _HOLD, "sh", str(size)])
        try:
            holder.wait_ready((workspace.path / "mounted").exists)
        except SandboxError as error:
            raise SandboxError(f"A small disk needs unprivileged user namespaces. {error}") from error
        self.path = Path(f"/proc/{holder.pid}/root{workspace.path.resolve()}/disk")

    def free(self):
        status = os.statvfs(self.path)
        return status.f_bavail * status.f_frsize

    @contextlib.contextmanager
    def filled(self):
        """Yields a function that takes all the room, to be called again if the disk's user may have freed some."""
        assert self.path.stat().st_dev != self._workspace.path.stat().st_dev, "This is the machine's disk"
        ballast = self.path / "ballast"

        def fill():
            # A large request fails whole if another writer has taken some room meanwhile, so it leaves a margin.
            while free := self.free():
                size = ballast.stat().st_size if ballast.exists() else 0
                more = free - (32 << 20) if free > 64 << 20 else free
                command = ["fallocate", "--offset", str(size), "--length", str(more), ballast]
                filler = self._workspace.start("ballast", command)
                if filler.wait() and "No space left" not in filler.log.read_text():
                    filler.check_success()

        try:
            yield fill
        finally:
            ballast.unlink(missing_ok=True)
