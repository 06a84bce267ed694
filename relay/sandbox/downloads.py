"""Programs from conda-forge and jars from Maven Central, fetched once into a cache."""

import asyncio
import fcntl
import functools
import hashlib
import os
import re
import shutil
import ssl
import struct
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

import platformdirs
from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from relay.sandbox.process import SandboxError, Workspace

OLDEST_JAVA = 17
JAVA_AND_MAVEN = ("openjdk=21", "maven=3")
PLUGIN = "org.apache.maven.plugins:maven-dependency-plugin:3.8.1"
POM = """<project>
  <modelVersion>4.0.0</modelVersion>
  <groupId>sandbox</groupId><artifactId>sandbox</artifactId><version>0</version>
  <dependencies>{}</dependencies>
</project>
"""
DEPENDENCY = "<dependency><groupId>{}</groupId><artifactId>{}</artifactId><version>{}</version></dependency>"

console = Console(stderr=True, markup=False, highlight=False)


def cache_folder() -> Path:
    if chosen := os.environ.get("RELAY_SANDBOX_CACHE"):
        return Path(chosen).absolute()
    # Root's PostgreSQL runs as an unprivileged user, who cannot enter root's home.
    if os.geteuid() == 0:
        return platformdirs.site_cache_path("outbox-relay")
    return platformdirs.user_cache_path("outbox-relay")


def _cached(wanted: tuple[str, ...], label: str, fill: Callable[[Path], None]) -> Path:
    """Returns a folder of the cache, which `fill` fills the first time.

    It is filled in place, because conda's programs embed their path. A .complete file shows that it was finished.
    """
    digest = hashlib.sha256(" ".join(wanted).encode()).hexdigest()[:8]
    folder = cache_folder() / f"{re.sub(r'[^A-Za-z0-9.]+', '-', label)}-{digest}"
    complete = folder / ".complete"
    if complete.exists():
        return folder
    umask = os.umask(0o022)
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with open(f"{folder}.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not complete.exists():
                console.print(f"Downloading {label} into {folder.parent} (first time only)", soft_wrap=True)
                shutil.rmtree(folder, ignore_errors=True)
                folder.mkdir()
                fill(folder)
                complete.touch()
    except OSError as error:
        raise SandboxError(
            f"Could not fill the cache: {error}. RELAY_SANDBOX_CACHE chooses another folder."
        ) from error
    finally:
        os.umask(umask)
    return folder


def conda_package(*specs: str) -> Path:
    """The prefix that holds these conda-forge packages, such as "postgresql=16"; programs are in bin/."""

    async def install(prefix: Path) -> None:
        import rattler  # Slow to load, and needed only on the first run.

        gateway = rattler.Gateway(cache_dir=prefix.parent / "conda-index", show_progress=console.is_terminal)
        try:
            records = await rattler.solve(
                ["conda-forge"], specs, gateway=gateway, virtual_packages=rattler.VirtualPackage.detect()
            )
            await rattler.install(
                records, prefix, cache_dir=prefix.parent / "conda-packages", show_progress=console.is_terminal
            )
        except Exception as error:  # rattler's errors share no base class.
            raise SandboxError(f"Could not get {', '.join(specs)} from conda-forge: {error}") from error

    return _cached(specs, " and ".join(specs).replace("=", " "), lambda prefix: asyncio.run(install(prefix)))


@functools.cache
def java_home() -> Path:
    candidates = [shutil.which("java")]
    if home := os.environ.get("JAVA_HOME"):
        candidates.insert(0, shutil.which("java", path=Path(home, "bin")))
    for java in filter(None, candidates):
        asked = subprocess.run(
            [java, "-XshowSettings:properties", "-version"], capture_output=True, text=True
        )
        found = dict(re.findall(r"(java\.home|java\.specification\.version) = (.+)", asked.stderr))
        if float(found.get("java.specification.version", 0)) >= OLDEST_JAVA:
            return Path(found["java.home"])
    return conda_package(*JAVA_AND_MAVEN) / "lib" / "jvm"


def _machine_trust_options(store: Path) -> str:
    """JVM options that make a downloaded Java trust the machine's certificate authorities.

    Without them it fails behind a company's proxy or mirror. The JKS file is written directly, because keytool
    would need one run for each certificate.
    """
    authorities = ssl.create_default_context().get_ca_certs(binary_form=True)
    if not authorities:
        return ""
    content = struct.pack(">III", 0xFEEDFEED, 2, len(authorities))
    for number, certificate in enumerate(authorities):
        content += struct.pack(">IH6sQH5sI", 2, 6, b"%06d" % number, 0, 5, b"X.509", len(certificate))
        content += certificate
    store.write_bytes(content)  # Opened without a password, it needs no closing digest.
    return f"-Djavax.net.ssl.trustStore={store.name} -Djavax.net.ssl.trustStoreType=JKS"


def maven_artifacts(*coordinates: str) -> Path:
    """The folder of jars that holds these "group:artifact:version" and all they need at run time."""
    dependencies = "".join(DEPENDENCY.format(*each.split(":")) for each in coordinates)
    fill = functools.partial(
        _run_maven, dependencies, ["-DincludeScope=runtime", f"{PLUGIN}:copy-dependencies"]
    )
    return _cached(coordinates, " ".join(coordinates[0].split(":")[1:]), fill)


def maven_archive(coordinates: str) -> Path:
    """The folder in which one "group:artifact:version:type:classifier" is unpacked."""
    fill = functools.partial(_run_maven, "", [f"-Dartifact={coordinates}", f"{PLUGIN}:unpack"])
    return _cached((coordinates,), " ".join(coordinates.split(":")[1:3]), fill)


def _run_maven(dependencies: str, arguments: list[str], folder: Path) -> None:
    env = {**os.environ, "JAVA_HOME": str(java_home())}
    maven = shutil.which("mvn") or conda_package(*JAVA_AND_MAVEN) / "bin" / "mvn"
    columns = SpinnerColumn(), TextColumn("{task.completed} files fetched"), TimeElapsedColumn()
    with (
        Workspace() as workspace,
        Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress,
    ):
        if java_home().is_relative_to(cache_folder()):
            trust = _machine_trust_options(workspace.path / "authorities.jks")
            env["MAVEN_OPTS"] = f"{trust} {env.get('MAVEN_OPTS', '')}"
        workspace.write("pom.xml", POM.format(dependencies))
        process = workspace.start(
            "Maven", [maven, "--batch-mode", f"-DoutputDirectory={folder}", *arguments], env=env
        )
        task = progress.add_task("", total=None)
        while process.returncode is None:
            progress.update(task, completed=process.log.read_bytes().count(b"Downloaded from"))
            time.sleep(0.2)
        process.check_success()
