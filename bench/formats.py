"""Avro through a schema registry, against the same events as JSON, in the publisher and in the sink."""

import statistics
from collections import defaultdict

from bench import contenders, sinks
from bench.lab import PAYLOAD, second_half
from relay.sandbox import SchemaRegistry
from tests.support.registry import RegistryUser, avro_record

_STATUS = {
    "type": "enum",
    "name": "Status",
    "symbols": ["CREATED", "PAID", "PREPARING", "SHIPPED", "DELIVERED"],
}
SCHEMA = avro_record(
    status=_STATUS,
    eventTime={"type": "long", "logicalType": "timestamp-millis"},
    total={"type": "bytes", "logicalType": "decimal", "precision": 12, "scale": 2},
    **dict.fromkeys(("orderId", "currency", "customerId", "paymentId", "shipmentId"), "string"),
)
# A decimal takes no float's stray digits.
EXACT_PAYLOAD = PAYLOAD.replace("100.0::real", "100.0")
FORMATS = {"JSON": ("plain", "json"), "Avro": ("registry", "registry")}


def _publish(lab, backlog, topic, events, outbox_format, registry):
    settings = registry.settings | {"outbox": {"topic": topic, "format": outbox_format}}
    with lab.database(backlog) as database:
        lab.checkpoint()
        process = lab.relay.start("publish", database=database, settings=settings)
        [rate] = second_half(lab.visible_events(topic).count, events, process)
        assert process.stop() == 0, process.describe()
    return rate


def avro(lab, report):
    events, rates = lab.events // 2, defaultdict(list)
    with SchemaRegistry() as server, lab.backlog(events, payload=EXACT_PAYLOAD) as backlog:
        registry = RegistryUser(server.url)
        for name in contenders.in_turns(list(FORMATS), lab.runs):
            outbox_format, sink_format = FORMATS[name]
            with lab.topic() as topic, lab.database() as target:
                registry.register(f"{topic}-value", SCHEMA)
                rates["Publisher", name].append(
                    _publish(lab, backlog, topic, events, outbox_format, registry)
                )
                figures = sinks.run_sink(lab, target, topic, events, registry.settings, format=sink_format)
                rates["Sink", name].append(figures["rate"])
            lab.say(
                f"{name}: publisher {rates['Publisher', name][-1]:,.0f}, sink {figures['rate']:,.0f} events/s"
            )
    for side in ("Publisher", "Sink"):
        medians = (statistics.median(rates[side, name]) for name in ("Avro", "JSON"))
        report.ratio(f"{side} with Avro against JSON", *medians, "events/s", at_least=0.5)
