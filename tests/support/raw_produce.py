"""Speaks Kafka's protocol by hand, to store a record that no client library would send."""

import socket
import struct
import time


def _varint(number):
    number, encoded = number << 1, bytearray()
    while number > 0x7F:
        encoded.append(number & 0x7F | 0x80)
        number >>= 7
    return bytes([*encoded, number])


def _sized(content):
    return _varint(len(content)) + content


def _crc32c(content):
    crc = 0xFFFFFFFF
    for byte in content:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ (0x82F63B78 if crc & 1 else 0)
    return crc ^ 0xFFFFFFFF


def produce_raw(broker, topic, key, value, headers):
    """To partition 0, with version 3 of Produce. Header names are bytes. Returns the timestamp."""
    fields = b"".join(_sized(name) + _sized(content) for name, content in headers)
    record = _sized(bytes(3) + _sized(key) + _sized(value) + _varint(len(headers)) + fields)
    now = int(time.time() * 1000)
    checked = struct.pack(">hiqqqhii", 0, 0, now, now, -1, -1, -1, 1) + record
    batch = struct.pack(">qiibI", 0, len(checked) + 9, -1, 2, _crc32c(checked)) + checked
    request = struct.pack(">hhih", 0, 3, 1, 0) + struct.pack(">hhiih", -1, -1, 60_000, 1, len(topic))
    request += topic.encode() + struct.pack(">iii", 1, 0, len(batch)) + batch
    host, port = broker.split(":")
    with socket.create_connection((host, int(port)), 60) as conn, conn.makefile("rb") as answers:
        conn.sendall(struct.pack(">i", len(request)) + request)
        answer = answers.read(struct.unpack(">i", answers.read(4))[0])
    assert struct.unpack_from(">h", answer, 18 + len(topic)) == (0,)
    return now
