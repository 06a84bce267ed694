"""One request: what is sent, and what each answer means."""

import base64
import contextlib
import socket
import ssl
import threading
import time
from email.utils import formatdate
from urllib.parse import unquote

import pytest
import standardwebhooks

from relay import Event, config
from relay.config import WebhookSettings
from relay.errors import ConfigError
from relay.inbox.outbound import webhook
from relay.inbox.outbound.endpoint import CallFailure, CallFault
from tests.support.certificates import issue
from tests.support.endpoint import Endpoint

OLD, NEW = ("whsec_" + base64.b64encode(letter * 32).decode() for letter in (b"o", b"n"))
EVENT = Event("e-1", "OrderPaid", "order", "17", b'{"total": 10.50}', {"sequence": "4", "secret": "mine"})


def hook(url, *, is_json=True, **own):
    return webhook.Webhook(WebhookSettings(url=url, **own), "sinks.s.webhook", connections=2, is_json=is_json)


def failure_of(sender, event=EVENT):
    with pytest.raises(CallFailure) as raised:
        sender.call(event)
    return raised.value


def test_the_payload_is_posted_as_it_is_and_the_conventions_own_library_accepts_it(endpoint, tmp_path):
    (tmp_path / "secret").write_bytes(f"\ufeff{OLD}\r\n".encode())
    (tmp_path / "token").write_text("Bearer from-a-file\n")
    files = {"secret_file": tmp_path / "secret", "header_files": {"Authorization": tmp_path / "token"}}
    hook(endpoint.url + "?a=1", headers={"X-Shop": 7}, **files).call(EVENT)

    [request] = endpoint.requests
    assert (request.path, request.body) == ("/hooks?a=1", b'{"total": 10.50}')
    assert standardwebhooks.Webhook(OLD).verify(request.body, dict(request.headers)) == {"total": 10.5}
    expected = {
        "webhook-id": "e-1",
        "Idempotency-Key": "e-1",
        "Content-Type": "application/json",
        "Event-Type": "OrderPaid",
        "Aggregate-Type": "order",
        "Aggregate-Id": "17",
        "Event-Sequence": "4",
        "X-Shop": "7",
        "Authorization": "Bearer from-a-file",
        "secret": None,
    }
    assert {name: request.headers[name] for name in expected} == expected


def test_a_secret_is_rotated_without_a_restart(endpoint, tmp_path, monkeypatch):
    monkeypatch.setattr(webhook, "_REREAD_INTERVAL", 0)
    (file := tmp_path / "secret").write_text(OLD)
    sender = hook(endpoint.url, secret_file=file)
    file.write_text(f"{NEW}\n{OLD}\n")
    sender.call(EVENT)
    for secret in (OLD, NEW):
        assert standardwebhooks.Webhook(secret).verify(EVENT.raw, dict(endpoint.requests[0].headers))
    file.unlink()
    assert failure_of(sender).fault is CallFault.UNAVAILABLE
    assert len(endpoint.requests) == 1


def test_event_data_stays_inside_its_header(endpoint, tmp_path):
    (tmp_path / "secret").write_text(OLD)
    odd = "a\r\nX-Admin: yes\r\n\r\n é%41\0\u2028"
    event = Event(odd, odd, odd, odd, b"{}", {"traceparent": odd, "host": "elsewhere"})
    hook(endpoint.url, secret_file=tmp_path / "secret").call(event)

    [request] = endpoint.requests
    assert "X-Admin" not in request.headers and request.headers["host"].startswith("127.0.0.1:")
    for name in (
        "webhook-id",
        "idempotency-key",
        "event-type",
        "aggregate-type",
        "aggregate-id",
        "traceparent",
    ):
        assert unquote(request.headers[name]) == odd
    assert standardwebhooks.Webhook(OLD).verify(request.body, dict(request.headers)) == {}


def test_a_tombstone_has_an_empty_body_and_bytes_are_not_called_json(endpoint):
    hook(endpoint.url, is_json=False).call(Event("gone"))
    [request] = endpoint.requests
    assert (request.body, request.headers["content-type"]) == (b"", "application/octet-stream")
    assert "webhook-signature" not in request.headers


@pytest.mark.parametrize(
    ("statuses", "fault"),
    [
        ((400, 409, 413, 415, 422), CallFault.BAD_EVENT),
        ((304, 401, 403, 404, 410), CallFault.REFUSED),
        ((408, 500, 502, 504), CallFault.FAILED),
        ((429, 503), CallFault.UNAVAILABLE),
    ],
)
def test_each_status_says_whose_fault_it_is(endpoint, statuses, fault):
    sender = hook(endpoint.url)
    for status in statuses:
        endpoint.answer = lambda _, status=status: status
        failure = failure_of(sender)
        assert failure.fault is fault and f"answered {status}" in failure.description
    assert len(endpoint.requests) == len(statuses)


@pytest.mark.parametrize("status", [301, 302, 307, 308])
def test_a_redirect_is_not_followed(endpoint, status):
    endpoint.answer = lambda _: (status, {"location": endpoint.url + "/moved"}, b"")
    assert "redirects are not followed" in failure_of(hook(endpoint.url)).description
    assert [request.path for request in endpoint.requests] == ["/hooks"]


def test_retry_after_is_seconds_or_a_date(endpoint):
    given = {"7": 7, formatdate(time.time() + 600, usegmt=True): 600, "soon": 0, "-1": 0, "9" * 30: 3600}
    for header, seconds in given.items():
        endpoint.answer = lambda _, header=header: (429, {"retry-after": header}, b"")
        assert failure_of(hook(endpoint.url)).retry_after == pytest.approx(seconds, rel=0.1)


def test_only_the_status_decides_and_a_long_answer_is_not_read(endpoint):
    sender = hook(endpoint.url)
    for answer in (
        (200, {}, b"x" * 5_000_000),
        (200, {"content-encoding": "gzip"}, b"not gzip"),
        lambda socket: socket.write(b"HTTP/1.1 200 OK\r\ncontent-length: 10\r\n\r\ncut"),
        204,
    ):
        endpoint.answer = lambda _, answer=answer: answer
        sender.call(EVENT)
    assert len(endpoint.requests) == 4


def test_an_error_quotes_the_answer_but_no_credential(endpoint):
    endpoint.answer = lambda r: (
        401,
        {},
        f"{r.path} {r.headers['authorization'][7:]} \0\x1b expired".encode(),
    )
    sender = hook(endpoint.url + "/path-is-a-secret", headers={"Authorization": "Bearer token-of-the-shop"})
    assert failure_of(sender).description.endswith('answered 401: "*** *** \\x00\x1b expired"')


def test_no_answer_may_be_the_events_fault_but_no_connection_is_not(endpoint):
    endpoint.answer = lambda _: lambda socket: None
    assert failure_of(hook(endpoint.url)).fault is CallFault.FAILED
    released = threading.Event()
    endpoint.answer = lambda _: released.wait(30) and 200
    assert failure_of(hook(endpoint.url, timeout=1)).description.endswith("did not answer in 1 s")
    released.set()
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        failure = failure_of(hook(f"http://127.0.0.1:{closed.getsockname()[1]}/"))
    assert failure.fault is CallFault.UNAVAILABLE and "refused" in failure.description


def test_the_servers_certificate_is_checked(tmp_path, monkeypatch):
    authority = issue(tmp_path, "authority")
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(*issue(tmp_path, "endpoint", authority))
    with contextlib.closing(Endpoint(tls=tls)) as endpoint:
        failure = failure_of(hook(endpoint.url))
        assert failure.fault is CallFault.UNAVAILABLE and "certificate" in failure.description
        monkeypatch.setenv("SSL_CERT_FILE", str(authority.certificate))
        hook(endpoint.url).call(EVENT)
        assert endpoint.ids() == ["e-1"]


@pytest.mark.parametrize("content", ["", "whsec_", "correct horse battery staple!"])
def test_a_file_that_is_no_secret_is_refused_without_being_shown(endpoint, tmp_path, content):
    (tmp_path / "secret").write_text(content)
    with pytest.raises(ConfigError, match=r"secret_file: .*openssl rand") as raised:
        hook(endpoint.url, secret_file=tmp_path / "secret")
    assert "horse" not in str(raised.value)


@pytest.mark.parametrize(
    ("toml", "message"),
    [
        ('webhook.url = "127.0.0.1/hunter2"', "with its scheme"),
        ('webhook.url = "http://127.0.0.1:port/hunter2"', "with its scheme"),
        ('webhook.url = "http://me:hunter2@127.0.0.1/"', "Authorization header"),
        ('webhook.url = "http://127.0.0.1/hunter2/{aggregate_id}"', "not a template"),
        (
            'webhook = { url = "http://127.0.0.1", headers = { Webhook-Id = "hunter2" } }',
            "sets Webhook-Id itself",
        ),
        ('webhook = { url = "http://127.0.0.1", headers = { A = "hunter2\\nB: 1" } }', "one line of ASCII"),
        ('webhook = { url = "http://127.0.0.1", headers = { "A:" = "hunter2" } }', "not a header's name"),
        ('webhook.url = "http://127.0.0.1"\ncall = "a:b"', "has call and webhook"),
        ('python = "a:b"\nconcurrency = 4', "only for `call` and `webhook`"),
    ],
)
def test_settings_that_cannot_work_are_refused(tmp_path, toml, message):
    (tmp_path / "relay.toml").write_text(f"[sinks.s]\n{toml}")
    with pytest.raises(ConfigError, match=message) as raised:
        config.load(tmp_path / "relay.toml", environment={})
    assert "hunter2" not in str(raised.value)
