import contextlib
import socket
import threading

from relay.sandbox import free_port


class Proxy:
    """Forwards loopback `port` to loopback `target`, which may be changed for later links."""

    def __init__(self, target):
        self.target = target
        self.port = free_port()
        self._listener = socket.create_server(("127.0.0.1", self.port))
        self._listener.settimeout(0.2)
        self._lock = threading.Lock()
        self._sockets = set()
        self._refusing = self._closed = False
        self._requests, self._replies = threading.Event(), threading.Event()
        self.restore()
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        """Closes every link, and closes new ones as they arrive."""
        with self._lock:
            self._refusing = True
            self._hang_up(*self._sockets)

    def silence(self, *, requests=True, replies=True):
        """Links stay open, but their bytes and their closing are held back until `restore`.

        The kernel still acknowledges packets, so this is a hung peer, which TCP keepalives do not notice.
        """
        if requests:
            self._requests.clear()
        if replies:
            self._replies.clear()

    def restore(self):
        self._refusing = False
        self._requests.set()
        self._replies.set()

    def close(self):
        self._closed = True
        self.cut()
        self._requests.set()
        self._replies.set()

    def _accept(self):
        with self._listener:
            while not self._closed:
                with contextlib.suppress(TimeoutError):
                    client, _ = self._listener.accept()
                    threading.Thread(target=self._link, args=(client,), daemon=True).start()

    def _link(self, client):
        with client, socket.socket() as server:
            with self._lock:
                if self._refusing or server.connect_ex(("127.0.0.1", self.target)):
                    return
                for end in (client, server):
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self._sockets |= {client, server}
            replies = threading.Thread(target=self._pump, args=(server, client, self._replies), daemon=True)
            replies.start()
            self._pump(client, server, self._requests)
            replies.join()
            with self._lock:
                self._sockets -= {client, server}

    def _pump(self, source, destination, flowing):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                flowing.wait()
                destination.sendall(data)
        flowing.wait()
        self._hang_up(source, destination)

    @staticmethod
    def _hang_up(*ends):
        for end in ends:
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()
