"""A webhook sink against an endpoint that takes 50 ms."""

import asyncio
import multiprocessing
import re

from bench.lab import second_half
from bench.report import medians
from bench.sinks import publish
from relay.sandbox import free_port
from tests.support.topics import unique_name

CALLS = 10_000
ENDPOINT_SECONDS = 0.05


def _serve(port):
    """Costs little processor time, which it shares with the relay."""

    async def answer(reader, writer):
        while not reader.at_eof():
            try:
                head = await reader.readuntil(b"\r\n\r\n")
            except asyncio.IncompleteReadError:
                break
            await reader.readexactly(int(re.search(rb"(?i)content-length: (\d+)", head)[1]))
            await asyncio.sleep(ENDPOINT_SECONDS)
            writer.write(b"HTTP/1.1 204 No Content\r\n\r\n")

    async def main():
        await (await asyncio.start_server(answer, "127.0.0.1", port, backlog=256)).serve_forever()

    asyncio.run(main())


def _rate(lab, topic, webhook, **own):
    name = unique_name("bench")
    with lab.database() as database, database.connect(autocommit=True) as conn:
        settings = {"sinks": {name: {"topics": [topic], "webhook": webhook, **own}}}
        sink = lab.relay.start("sink", name, database=database, settings=settings)
        [rate] = second_half(
            lambda: conn.execute("SELECT count(*) FROM inbox_events").fetchone()[0], CALLS, sink
        )
        sink.stop()
    return rate


def webhooks(lab, report):
    port = free_port()
    endpoint = multiprocessing.get_context("fork").Process(target=_serve, args=[port], daemon=True)
    endpoint.start()
    secret = lab.relay.workspace.write("secret", "whsec_" + "A" * 44)
    webhook = {"url": f"http://127.0.0.1:{port}/", "secret_file": secret}
    cases = {"the default concurrency": {}, "concurrency = 64": {"concurrency": 64}}
    try:
        with lab.topic() as topic:
            publish(lab, topic, CALLS)
            runs = [
                {case: _rate(lab, topic, webhook, **own) for case, own in cases.items()}
                for _ in range(lab.runs)
            ]
    finally:
        endpoint.kill()
    for case, rate in medians(runs).items():
        report.floor(f"Webhooks to an endpoint that takes 50 ms, with {case}", rate, 500, "calls/s")
