"""An HTTP server on loopback, which records the webhooks that it gets."""

import contextlib
import threading
import time
from collections import defaultdict
from dataclasses import dataclass
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass
class Request:
    path: str
    headers: Message
    body: bytes
    at: float
    status: int | None = None

    @property
    def id(self):
        return self.headers["webhook-id"]

    @property
    def aggregate(self):
        return self.headers["aggregate-id"]


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        endpoint = self.server.endpoint
        body = self.rfile.read(int(self.headers["content-length"]))
        request = Request(self.path, self.headers, body, time.monotonic())
        with endpoint.lock:
            endpoint.requests.append(request)
            endpoint.open += 1
            endpoint.most_open = max(endpoint.most_open, endpoint.open)
        answer = endpoint.answer(request)
        with endpoint.lock:
            endpoint.open -= 1
        with contextlib.suppress(ConnectionError):
            if callable(answer):
                self.close_connection = True
                return answer(self.wfile)
            request.status, headers, text = (answer, {}, b"") if isinstance(answer, int) else answer
            self.send_response(request.status)
            for name, value in {"content-length": len(text), **headers}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(text)
        return None

    def log_message(self, *_):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 256

    def handle_error(self, *_):
        pass  # a killed relay resets its connections


class Endpoint:
    """`answer(request)` returns a status, or (status, headers, body), or a function that writes to the socket."""

    def __init__(self, port=0, tls=None):
        self.answer = lambda _: 204
        self.requests, self.lock = [], threading.Lock()
        self.open = self.most_open = 0
        self._server = _Server(("127.0.0.1", port), _Handler)
        self._server.endpoint = self
        if tls:
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        self.url = f"http{'s' * bool(tls)}://127.0.0.1:{self._server.server_port}/hooks"
        threading.Thread(target=self._server.serve_forever, args=[0.02], daemon=True).start()

    def ids(self):
        return [request.id for request in self.requests]

    def accepted(self):
        """Each aggregate's ids that were answered with 2xx, in the order in which they came."""
        found = defaultdict(list)
        for request in self.requests:
            if request.status and request.status < 300:
                found[request.aggregate].append(request.id)
        return dict(found)

    def close(self):
        self._server.shutdown()
        self._server.server_close()
