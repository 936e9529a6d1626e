"""Ways out of the simulation are refused on a node, however they were imported."""

import contextlib
import logging
import os
import select
import selectors
import signal
import socket
import subprocess
import sys
import threading
import time
from multiprocessing import util
from os import kill
from threading import Lock

import pytest
import trio

from trio_replica.testing import SimulationError, open_simulation


def use_a_selector():
    with selectors.DefaultSelector() as selector:
        selector.select(0.01)


# Each is harmless if it does get through.
WAYS_OUT = {
    "select": (lambda: select.select([], [], [], 0.01), "waited for a real file descriptor"),
    "poll": (lambda: select.poll().poll(10), "waited for a real file descriptor"),
    "selector": (use_a_selector, "waited for a real file descriptor"),
    "sigwait": (lambda: signal.sigwait(None), "waited for a real signal"),
    "alarm": (lambda: signal.alarm(None), "set a real timer"),
    "spawn": (lambda: os.posix_spawn("/no/such/file", ["x"], {}), "started a process"),
    "waitpid": (lambda: os.waitpid(os.getpid(), 0), "waited for a real process"),
    "exec": (lambda: os.execl("/no/such/file", "x"), "replaced the real process"),
    "exit": (lambda: os._exit(None), "ended the real process"),
    "imported kill": (lambda: kill(os.getpid(), 0), "sent a real signal"),
    "default kill": (lambda send=os.kill: send(os.getpid(), 0), "sent a real signal"),
    "kill in a tuple": (lambda held=(os.kill,): held[0](os.getpid(), 0), "sent a real signal"),
    "default waitpid": (lambda wait=os.waitpid: wait(os.getpid(), 0), "waited for a real process"),
    "multiprocessing": (lambda: util.spawnv_passfds(b"/no/such/file", [], []), "started a process"),
}


@pytest.mark.parametrize("name", WAYS_OUT)
async def test_a_way_out_fails_the_simulation(autojump_clock, name):
    call, message = WAYS_OUT[name]

    async def node():
        with contextlib.suppress(Exception):
            call()

    with pytest.raises(SimulationError, match=message):
        async with open_simulation(1) as sim:
            await sim.start(0, node).wait()


async def test_a_select_that_cannot_wait_is_allowed(autojump_clock):
    async def node():
        return select.select([], [], [], 0)

    async with open_simulation(1) as sim:
        assert await sim.start(0, node).wait() == ([], [], [])


async def test_threads_can_wait_for_a_lock_that_was_imported_by_name(autojump_clock):
    def hold(lock):
        with lock:
            time.sleep(5)

    async def node():
        lock = Lock()
        async with trio.open_nursery() as nursery:
            for _ in range(2):
                nursery.start_soon(trio.to_thread.run_sync, hold, lock)

    async with open_simulation(1) as sim:
        await sim.start(0, node).wait()
    assert round(trio.current_time()) == 10


def replaceable():
    modules = os, select, signal, socket, threading, time, trio.lowlevel, sys.modules[__name__]
    classes = logging.Logger, selectors.DefaultSelector, socket.socket, subprocess.Popen
    owners = *modules, *classes, threading.Thread, type(os.environ), sys.stdout, sys.stderr
    return [dict(vars(owner)) for owner in owners], sys.getprofile()


@pytest.mark.parametrize("fails", [False, True])
async def test_all_that_was_replaced_is_put_back(autojump_clock, fails):
    async def node():
        await trio.to_thread.run_sync(time.sleep, 1000 if fails else 1)

    before = replaceable()
    with pytest.raises(SimulationError) if fails else contextlib.nullcontext():
        async with open_simulation(1, max_time=10) as sim:
            assert replaceable() != before
            await sim.start(0, node).wait()
    assert replaceable() == before
