"""Prints, as JSON, all that a script can tell about how it was started. Then it waits.

SIGUSR1 makes it exit with 7, and SIGUSR2 raise.
"""

import json
import multiprocessing
import os
import random
import resource
import signal
import subprocess
import sys
import threading
import time

was_warm = "numpy" in sys.modules
import numpy  # noqa: E402


def square(number):
    return number * number


def read(path):
    with open(path) as file:
        return file.read()


def describe(stream):
    traits = "encoding", "errors", "line_buffering", "write_through", "name", "mode"
    return [stream.isatty(), stream.seekable(), *(getattr(stream, trait) for trait in traits)]


def portrait():
    status = dict(line.split(":", 1) for line in read("/proc/self/status").splitlines())
    same = {
        "main": [__name__, __file__, __spec__ and __spec__.name, sorted(globals())],
        "argv": [sys.argv[0], len(sys.argv), len(getattr(sys, "orig_argv", ()))],
        "path": [sys.path, [type(finder).__name__ for finder in sys.meta_path], os.getcwd()],
        "flags": [str(sys.flags), sys.warnoptions, sys.executable],
        "streams": [describe(stream) for stream in (sys.stdin, sys.stdout, sys.stderr)],
        "descriptors": sorted(os.listdir("/proc/self/fd")),
        "signals": [status[name] for name in ("SigBlk", "SigIgn", "SigCgt")],
        "leads its group": os.getpgrp() == os.getpid(),
        "parent": "guardian" in read(f"/proc/{os.getppid()}/cmdline"),
        "priority": [
            os.nice(0),
            [os.sched_getscheduler(int(thread)) for thread in os.listdir("/proc/self/task")],
            read("/proc/self/oom_score_adj"),
            status["Cpus_allowed"],
        ],
        "limits": [resource.getrlimit(resource.RLIMIT_NOFILE), status["Umask"]],
        "threads": [thread.name for thread in threading.enumerate()],
    }
    for method in "fork", "spawn":
        with multiprocessing.get_context(method).Pool(1) as pool:
            same[method] = pool.map(square, [2, 3])
    daemon = subprocess.Popen(["sleep", "600"], start_new_session=True)
    return {
        "was warm": was_warm,
        "same": same,
        "arguments": sys.argv[1:],
        "environ": dict(os.environ),
        "inherited": subprocess.check_output(["sh", "-c", "echo $MASTER_PORT"], text=True).strip(),
        "random": [random.random(), numpy.generator.random(), hash("a")],
        "daemon": daemon.pid,
    }


if __name__ == "__main__":
    print("portrait", json.dumps(portrait()), flush=True)
    signal.signal(signal.SIGUSR1, lambda *_: sys.exit(7))
    signal.signal(signal.SIGUSR2, lambda *_: 1 / 0)
    print("up", os.getpid(), flush=True)
    time.sleep(600)
