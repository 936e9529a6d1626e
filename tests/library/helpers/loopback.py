"""Helpers for tests on real sockets."""

import contextlib
import os
import socket

import trio

from trio_replica import open_replica

# Only so that a broken library fails a test instead of hanging it.
PATIENCE = 60


def join(port, rank, nnodes=2, **settings):
    settings = {"timeout": PATIENCE, "silence_timeout": PATIENCE, **settings}
    return open_replica(f"127.0.0.1:{port}", rank=rank, nnodes=nnodes, **settings)


def open_sockets():
    found = set()
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(FileNotFoundError):  # The listing's own descriptor.
            if (target := os.readlink(f"/proc/self/fd/{name}")).startswith("socket:"):
                found.add(target)
    return found


def assert_port_is_free(port):
    socket.create_server(("127.0.0.1", port)).close()


@contextlib.contextmanager
def leaving_nothing_behind(port):
    tasks, sockets = trio.lowlevel.current_statistics().tasks_living, open_sockets()
    yield
    assert trio.lowlevel.current_statistics().tasks_living == tasks
    assert open_sockets() <= sockets
    assert_port_is_free(port)
