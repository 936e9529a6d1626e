"""Ctrl-C comes out bare wherever it lands.

A profiling hook raises a real SIGINT on entering each function of the library in turn.
"""

import contextlib
import contextvars
import signal
import sys
import threading
from pathlib import Path

import pytest
import trio

import trio_replica
from tests.library.helpers.loopback import PATIENCE, join, leaving_nothing_behind
from trio_replica import Assembled, Ended, Joined, ReplicaError

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="counts sockets in /proc")

LIBRARY = str(Path(trio_replica.__file__).parent)
in_the_peer = contextvars.ContextVar("in_the_peer", default=False)


@pytest.fixture(autouse=True)
def pythons_own_handler():
    """trio takes SIGINT over only from this, and a background shell ignores the signal."""
    assert threading.current_thread() is threading.main_thread()
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


class Interrupter:
    """Interrupts once a run, at the first place where it has not done so before."""

    def __init__(self):
        self.visited = set()
        self.place = None

    def __call__(self, frame, event, _):
        if event != "call" or in_the_peer.get():
            return
        code, caller = frame.f_code, frame.f_back.f_code
        if code.co_filename.startswith(LIBRARY):
            place = code.co_qualname
        elif code.co_filename == contextlib.__file__:  # Not ours, but we chose to go through it.
            place = f"{code.co_qualname} from {caller.co_qualname}"
        else:
            return
        if place not in self.visited:
            self.visited.add(place)
            self.place = place
            sys.setprofile(None)
            signal.raise_signal(signal.SIGINT)


async def work(replica):
    await replica.all_gather(replica.rank)
    async with replica.allow_silence(5):
        replica.request_stop()
    await replica.stop_requested()
    await replica.finish()


async def peer(port, rank, scope, done):
    in_the_peer.set(True)
    with scope, contextlib.suppress(ReplicaError):
        async with join(port, rank) as replica:
            await work(replica)
    done.set()


async def outcome(port, rank, hook=None, on_event=None):
    """Run one rank in the main task, where trio delivers Ctrl-C, and return what came out."""
    scope, done, error = trio.CancelScope(), trio.Event(), None
    with leaving_nothing_behind(port), trio.fail_after(PATIENCE):
        trio.lowlevel.spawn_system_task(peer, port, 1 - rank, scope, done)
        block = join(port, rank, on_event=on_event)
        try:
            sys.setprofile(hook)
            async with block as replica:
                await work(replica)
            sys.setprofile(None)
            await trio.lowlevel.checkpoint()  # One that landed in teardown is delivered here.
        except BaseException as caught:
            error = caught
        sys.setprofile(None)
        scope.cancel()
        await done.wait()
    return error


@pytest.mark.parametrize("rank", [0, 1], ids=["leader", "worker"])
@pytest.mark.slow
def test_in_every_function_of_the_library(port, rank):
    interrupter = Interrupter()
    while True:
        interrupter.place = None
        error = trio.run(outcome, port, rank, interrupter)
        if interrupter.place is None:
            break
        assert type(error) is KeyboardInterrupt, f"{error!r} for Ctrl-C in {interrupter.place}"
    assert error is None
    assert len(interrupter.visited) > 50


@pytest.mark.parametrize("rank", [0, 1], ids=["leader", "worker"])
@pytest.mark.parametrize("kind", [Joined, Assembled, Ended])
def test_in_on_event(port, rank, kind):
    def on_event(event):
        if isinstance(event, kind):
            signal.raise_signal(signal.SIGINT)

    assert type(trio.run(outcome, port, rank, None, on_event)) is KeyboardInterrupt
