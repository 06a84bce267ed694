import os
import platform
import shutil
import time

import click

from relay.sandbox import Kafka, SandboxError
from relay.sandbox.postgres import find_binaries
from relay.sandbox.servers import interrupt_on_sigterm
from tests.guest import debian, machine, power, systemd
from tests.support.programs import program

RUNS = {"systemd": systemd.run, "power": power.run}
# By program.
PACKAGES = {
    "debootstrap": "debootstrap",
    "qemu-system-x86_64": "qemu-system-x86",
    "mkfs.ext4": "e2fsprogs",
    "ip": "iproute2",
    "unshare": "util-linux",
}


def check_machine():
    if (platform.system(), platform.machine()) != ("Linux", "x86_64") or (
        platform.freedesktop_os_release()["ID"] != "debian"
    ):
        raise click.ClickException("This needs Debian 12 or later on x86-64, from which it builds the guest.")
    if os.geteuid():
        raise click.ClickException("Run this as root: debootstrap and the guest's own network need that.")


def install_programs(say):
    if missing := [package for name, package in PACKAGES.items() if not shutil.which(name)]:
        say(f"Installing {', '.join(missing)} with apt-get")
        unattended = os.environ | {"DEBIAN_FRONTEND": "noninteractive"}
        debian.run("apt-get", "update")
        debian.run("apt-get", "install", "--yes", "--no-install-recommends", *missing, env=unattended)


def fetch():
    """Everything that a run downloads, since it has no network afterwards."""
    debian.system()
    debian.wheels()
    find_binaries()
    Kafka().close()
    program("git")
    program("openssl")


@click.command()
@click.argument("chosen", metavar="[systemd|power]", type=click.Choice(list(RUNS)), required=False)
def main(chosen):
    """Boots an emulated Debian, to run the unit under systemd or to cut PostgreSQL's power. Both by default."""
    began = time.monotonic()

    def say(text):
        click.echo(f"{time.monotonic() - began:6.1f} s  {text}")

    check_machine()
    interrupt_on_sigterm()
    os.umask(0o022)  # the guest's files are made here
    try:
        install_programs(say)
        fetch()
        machine.leave_the_network()
        failures = [failure for name in ([chosen] if chosen else RUNS) for failure in RUNS[name](say)]
    except SandboxError as error:
        raise click.ClickException(str(error)) from None
    say(f"Failed: {'; '.join(failures)}" if failures else "Passed")
    raise SystemExit(1 if failures else 0)


if __name__ == "__main__":
    main(prog_name="./dev guest")
