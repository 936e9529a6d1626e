"""Real processes, forked so that each costs no imports, and what /proc says about them."""

import json
import os
import select
import signal
import socket
import sys
import time
import traceback
from contextlib import suppress
from pathlib import Path

HANG_SECONDS = 60


class Processes:
    """Whatever they and their descendants print is a report: a line of JSON."""

    def __init__(self):
        self.pids = set()
        self._reports, self._their_stdout = os.pipe()
        self._unread = b""
        # Bound but not listening: a leader can take this port again and again, and nobody else.
        self._placeholder = socket.socket()
        self._placeholder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
        self._placeholder.bind(("127.0.0.1", 0))
        self.host, self.port = self._placeholder.getsockname()
        self.addr = f"{self.host}:{self.port}"

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for pid in list(self.pids):
            self.kill(pid)
        self._placeholder.close()
        os.close(self._reports)
        os.close(self._their_stdout)

    def fork(self, function, *args):
        sys.stdout.flush()
        if pid := os.fork():
            self.pids.add(pid)
            return pid
        try:
            os.dup2(self._their_stdout, 1)
            function(*args)
        except BaseException:
            report(error=traceback.format_exc()[-2000:])
        finally:
            os._exit(0)

    def kill(self, pid):
        self.pids.discard(pid)
        with suppress(ProcessLookupError, ChildProcessError):
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)

    def poll(self, seconds):
        """The next report, or `None` if none comes in time. A reported error ends the run."""
        while b"\n" not in self._unread:
            if not select.select([self._reports], [], [], seconds)[0]:
                return None
            self._unread += os.read(self._reports, 65536)
        line, _, self._unread = self._unread.partition(b"\n")
        facts = json.loads(line)
        require("error" not in facts, facts.get("error"))
        return facts

    def next_report(self):
        facts = self.poll(HANG_SECONDS)
        require(facts is not None, f"a hang: no report for {HANG_SECONDS} s")
        return facts


def report(**facts):
    os.write(1, json.dumps(facts).encode() + b"\n")  # One short write, so lines never mix.


def require(condition, problem):
    if not condition:
        sys.exit(f"FAILED: {problem}")


def settle(find_problem):
    """Wait until `find_problem` finds none. /proc has no events, so this polls."""
    deadline = time.monotonic() + HANG_SECONDS
    while problem := find_problem():
        require(time.monotonic() < deadline, problem)
        time.sleep(0.01)


def descriptors(pid):
    return len(os.listdir(f"/proc/{pid}/fd"))


def resident_mib(pid):
    pages = int(Path(f"/proc/{pid}/statm").read_text().split()[1])
    return pages * os.sysconf("SC_PAGE_SIZE") / 2**20


def cpu_seconds(pid):
    user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")
