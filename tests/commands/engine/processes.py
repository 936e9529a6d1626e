"""Real engine processes on loopback, and ways to watch them."""

import os
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
import warnings
from contextlib import ExitStack
from pathlib import Path

import openai
from prometheus_client.parser import text_string_to_metric_families

MODEL = "demo/model"
PATIENCE = 60  # only a broken engine takes this long
TRIO_REPLICA = [sys.executable, "-m", "trio_replica"]
# No scheduler's variables, secret or proxy of the machine that runs the tests.
INHERITED = ("PATH", "PYTHONPATH", "XDG_CONFIG_HOME")


def inherited():
    return {name: os.environ[name] for name in INHERITED if name in os.environ}


def wait_until(condition, describe=lambda: ""):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting\n{describe()}"
        time.sleep(0.01)
    return result


def fetch(port, path, data=None, headers=None):
    """The status and body, or `(None, b"")` if the port is closed."""
    request = urllib.request.Request(f"http://127.0.0.1:{port}{path}", data, headers or {})
    opener = urllib.request.OpenerDirector()
    opener.add_handler(urllib.request.HTTPHandler())
    try:
        with opener.open(request, timeout=PATIENCE) as response:
            return response.status, response.read()
    except (urllib.error.URLError, ConnectionError):
        return None, b""


class Process:
    def __init__(self, command, log_path, environ):
        self._log_path = log_path
        with log_path.open("wb") as log:
            self._popen = subprocess.Popen(
                command, stdout=log, stderr=log, stdin=subprocess.DEVNULL, env=inherited() | environ
            )
        self.send_signal = self._popen.send_signal
        self.poll = self._popen.poll
        self.pid = self._popen.pid

    @property
    def log(self):
        return self._log_path.read_text()

    def wait(self):
        wait_until(lambda: self.poll() is not None, lambda: self.log)
        return self.poll()

    def wait_for_log(self, text):
        wait_until(lambda: self.poll() is not None or text in self.log, lambda: self.log)
        assert text in self.log

    def kill(self):
        self._popen.kill()
        self._popen.wait()


class Cluster(ExitStack):
    """Starts processes, and kills those that remain. The leader serves on `port`."""

    def __init__(self):
        super().__init__()
        self.directory = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self.port = self.reserve_port()
        self.rendezvous_port = self.reserve_port()
        self.client = self.enter_context(
            openai.OpenAI(
                base_url=f"http://127.0.0.1:{self.port}/v1",
                api_key="key",
                max_retries=0,
                timeout=PATIENCE,
                http_client=openai.DefaultHttpxClient(trust_env=False),
            )
        )
        self._processes = []

    def reserve_port(self):
        """On Linux, a bound socket keeps the port from others, yet lets our engine listen."""
        holder = self.enter_context(socket.socket())
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        port = holder.getsockname()[1]
        if sys.platform != "linux":
            holder.close()
        return port

    def start(self, *args, **environ):
        log_path = self.directory / f"{len(self._processes)}.log"
        process = Process([*TRIO_REPLICA, *map(str, args)], log_path, environ)
        self.callback(process.kill)
        self._processes.append(process)
        return process

    def vllm(self, rank, nnodes, *extra, model=MODEL, **environ):
        return self.start(
            *("engine", "serve", model, "--nnodes", nnodes, "--node-rank", rank, "-pp", nnodes),
            *("--master-addr", "127.0.0.1", "--master-port", self.rendezvous_port),
            *(["--headless"] if rank else ["--host", "127.0.0.1", "--port", self.port]),
            *("--sim-token-time", 0.001, *extra),
            **environ,
        )

    def sglang(self, rank, nnodes, port, *extra, **environ):
        return self.start(
            *("engine", "-m", "sglang.launch_server", "--model-path", MODEL, "--port", port),
            *("--nnodes", nnodes, "--node-rank", rank),
            *("--dist-init-addr", f"127.0.0.1:{self.rendezvous_port}", "--tp-size", nnodes),
            *("--sim-token-time", 0.001, *extra),
            **environ,
        )

    def replica(self, nnodes, *extra, **environ):
        ranks = [self.vllm(rank, nnodes, *extra, **environ) for rank in range(nnodes)]
        self.wait_for_health(200)
        return ranks

    def logs(self):
        return "\n".join(process.log for process in self._processes)

    def health(self, port=None):
        return fetch(port or self.port, "/health")[0]

    def wait_for_health(self, status, port=None):
        wait_until(lambda: self.health(port) == status, self.logs)

    def wait_for_drain(self):
        wait_until(lambda: fetch(self.port, "/health_generate")[0] == 503, self.logs)

    def metric(self, name, **labels):
        text = fetch(self.port, "/metrics")[1].decode()
        (value,) = (
            sample.value
            for family in text_string_to_metric_families(text)
            for sample in family.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        )
        return value

    def wait_for_metric(self, name, value):
        wait_until(lambda: self.metric(name) == value, self.logs)

    def complete(self, **options):
        # OpenAI is retiring this route from its own service, but engines still offer it.
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            return self.client.completions.create(**{"model": MODEL, "prompt": "one two"} | options)

    def chat(self, **options):
        messages = [{"role": "user", "content": "one two"}]
        return self.client.chat.completions.create(
            **{"model": MODEL, "messages": messages} | options
        )

    def endless_stream(self):
        """A stream that has had its first token, and has far more to come than a test can read."""
        stream = self.enter_context(self.complete(stream=True, max_tokens=32_000))
        next(stream)
        return stream
