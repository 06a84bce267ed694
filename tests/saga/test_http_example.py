import http.client
import json
import os
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest

from relay.sandbox import Workspace
from tests.support.runner import ROOT
from tests.support.waiting import wait_until

EXAMPLE = ROOT / "examples" / "idempotent_http"
LAMP = {"item": "lamp", "quantity": 2}
BLOCKED = (
    "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND wait_event = 'relation'"
)


class Service:
    def __init__(self, workspace, database, name):
        out = workspace.path / f"{name}.out"
        env = os.environ | {"RELAY_DATABASE_URL": database.url}
        self.process = workspace.start(
            name, [sys.executable, EXAMPLE / "service.py", "0"], env=env, stdout=out
        )
        self.port = int(wait_until(lambda: re.search(r":(\d+)\n", out.read_text()))[1])

    def post(self, key, order=LAMP):
        client = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        try:
            client.request("POST", "/orders", json.dumps(order), {"Idempotency-Key": key} if key else {})
            response = client.getresponse()
            return response.status, json.load(response), response.getheader("Idempotent-Replayed")
        finally:
            client.close()


@pytest.fixture
def start(database):
    database.execute((EXAMPLE / "schema.sql").read_text())
    with Workspace() as workspace:
        yield lambda name="service": Service(workspace, database, name)


def written(database):
    return [database.value(f"SELECT count(*) FROM {table}") for table in ("web_orders", "outbox")]


def test_fifty_concurrent_copies_make_one_order_and_one_event(database, start):
    service, together = start(), Barrier(50)

    def send(_):
        together.wait()
        return service.post("key-1")

    with ThreadPoolExecutor(50) as pool:
        answers = list(pool.map(send, range(50)))
    created = (201, {"orderId": 1, **LAMP})
    assert answers.count((*created, None)) == 1
    assert all(answer[:2] == created or answer[0] == 409 for answer in answers)
    assert service.post("key-1") == (*created, "true")
    assert service.post("key-1", LAMP | {"quantity": 3})[0] == 422
    assert [service.post(None)[0], service.post("k" * 256)[0], service.post("key-2", [])[0]] == [400] * 3
    assert written(database) == [1, 1]


def test_a_service_killed_in_mid_request_leaves_the_key_free(database, start):
    doomed, survivor = start("doomed"), start("survivor")
    with ThreadPoolExecutor(1) as pool, database.connect() as blocker:
        blocker.execute("LOCK TABLE outbox")  # stops the request after its order, before its event
        first = pool.submit(doomed.post, "key-1")
        wait_until(lambda: database.value(BLOCKED))
        assert survivor.post("key-1")[0] == 409
        doomed.process.kill()
        assert isinstance(first.exception(), ConnectionError)
    status, _, replayed = wait_until(lambda: (answer := survivor.post("key-1"))[0] != 409 and answer)
    assert (status, replayed) == (201, None)
    assert written(database) == [1, 1]

    database.execute("ALTER TABLE outbox RENAME TO gone")
    assert survivor.post("key-2")[0] == 503
    database.execute("ALTER TABLE gone RENAME TO outbox")
    assert survivor.post("key-2")[0] == 201
    assert written(database) == [2, 2]
