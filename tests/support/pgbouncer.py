"""A real PgBouncer in transaction mode, in front of one database."""

import os

import psycopg
from psycopg.conninfo import conninfo_to_dict

from relay.sandbox import Workspace, free_port
from relay.sandbox.process import LOOPBACK
from tests.support.programs import program


class PgBouncer:
    """`url` reaches `database` through it, as the owner. `settings` go into its [pgbouncer] section."""

    def __init__(self, database, settings=None):
        self._program = program("pgbouncer")
        self.port = free_port()
        self.url = database.url_through(self.port)
        # PgBouncer refuses to run as root.
        self.workspace = Workspace(user="nobody" if os.geteuid() == 0 else None)
        server = conninfo_to_dict(database.url)
        settings = {
            "listen_addr": LOOPBACK,
            "listen_port": self.port,
            "unix_socket_dir": "",
            "pool_mode": "transaction",
            # Each transaction gets another server connection than the last, if there is one.
            "server_round_robin": 1,
            "auth_type": "scram-sha-256",
            "auth_file": self.workspace.write("users", '"{user}" "{password}"\n'.format(**server)),
            "admin_users": server["user"],
            **(settings or {}),
        }
        lines = ["[databases]", "{dbname} = host={host} port={port}".format(**server), "[pgbouncer]"]
        lines += [f"{key} = {value}" for key, value in settings.items()]
        self._file = self.workspace.write("pgbouncer.ini", "\n".join([*lines, ""]))

    def start(self):
        self.process = self.workspace.start("pgbouncer", [self._program, self._file])
        self.process.wait_ready(lambda: psycopg.pq.PGconn.ping(self.url.encode()) == psycopg.pq.Ping.OK)

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.workspace.close()
            raise
        return self

    def __exit__(self, *_):
        self.workspace.close()
