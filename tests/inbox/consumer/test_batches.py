"""A batch is bounded in records, bytes and time, and so is what a sink keeps in memory."""

from pathlib import Path

from tests.support.waiting import wait_until


def batch_sizes(scene, prefix):
    query = "SELECT count(*) FROM effects WHERE aggregate LIKE %s GROUP BY batch::text"
    return scene.database.column(query, [f"{prefix}%"])


def test_records_and_bytes(scene):
    scene.send(300, prefix="small")
    scene.send(60, prefix="large", payload={"text": "x" * 10_000})
    scene.send(1, prefix="huge", payload={"text": "x" * 200_000})

    scene.drain(batch_size=25, batch_bytes="45kB")

    scene.assert_once_in_order()
    assert 1 < max(batch_sizes(scene, "")) <= 25
    assert 1 < max(batch_sizes(scene, "large")) <= 5


def test_a_slow_handler_gets_half_of_the_poll_interval(scene):
    scene.send(20, payload={"sleep": 0.2})

    sink = scene.drain(batch_time="1h", properties={"max.poll.interval.ms": 3000})

    scene.assert_once_in_order()
    assert max(batch_sizes(scene, "")) <= 8  # 1.5 s
    assert not sink.logs("lost")


def test_a_slow_handler_does_not_draw_a_backlog_of_large_records_into_memory(scene):
    def peak_megabytes():
        status = dict(line.split(":") for line in Path(f"/proc/{sink.pid}/status").read_text().splitlines())
        return int(status["VmHWM"].split()[0]) / 1024

    sink = scene.start(batch_time="1ms")
    scene.send(3)
    scene.wait_caught_up()
    idle = peak_megabytes()

    sink.freeze()
    scene.send(1500, payload={"text": "x" * 175_000, "sleep": 0.02})  # 250 MiB
    sink.thaw()
    wait_until(lambda: scene.count() > 100)

    assert peak_megabytes() - idle < 120
