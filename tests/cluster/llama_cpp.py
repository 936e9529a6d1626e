"""Stand-ins for llama.cpp's `rpc-server` and `llama-server`. The first argument picks one.

Each habit that has a comment here is the real program's, as in llama-cpp-python 0.3.24's source.
"""

import argparse
import json
import os
import signal
import socket
import sys
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

START_SECONDS = 0.5
TOKEN_SECONDS = 0.01


def rpc_server(arguments):
    parser = argparse.ArgumentParser()
    parser.add_argument("-H", default="127.0.0.1")  # No other host can reach it by default.
    parser.add_argument("-p", type=int, default=50052)
    parser.add_argument("-d")
    given = parser.parse_args(arguments)
    time.sleep(START_SECONDS)  # It listens only once it has set up its devices.
    if given.d not in (None, "CPU"):
        sys.exit(f"error: unknown device: {given.d}")
    try:
        listener = socket.create_server((given.H, given.p), backlog=1)  # IPv4 only.
    except OSError:
        print("Failed to create server socket", file=sys.stderr)
        return  # Its exit code is 0 even so.
    while True:  # It serves one client at a time, and has no handler for SIGTERM.
        with listener.accept()[0] as client, suppress(OSError):
            while data := client.recv(1):
                client.sendall(data)


class Model:
    def __init__(self, endpoints):
        self.is_loaded = False
        self.working = threading.Lock()
        self.requests = set()
        self.workers = []
        for endpoint in endpoints.split(","):
            host, _, port = endpoint.partition(":")
            try:
                self.workers.append(socket.create_connection((host, port)))
            except OSError:  # It dials once, at its start, and goes on without that worker.
                print(f"Failed to connect to {endpoint}", file=sys.stderr)

    def make_a_token(self):
        time.sleep(TOKEN_SECONDS)
        with self.working:
            for worker in self.workers:
                with suppress(OSError):
                    worker.sendall(b".")
                    if worker.recv(1):  # It waits for ever for a worker that is frozen.
                        continue
                blame_a_worker()

    def on_sigterm(self, *_):
        # During a request it is nearly always reading from a worker. The signal interrupts that
        # read, which it takes for the worker's death.
        if self.requests:
            blame_a_worker()
        self.make_a_token()  # It asks each worker one last thing.
        os._exit(0)


def blame_a_worker():
    print("Remote RPC server crashed or returned malformed response", file=sys.stderr)
    os.abort()


def llama_server(arguments):
    parser = argparse.ArgumentParser()
    for flag in "-m", "-ngl", "--rpc", "--host", "--port":
        parser.add_argument(flag, required=True)
    given = parser.parse_args(arguments)
    model = Model(given.rpc)

    class Handler(BaseHTTPRequestHandler):
        def begin(self):
            self.send_response(200 if model.is_loaded else 503)
            self.end_headers()
            return model.is_loaded

        def do_GET(self):
            self.begin()  # /health knows nothing of the workers.

        def do_POST(self):
            model.requests.add(self)
            try:
                self.complete()
            finally:
                model.requests.remove(self)

        def complete(self):
            request = json.loads(self.rfile.read(int(self.headers["content-length"])))
            count = request["n_predict"]
            end = json.dumps({"content": "word " * count, "tokens_predicted": count})
            if not model.is_loaded:
                self.begin()
            elif request.get("stream"):
                self.begin()
                for _ in range(count):
                    model.make_a_token()
                    self.wfile.write(b'data: {"content": "word "}\n\n')
                self.wfile.write(f"data: {end}\n\n".encode())
            else:
                for _ in range(count):
                    model.make_a_token()
                self.begin()
                self.wfile.write(end.encode())

        def log_message(self, *_):
            pass

    server = ThreadingHTTPServer((given.host, int(given.port)), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    time.sleep(START_SECONDS)  # It listens before it loads the model.
    signal.signal(signal.SIGTERM, model.on_sigterm)
    model.is_loaded = True
    time.sleep(3600)


if __name__ == "__main__":
    {"rpc-server": rpc_server, "llama-server": llama_server}[sys.argv[1]](sys.argv[2:])
