"""The `webhook` handler: a POST of each event's payload, signed by the Standard Webhooks convention."""

import base64
import hmac
import logging
import string
import time
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

import urllib3
from urllib3 import exceptions

from relay.config import WebhookSettings, read_secret
from relay.config.webhook import header_problem
from relay.errors import BadEvent, ConfigError, secrets
from relay.errors.text import describe
from relay.event import TRACE_HEADERS, Event
from relay.inbox.outbound.endpoint import CallFailure, CallFault

_FAULTS = {
    **dict.fromkeys(range(500, 600), CallFault.FAILED),
    408: CallFault.FAILED,
    **dict.fromkeys((429, 503), CallFault.UNAVAILABLE),
    **dict.fromkeys((400, 409, 413, 415, 422), CallFault.BAD_EVENT),
}
_LONGEST_RETRY_AFTER = 3600.0
# A longer answer is not read to its end, and costs its connection.
_ANSWER_BYTES = 64 * 1024
_QUOTED_CHARACTERS = 300
_SHORTEST_SECRET = 8
_REREAD_INTERVAL = 1.0
_UNESCAPED = string.punctuation.replace("%", "")


class _Credentials(NamedTuple):
    """What the settings' files held when they were last read."""

    keys: list[bytes]
    headers: dict[str, str]
    read_at: float


class Webhook:
    """Posts events to the one URL in its settings. Raises ConfigError if a file of theirs cannot be used."""

    may_crash = False

    def __init__(self, settings: WebhookSettings, setting: str, *, connections: int, is_json: bool) -> None:
        self._settings, self._setting = settings, setting
        url = urllib3.util.parse_url(settings.url.get_secret_value())
        # A path can be a credential, so errors name only the host, and the client's own log lines are dropped.
        self._host, self._target = url.netloc, url.request_uri
        _remember(url.query or "", self._target)
        for logger in ("urllib3.connectionpool", "urllib3.connection"):
            logging.getLogger(logger).setLevel(logging.ERROR)
        self._pool = urllib3.connection_from_url(url.url, maxsize=connections, timeout=settings.timeout)
        self._fixed = {
            "user-agent": f"outbox-relay/{version('outbox-relay')}",
            "content-type": "application/json" if is_json else "application/octet-stream",
        }
        self._credentials = self._read_files()
        # The client times each read, so only an answer that trickles in takes longer than this.
        self.timeout = settings.timeout + 0.5
        self.too_slow = f"the webhook at {self._host} did not answer in {settings.timeout:g} s"

    def call(self, event: Event) -> None:
        body = event.raw or b""
        try:
            response = self._pool.urlopen(
                "POST",
                self._target,
                body,
                self._headers(event, body),
                retries=False,
                redirect=False,
                preload_content=False,
                decode_content=False,
            )
        except ConfigError as error:
            raise CallFailure(CallFault.UNAVAILABLE, describe(error)) from None
        except (exceptions.ConnectTimeoutError, exceptions.SSLError) as error:
            why = f"the webhook at {self._host} cannot be reached: {describe(error.__cause__ or error)}"
            raise CallFailure(CallFault.UNAVAILABLE, why) from None
        except exceptions.ReadTimeoutError:
            raise CallFailure(CallFault.FAILED, self.too_slow) from None
        except exceptions.HTTPError as error:
            why = f"the webhook at {self._host} gave no answer"
            raise CallFailure(CallFault.FAILED, f"{why}: {describe(error.__cause__ or error)}", why) from None
        answer = _start_of(response)
        if not 200 <= response.status < 300:
            raise self._failure(response, answer)

    def _headers(self, event: Event, body: bytes) -> dict[str, str]:
        if time.monotonic() - self._credentials.read_at > _REREAD_INTERVAL:
            self._credentials = self._read_files()
        keys, configured, _ = self._credentials
        described = {
            "webhook-id": event.id,
            "idempotency-key": event.id,
            "webhook-timestamp": int(time.time()),
            "event-type": event.type,
            "event-sequence": event.sequence,
            "aggregate-type": event.aggregate_type,
            "aggregate-id": event.aggregate_id,
            **{name: event.headers.get(name) for name in TRACE_HEADERS},
        }
        # Percent-encoding leaves only visible ASCII, so an event's text cannot end its header.
        own = {
            name: quote(str(value), _UNESCAPED, errors="backslashreplace")
            for name, value in described.items()
            if value is not None
        }
        if keys:
            signed = f"{own['webhook-id']}.{own['webhook-timestamp']}.".encode() + body
            signatures = (base64.b64encode(hmac.digest(key, signed, "sha256")).decode() for key in keys)
            own["webhook-signature"] = " ".join(f"v1,{signature}" for signature in signatures)
        return self._fixed | configured | own

    def _failure(self, response: urllib3.BaseHTTPResponse, answer: bytes) -> CallFailure:
        signature = f"the webhook at {self._host} answered {response.status}"
        why = signature + (", and redirects are not followed" if 300 <= response.status < 400 else "")
        if text := secrets.redact(answer.decode(errors="replace")).strip():
            why += f': "{text[:_QUOTED_CHARACTERS]}"'  # the log leaves out what is in quotes
        retry_after = 0.0
        with suppress(exceptions.InvalidHeader, ValueError, OverflowError):
            retry_after = min(urllib3.Retry().get_retry_after(response) or 0, _LONGEST_RETRY_AFTER)
        fault = _FAULTS.get(response.status, CallFault.REFUSED)
        return CallFailure(fault, describe(BadEvent(why)), signature, retry_after=retry_after)

    def _read_files(self) -> _Credentials:
        settings, headers = self._settings, dict(self._settings.headers)
        for name, file in settings.header_files.items():
            setting = f"{self._setting}.header_files.{name}"
            headers[name] = read_secret(file, setting)
            if problem := header_problem(name, headers[name]):
                raise ConfigError(f"{file}: {problem}.", setting=setting)
        for value in headers.values():  # an answer may quote the request's credentials
            _remember(value, value.rpartition(" ")[2])
        keys = self._signing_keys(settings.secret_file) if settings.secret_file else []
        return _Credentials(keys, {name.lower(): value for name, value in headers.items()}, time.monotonic())

    def _signing_keys(self, file: Path) -> list[bytes]:
        """One for each secret in the file, which has two while they are rotated."""
        setting = f"{self._setting}.secret_file"
        encoded = [word.removeprefix("whsec_").rstrip("=") for word in read_secret(file, setting).split()]
        _remember(*encoded)
        with suppress(ValueError):
            keys = [base64.b64decode(text + "=" * (-len(text) % 4), validate=True) for text in encoded]
            if keys and all(keys):
                return keys
        raise ConfigError(
            f"{file} does not hold a signing secret, which is whsec_ and then Base64.",
            setting=setting,
            fix="Use the receiver's, or make one: echo whsec_$(openssl rand -base64 32)",
        )


def _start_of(response: urllib3.BaseHTTPResponse) -> bytes:
    """The status alone decides, so a body that cannot be read is no failure."""
    answer = b""
    with suppress(exceptions.HTTPError):
        answer = response.read(_ANSWER_BYTES, decode_content=False)
    if not response.closed:
        response.close()
    response.release_conn()
    return answer


def _remember(*values: str) -> None:
    for value in values:
        if len(value) >= _SHORTEST_SECRET:
            secrets.remember(value)
