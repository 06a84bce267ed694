"""POST /orders, which is safe to send twice. Run it as: python service.py [PORT]

It needs RELAY_DATABASE_URL, `relay migrate` and schema.sql. docs/idempotency.md walks through it.
"""

import json
import os
import sys
import threading
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import psycopg

import relay
from relay.idempotency import KeyInUse, KeyReused, once

LONGEST_BODY = 64 * 1024
LONGEST_KEY = 255
CONNECTIONS = threading.Semaphore(10)  # a real service has a pool


def create_order(conn, item, quantity):
    insert = "INSERT INTO web_orders (item, quantity) VALUES (%s, %s) RETURNING id"
    [(order_id,)] = conn.execute(insert, [item, quantity])
    order = {"orderId": order_id, "item": item, "quantity": quantity}
    relay.emit(conn, "order", order_id, "OrderPlaced", order)
    return {"status": HTTPStatus.CREATED, "body": order}


class Orders(BaseHTTPRequestHandler):
    timeout = 30

    def do_POST(self):
        order = self.read_order()
        key = self.headers.get("Idempotency-Key", "").strip('"')
        if self.path != "/orders":
            return self.refuse(HTTPStatus.NOT_FOUND, "There is only POST /orders.")
        if not (0 < len(key) <= LONGEST_KEY and key.isprintable()):
            return self.refuse(HTTPStatus.BAD_REQUEST, "Send an Idempotency-Key of 1 to 255 characters.")
        if order is None:
            return self.refuse(HTTPStatus.BAD_REQUEST, 'Send JSON such as {"item": "lamp", "quantity": 2}.')
        # Put the authenticated caller in the scope too, or one caller could fetch another's response.
        scope = "POST /orders"
        try:
            with CONNECTIONS, psycopg.connect(os.environ["RELAY_DATABASE_URL"]) as conn:
                response, repeated = once(conn, scope, key, order, lambda: create_order(conn, **order))
        except KeyInUse as error:
            return self.refuse(HTTPStatus.CONFLICT, str(error), {"Retry-After": "1"})
        except KeyReused as error:
            return self.refuse(HTTPStatus.UNPROCESSABLE_ENTITY, str(error))
        except psycopg.Error as error:
            self.log_error("database error %s", error.sqlstate or type(error).__name__)
            return self.refuse(HTTPStatus.SERVICE_UNAVAILABLE, "Send it again with the same key.")
        headers = {"Idempotent-Replayed": "true"} if repeated else {}
        return self.answer(response["status"], response["body"], headers)

    def read_order(self):
        try:
            length = int(self.headers.get("Content-Length", ""))
            body = json.loads(self.rfile.read(length)) if 0 < length <= LONGEST_BODY else None
        except (ValueError, RecursionError):
            return None
        match body:
            case {"item": str(item), "quantity": int(quantity)} if (
                item.isprintable() and 0 < quantity < 10_000
            ):
                return {"item": item, "quantity": int(quantity)}
        return None

    def refuse(self, status, why, headers=None):
        self.answer(status, {"error": why}, headers or {})

    def answer(self, status, body, headers):
        content = json.dumps(body).encode() + b"\n"
        self.send_response(status)
        for name, value in {
            "Content-Type": "application/json",
            "Content-Length": len(content),
            **headers,
        }.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)


class Server(ThreadingHTTPServer):
    request_queue_size = 128


if __name__ == "__main__":
    with Server(("127.0.0.1", int(sys.argv[1]) if sys.argv[1:] else 8080), Orders) as server:
        print(f"Listening on http://127.0.0.1:{server.server_port}", flush=True)
        server.serve_forever()
