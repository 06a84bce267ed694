"""Finds or fetches each program that the tests run. Nothing is installed, and root is not needed."""

import os
import shlex
import shutil
import subprocess

from relay.sandbox import conda_package
from relay.sandbox.downloads import _cached

# These are always fetched, because tests depend on the version.
_DEPLOYMENT = ("kubernetes-helm=4", "docker-compose=5")
_PINNED = {
    "helm": _DEPLOYMENT,
    "docker-compose": _DEPLOYMENT,
    "prometheus": ("prometheus=2",),
    "promtool": ("prometheus=2",),
}
# For these the machine's own will do. conda-forge has no PgBouncer and no systemd.
_FROM_CONDA = {"git": "git", "openssl": "openssl=3"}
_FROM_APT = {"pgbouncer": "pgbouncer", "systemd-analyze": "systemd"}

# The machine's sources and list of installed packages, with every write and hook kept away from it.
_APT_SETTINGS = """
Dir::State::Lists "{folder}/lists";
Dir::Cache "{folder}";
Dir::Cache::Archives "{folder}/archives";
Debug::NoLocking "true";
#clear APT::Update::Pre-Invoke;
#clear APT::Update::Post-Invoke;
#clear APT::Update::Post-Invoke-Success;
"""


def program(name):
    """The path to run `name` by."""
    if name in _PINNED:
        return str(conda_package(*_PINNED[name]) / "bin" / name)
    return shutil.which(name, path=os.pathsep.join([*os.get_exec_path(), "/usr/sbin"])) or fetch(name)


def fetch(name):
    if name in _FROM_CONDA:
        return str(conda_package(_FROM_CONDA[name]) / "bin" / name)
    package = _FROM_APT[name]
    assert shutil.which("apt-get"), f"Install {package}: the tests can fetch it only on Debian and Ubuntu."
    return str(_cached(("apt", package), package, lambda folder: _unpack(package, name, folder)) / name)


def _unpack(package, name, folder):
    """Unpacks the package and the dependencies that the machine lacks, and writes a script that runs `name`."""
    downloads, root = folder / "apt", folder / "root"
    for part in ("lists", "archives"):
        (downloads / part / "partial").mkdir(parents=True)
    (downloads / "apt.conf").write_text(_APT_SETTINGS.format(folder=downloads))
    apt = ["apt-get", "--config-file", downloads / "apt.conf", "--yes"]
    _run(*apt, "update")
    _run(*apt, "install", "--download-only", "--reinstall", "--no-install-recommends", package)
    for archive in (downloads / "archives").glob("*.deb"):
        if not archive.name.startswith("libc6_"):  # It works only with its own loader.
            _run("dpkg-deb", "--extract", archive, root)
    shutil.rmtree(downloads)

    variables = {
        "LD_LIBRARY_PATH": {library.parent for library in root.rglob("lib*.so*")},
        # `systemd-analyze verify` loads the targets that a unit depends on.
        "SYSTEMD_UNIT_PATH": {target.parent for target in root.rglob("sysinit.target")},
    }
    assignments = [f"{key}={':'.join(map(str, sorted(paths)))}" for key, paths in variables.items() if paths]
    command = shlex.join(["env", *assignments, str(next(root.rglob(f"*bin/{name}")))])
    (folder / name).write_text(f'#!/bin/sh\nexec {command} "$@"\n')
    (folder / name).chmod(0o755)


def _run(*command):
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
