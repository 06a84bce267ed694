"""A real schema registry on loopback: Apicurio's, which keeps its schemas in memory and has Confluent's API."""

import http.client
from contextlib import closing

from relay.sandbox.downloads import java_home, maven_archive
from relay.sandbox.kafka import QUICK_START_JVM
from relay.sandbox.process import LOOPBACK, Server, Workspace, free_port

ARCHIVE = "io.apicurio:apicurio-registry-app:2.3.1.Final:tar.gz:all"
_API = "/apis/ccompat/v6"


class SchemaRegistry(Server):
    """`url` is what `registry.url` takes."""

    def __init__(self) -> None:
        self.port, self.workspace = free_port(), Workspace()
        self.url = f"http://{LOOPBACK}:{self.port}{_API}"

    def start(self) -> None:
        [jar] = maven_archive(ARCHIVE).glob("*-runner.jar")
        options = [f"-Dquarkus.http.host={LOOPBACK}", f"-Dquarkus.http.port={self.port}", "-XX:-UsePerfData"]
        options.append(f"-Djava.io.tmpdir={self.workspace.path}")
        command = [str(java_home() / "bin" / "java"), *QUICK_START_JVM, *options, "-jar", str(jar)]
        self.process = self.workspace.start("registry", command)
        self.process.wait_ready(self._answers)

    def _answers(self) -> bool:
        try:
            with closing(http.client.HTTPConnection(LOOPBACK, self.port, timeout=30)) as connection:
                connection.request("GET", f"{_API}/subjects")
                return connection.getresponse().status == http.client.OK
        except OSError:
            return False
