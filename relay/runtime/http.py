"""Serves /metrics, /healthz and /readyz from memory, without asking PostgreSQL or Kafka."""

import socket
import sys
import threading
from collections.abc import Callable
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from socketserver import TCPServer

import structlog
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from relay.config import Settings
from relay.errors import ConfigError

log = structlog.get_logger()

# A check returns what is wrong, if anything.
Check = Callable[[], list[str]]


def serve(settings: Settings, *, health: Check, readiness: Check) -> None:
    listen = settings.http.listen
    if listen == "off":
        return
    host, _, port = listen.rpartition(":")
    checks = {"/healthz": health, "/readyz": readiness}

    class RequestHandler(BaseHTTPRequestHandler):
        """Answers the three routes."""

        timeout = 10

        def do_GET(self) -> None:
            path = self.path.partition("?")[0]
            if path == "/metrics":
                self._answer(HTTPStatus.OK, generate_latest(), CONTENT_TYPE_PLAIN_0_0_4)
            elif path not in checks:
                self._answer(HTTPStatus.NOT_FOUND, b"Try /metrics, /healthz or /readyz.\n")
            elif problems := checks[path]():
                self._answer(
                    HTTPStatus.SERVICE_UNAVAILABLE, "".join(f"{line}\n" for line in problems).encode()
                )
            else:
                self._answer(HTTPStatus.OK, b"ok\n")

        def _answer(
            self, status: HTTPStatus, body: bytes, content_type: str = "text/plain; charset=utf-8"
        ) -> None:
            self.send_response(status)
            self.send_header("Content-Type", content_type)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, format: str, *args: object) -> None:
            pass

    class Server(ThreadingHTTPServer):
        """Listens on IPv4 or IPv6, as the address says."""

        address_family = socket.AF_INET6 if host.startswith("[") else socket.AF_INET
        server_bind = TCPServer.server_bind  # HTTPServer's own waits for a reverse lookup

        def handle_error(self, request: object, client_address: object) -> None:
            # A load balancer's check hangs up unasked. The default prints a traceback among the JSON lines.
            if not isinstance(sys.exception(), OSError):
                log.error("http_failed", exc_info=True)

    try:
        server = Server((host.strip("[]"), int(port)), RequestHandler)
    except (OSError, OverflowError, TypeError) as error:  # the last two: an impossible port or host
        if "listen" in settings.http.model_fields_set:
            raise ConfigError(
                f"cannot listen on {listen} ({error}).",
                setting="http.listen",
                fix='Choose another port, or "off".',
            ) from None
        log.warning("http_off", listen=listen, error=str(error), fix="set RELAY_HTTP_LISTEN to a free port")
        return
    threading.Thread(target=server.serve_forever, args=(60,), name="http", daemon=True).start()
    log.info("listening", address=f"{host}:{server.server_address[1]}")
