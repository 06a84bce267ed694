"""Plays the outside system: checks each webhook's signature, and prints it. Usage: python receiver.py [PORT]"""

import sys
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

from standardwebhooks import Webhook, WebhookVerificationError

verifier = Webhook(Path(__file__).with_name("webhook.secret").read_text().strip())


class Receiver(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        try:
            payload = verifier.verify(body, dict(self.headers))
        except WebhookVerificationError:
            self.send_response(401)
        else:
            # A call can come twice. A real receiver would skip a webhook-id that it has already acted on.
            print(self.headers["event-type"], "for order", payload["order"], flush=True)
            self.send_response(204)
        self.end_headers()

    def log_message(self, *_):
        pass


HTTPServer(("127.0.0.1", int(sys.argv[1]) if sys.argv[1:] else 8090), Receiver).serve_forever()
