"""An emulated machine, on a network that has only it and the servers of this run."""

import contextlib
import ctypes
import json
import os
import shlex
import shutil
import socket
from pathlib import Path

from relay.sandbox import Workspace
from tests.guest import agent, debian
from tests.guest.debian import run
from tests.support.waiting import wait_until

# From the range for documentation. Neither has a route to anywhere else.
HOST, GUEST = "192.0.2.1", "192.0.2.2"
# Emulation is ten to twenty times slower than the machine, which may be busy too.
PATIENCE = 300

_CLONE_NEWNET = 0x40000000
_TAP, _AGENT_PORT = "guest", 7000
# Any other clock is an emulated device, which is slow to read.
_KERNEL_OPTIONS = "root=/dev/vda rw console=ttyS0 quiet net.ifnames=0 mitigations=off panic=-1 tsc=reliable"
_FILES = {
    "etc/hostname": "guest\n",
    "etc/hosts": f"127.0.0.1 localhost guest\n{HOST} db kafka\n",
    "etc/systemd/network/eth0.network": (
        f"[Match]\nName=eth0\n[Network]\nAddress={GUEST}/30\nLinkLocalAddressing=no\nIPv6AcceptRA=no\n"
    ),
    "etc/systemd/system.conf.d/emulated.conf": f"[Manager]\nDefaultTimeoutStartSec={PATIENCE}\n",
    "etc/systemd/system/agent.service": (
        f"[Service]\nExecStart=python3 -I -S /srv/agent.py {_AGENT_PORT}\n[Install]\nWantedBy=multi-user.target\n"
    ),
    "srv/agent.py": Path(agent.__file__).read_text(),
}


def leave_the_network():
    """Moves this thread into a new network namespace, with every thread and process that it starts from now on."""
    if ctypes.CDLL(None, use_errno=True).unshare(_CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), f"No network namespace: {os.strerror(ctypes.get_errno())}")
    run("ip", "link", "set", "lo", "up")
    run("ip", "tuntap", "add", _TAP, "mode", "tap")
    run("ip", "address", "add", f"{HOST}/30", "dev", _TAP)
    run("ip", "link", "set", _TAP, "up")


class Guest(contextlib.AbstractContextManager):
    """Needs `leave_the_network` first. `root` is its file system, which may be added to until `make_disk`."""

    def __init__(self, cpus=1):
        self._cpus, self._system, self._workspace = cpus, debian.system(), Workspace()
        self.root, self._disk = self._workspace.path / "root", self._workspace.path / "disk"
        self.root.mkdir()
        run("tar", "--extract", "--numeric-owner", "--file", self._system / "root.tar", "-C", self.root)
        self.add(_FILES)
        self.enable("agent", "systemd-networkd")

    def add(self, files):
        for name, text in files.items():
            (self.root / name).parent.mkdir(parents=True, exist_ok=True)
            (self.root / name).write_text(text)

    def enable(self, *units):
        self.prepare(f"systemctl enable {' '.join(units)}")

    def prepare(self, script):
        """Runs a Bash script in `root` with the guest's own programs, at this machine's speed."""
        run("chroot", self.root, *agent.BASH, script, env=agent.LOGIN)

    def make_disk(self):
        run("mkfs.ext4", "-q", "-E", "lazy_itable_init=0", "-d", self.root, self._disk, "6G")
        shutil.rmtree(self.root)

    def boot(self):
        # This machine keeps whatever the guest has sent to its disk, so a flush need not reach a real one.
        disk = f"file={self._disk},format=raw,if=virtio,cache=unsafe"
        self._emulator = self._workspace.start(
            "the guest",
            [
                *("qemu-system-x86_64", "-accel", "tcg", "-smp", str(self._cpus), "-m", "2G", "-no-reboot"),
                *("-nodefaults", "-display", "none", "-serial", "stdio", "-device", "virtio-rng-pci"),
                *("-kernel", self._system / "vmlinuz", "-initrd", self._system / "initrd.img"),
                *("-append", _KERNEL_OPTIONS, "-drive", disk),
                *("-netdev", f"tap,id=tap,ifname={_TAP},script=no,downscript=no"),
                *("-device", "virtio-net-pci,netdev=tap,romfile="),
            ],
        )

        def answers():
            self._emulator.check_running()
            with contextlib.suppress(OSError):
                return self.shell("echo up", timeout=10)

        wait_until(answers, PATIENCE, "the guest to boot", 0.5)

    def shut_down(self):
        with contextlib.suppress(OSError, ValueError):  # the agent may be stopped before it answers
            self.shell("systemctl poweroff", timeout=30)
        self._emulator.wait(PATIENCE)

    def cut_power(self):
        """Its memory is gone, with every write that its kernel had not yet sent to the disk. No peer is told."""
        self._emulator.kill()

    def attempt(self, script, timeout=PATIENCE):
        """Runs a Bash script as root, and returns its status and output."""
        with socket.create_connection((GUEST, _AGENT_PORT), timeout) as link, link.makefile() as answer:
            link.sendall(f"{json.dumps(script)}\n".encode())
            return json.load(answer)

    def shell(self, script, timeout=PATIENCE):
        """The output of a script that must succeed."""
        status, output = self.attempt(script, timeout)
        assert status == 0, f"Status {status} in the guest:\n# {script}\n{output}"
        return output.strip()

    def write(self, path, text, mode="644"):
        self.shell(f"printf %s {shlex.quote(text)} | install -m {mode} /dev/stdin {path}")

    def __exit__(self, *_):
        self._workspace.close()
