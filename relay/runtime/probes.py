"""Whether each server answers, for /readyz and relay_dependency_up."""

from collections.abc import Callable

from relay.config import Settings
from relay.errors import Unavailable
from relay.kafka.cluster import Cluster
from relay.postgres.connection import SESSION, Link
from relay.runtime import metrics

_INTERVAL = 2.0


class Probe:
    """A loop that asks one server every two seconds whether it is up."""

    def __init__(
        self, dependency: str, ask: Callable[[], None], reset: Callable[[], None] = lambda: None
    ) -> None:
        self.name, self.dependency, self.up = f"probe-{dependency}", dependency, False
        self._ask, self.close = ask, reset
        metrics.DEPENDENCY_UP.labels(dependency).set_function(lambda: self.up)

    def step(self) -> float:
        self._ask()
        self.up = True
        return _INTERVAL

    def recover(self) -> None:
        self.up = False
        self.close()


def probes(settings: Settings, cluster: Cluster) -> list[Probe]:
    link = Link(settings.database)

    def ask_database() -> None:
        if not link.conn.value(SESSION["ping"]):
            raise Unavailable("the server is a standby")

    return [Probe("database", ask_database, link.close), Probe("kafka", cluster.ping)]
