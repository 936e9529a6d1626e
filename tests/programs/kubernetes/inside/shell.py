"""Runs scripts in the guest, since a login by ssh takes seconds under emulation.

A client sends a line of JSON with the token and the script, and reads the output until the end.
"""

import json
import socketserver
import subprocess
import sys


class Handler(socketserver.StreamRequestHandler):
    def handle(self):
        token, script = json.loads(self.rfile.readline())
        if token == sys.argv[1]:
            output = self.connection.fileno()
            code = subprocess.call(["sh", "-ec", script], stdout=output, stderr=output)
            self.wfile.write(f"exit {code}\n".encode())


socketserver.ThreadingTCPServer(("10.0.2.15", 7000), Handler).serve_forever()
