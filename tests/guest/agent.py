"""Runs inside the guest, as its root shell. Each connection brings one script, and gets its status and output."""

import json
import socketserver
import subprocess
import sys

BASH = ("bash", "-e", "-o", "pipefail", "-c")
LOGIN = {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin", "HOME": "/root", "USER": "root", "LANG": "C.UTF-8"}


class Shell(socketserver.StreamRequestHandler):
    def handle(self):
        command = [*BASH, json.loads(self.rfile.readline())]
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        done = subprocess.run(command, env=LOGIN, **streams)
        self.wfile.write(json.dumps([done.returncode, done.stdout.decode(errors="replace")]).encode())


if __name__ == "__main__":
    socketserver.ThreadingTCPServer(("", int(sys.argv[1])), Shell).serve_forever()
