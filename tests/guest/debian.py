"""What a guest is made from: a small Debian of this machine's release, and wheels. Both are fetched once."""

import platform
import shutil
import subprocess
import sys
import tomllib

from relay.sandbox.downloads import _cached
from tests.support.runner import ROOT

# Only what a server has anyway. The manual's steps need python3-venv, and the power cuts postgresql.
PACKAGES = (
    "linux-image-cloud-amd64",
    "initramfs-tools",
    "systemd",
    "systemd-sysv",
    "libnss-systemd",
    "dbus",
    "udev",
    "iproute2",
    "ca-certificates",
    "tzdata",
    "python3-venv",
    "postgresql",
)
EMPTY_CLUSTER = "srv/empty-cluster"

# Done here rather than in the guest, where emulation makes it many times slower.
_PREPARE = f"""
echo MODULES=list > /etc/initramfs-tools/conf.d/modules
printf 'virtio_pci\\nvirtio_blk\\nvirtio_net\\next4\\n' > /etc/initramfs-tools/modules
update-initramfs -u
install -d -o postgres -g postgres -m 700 /{EMPTY_CLUSTER}
runuser -u postgres -- /usr/lib/postgresql/*/bin/initdb --no-sync -E UTF8 --locale=C /{EMPTY_CLUSTER}
systemctl mask postgresql.service getty.target timers.target e2scrub_reap.service
rm -rf /var/lib/postgresql/* /var/cache/apt/archives/*.deb /var/lib/apt/lists/* /usr/share/doc /usr/share/locale
: > /etc/resolv.conf
"""


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, f"{command} failed:\n{done.stdout[-3000:]}{done.stderr[-3000:]}"
    return done.stdout


def system():
    """A folder with root.tar, vmlinuz and initrd.img, and the guest's version of Python in python-version."""
    release = platform.freedesktop_os_release()["VERSION_CODENAME"]
    wanted = (release, *PACKAGES, _PREPARE)
    return _cached(wanted, f"Debian {release}", lambda folder: _bootstrap(release, folder))


def _bootstrap(release, folder):
    sources = ("apt-get", "indextargets", "--no-release-info", "--format", "$(REPO_URI)")
    mirrors = run(*sources, f"Release: {release}", "Component: main").split()
    assert mirrors, f"None of this machine's apt sources has {release} main."
    root = folder / "root"
    # What debootstrap mounts goes with its namespace, even if it is interrupted.
    apart = ("unshare", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc")
    run(
        *apart,
        "debootstrap",
        "--variant=minbase",
        f"--include={','.join(PACKAGES)}",
        release,
        root,
        mirrors[0],
    )
    inside = {"env": {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin"}}
    run(*apart, "chroot", root, "sh", "-ec", _PREPARE, **inside)
    version = run(
        "chroot", root, "python3", "-c", "import sys; print(*sys.version_info[:2], sep='.')", **inside
    )
    (folder / "python-version").write_text(version.strip())
    for name in ("vmlinuz", "initrd.img"):
        shutil.copy(root / name, folder / name)
    run("tar", "--create", "--numeric-owner", "--file", folder / "root.tar", "--directory", root, ".")
    shutil.rmtree(root)


def wheels():
    """A folder with all that `pip install .` asks for, for the guest's Python, at the pinned versions."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    needed = (*project["build-system"]["requires"], *project["project"]["dependencies"])
    pins, python = ROOT / "requirements-dev.txt", (system() / "python-version").read_text()
    download = (sys.executable, "-m", "pip", "download", "--only-binary=:all:", "--python-version", python)
    return _cached(
        (python, *needed, pins.read_text()),
        "wheels",
        lambda folder: run(*download, "--constraint", pins, "--dest", folder, *needed),
    )
