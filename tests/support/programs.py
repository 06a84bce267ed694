"""Finds or fetches each program that the tests run. Nothing is installed, and root is not needed."""

import os
import shlex
import shutil
import subprocess

from relay.sandbox import conda_package
from relay.sandbox.downloads import _cached

# These are always fetched, because the tests depend on the version.
_PINNED = {"helm": "kubernetes-helm=4", "docker-compose": "docker-compose=5"}
# So are these, each alone and only when a test asks for it. A test may name another version.
_VERSIONED = {
    "bwrap": ("bubblewrap", "0"),
    "etcd": ("etcd", "3"),
    "helm": ("kubernetes-helm", "4"),
    "kube-apiserver": ("kubernetes-server", "1.34"),
    "kube-controller-manager": ("kubernetes-server", "1.34"),
}
# For the rest, the machine's own will do.
_FROM_CONDA = {"git": "git", "openssl": "openssl=3"}
# conda-forge has no PgBouncer, promtool or systemd. Some releases give promtool a package of its own.
_FROM_APT = {
    "pgbouncer": ("pgbouncer",),
    "prometheus": ("prometheus", "promtool"),
    "promtool": ("prometheus", "promtool"),
    "systemd-analyze": ("systemd",),
}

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


def program(name, version=None):
    """The path to run `name` by."""
    if name in _PINNED and not version:
        return str(conda_package(*_PINNED.values()) / "bin" / name)
    if name in _VERSIONED:
        package, usual = _VERSIONED[name]
        return str(conda_package(f"{package}={version or usual}") / "bin" / name)
    return shutil.which(name, path=os.pathsep.join([*os.get_exec_path(), "/usr/sbin"])) or fetch(name)


def fetch(name):
    if name in _FROM_CONDA:
        return str(conda_package(_FROM_CONDA[name]) / "bin" / name)
    assert shutil.which("apt-get"), f"Install {name}: the tests can fetch it only on Debian and Ubuntu."
    packages = _FROM_APT[name]
    return str(_cached(("apt", *packages), packages[0], lambda folder: _unpack(packages, folder)) / name)


def _unpack(packages, folder):
    """Unpacks them with the dependencies that the machine lacks, and writes a script for each program."""
    downloads, root = folder / "apt", folder / "root"
    for part in ("lists", "archives"):
        (downloads / part / "partial").mkdir(parents=True)
    (downloads / "apt.conf").write_text(_APT_SETTINGS.format(folder=downloads))
    apt = ["apt-get", "--config-file", downloads / "apt.conf", "--yes"]
    _run(*apt, "update")
    those_that_exist = f"?or({','.join(f'?exact-name({package})' for package in packages)})"
    _run(*apt, "install", "--download-only", "--reinstall", "--no-install-recommends", those_that_exist)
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
    for name in (name for name in _FROM_APT if _FROM_APT[name] == packages):
        command = shlex.join(["env", *assignments, str(next(root.rglob(f"*bin/{name}")))])
        (folder / name).write_text(f'#!/bin/sh\nexec {command} "$@"\n')
        (folder / name).chmod(0o755)


def _run(*command):
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
