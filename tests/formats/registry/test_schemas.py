"""The process's schema cache: when it asks the registry, and what a failure leaves behind."""

import contextlib
import gc

import pytest
from confluent_kafka.schema_registry import SchemaRegistryClient

from relay.config import RegistrySettings
from relay.errors import RegistryUnavailable
from relay.formats import SchemaNeeded
from relay.formats.registry import schemas as cache
from relay.formats.registry.schemas import Schemas, Subject
from tests.outbox.rig import Rig, insert
from tests.support.proxy import Proxy
from tests.support.registry import avro_record
from tests.support.topics import unique_name

pytestmark = pytest.mark.xdist_group("registry")


@pytest.fixture
def cached(registry, monkeypatch):
    """A cache, and a subject that it has fetched."""
    monkeypatch.setattr(cache, "_CONFIRMED_FOR", 3600)
    schemas, subject = Schemas(RegistrySettings(url=registry.url)), Subject(unique_name())
    registry.register(subject.name, avro_record(n="int"))
    schemas.fetch(subject)
    return schemas, subject


def misfit(schemas, subject):
    with pytest.raises(SchemaNeeded) as needed:
        schemas.confirm_latest(subject, schemas.get(subject))
    return needed.value


def test_a_batchs_misfits_cost_one_request(cached, monkeypatch):
    schemas, subject = cached
    requests, codec = [], schemas._client.codec
    monkeypatch.setattr(schemas._client, "codec", lambda request: requests.append(request) or codec(request))
    for needed in [misfit(schemas, subject) for _ in range(3)]:
        needed.fetch()
    schemas.confirm_latest(subject, schemas.get(subject))
    assert requests == [subject]


def test_a_misfit_can_be_parked_while_another_subject_fails(cached, monkeypatch):
    schemas, subject = cached
    monkeypatch.setattr(cache, "_REFUSAL_MAX_AGE", 0)
    codec = schemas._client.codec

    def refuse_the_other(request):
        if request != subject:
            raise RegistryUnavailable("HTTP status 403")
        return codec(request)

    monkeypatch.setattr(schemas._client, "codec", refuse_the_other)
    with pytest.raises(SchemaNeeded):
        schemas.get(Subject("other"))
    for fails in (schemas.refresh, lambda: misfit(schemas, subject).fetch(), schemas.refresh):
        with pytest.raises(RegistryUnavailable):
            fails()
    schemas.confirm_latest(subject, schemas.get(subject))


def test_an_outage_leaves_no_clients_behind(registry_server, no_automatic_collection):
    def clients_after(failures):
        for _ in range(failures):
            with contextlib.suppress(SchemaNeeded):
                schemas.get(1)
            with pytest.raises(RegistryUnavailable):
                schemas.refresh()
        return sum(type(each) is SchemaRegistryClient for each in gc.get_objects())

    with Proxy(registry_server.port) as dead:
        dead.cut()
        schemas = Schemas(RegistrySettings(url=f"http://127.0.0.1:{dead.port}"))
        assert clients_after(2) >= clients_after(6)


def test_misfits_are_retried_although_their_subjects_cannot_be_confirmed_together(
    registry, database, brokers, topics, monkeypatch
):
    for topic in (topics.create(), topics.create()):
        registry.register(f"{topic}-value", avro_record(n="int"))
        insert(database, "one lane", topic, topic=topic)
    attempts, fetch = "SELECT attempts FROM relay.outbox_holds", Schemas.fetch
    with contextlib.closing(Rig(database, brokers, **registry.settings, format="registry")) as rig:
        rig.run_until(lambda: database.column(attempts) == [1, 1])

        def slow_fetch(schemas, request):
            """Whatever was confirmed before has expired by its end."""
            schemas._confirmed.clear()
            fetch(schemas, request)

        monkeypatch.setattr(Schemas, "fetch", slow_fetch)
        cache.schemas_of(rig.settings.registry)._confirmed.clear()
        database.execute("UPDATE relay.outbox_holds SET retry_at = now()")
        rig.run_until(lambda: database.column(attempts) == [2, 2])
