"""The other rank of an adapter's replica: the trio block, on a thread, over a real socket."""

import asyncio
import contextlib
import functools
import inspect
import threading
import time

import trio

from tests.library.helpers.loopback import PATIENCE, join


def settings(port, rank=0, nnodes=2, **others):
    patient = {"timeout": PATIENCE, "silence_timeout": PATIENCE}
    return {"addr": f"127.0.0.1:{port}", "rank": rank, "nnodes": nnodes, **patient, **others}


def library_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("trio-replica")]


def until(condition):
    """This blocks the thread, and so its event loop if it has one."""
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


def in_asyncio(test):
    @functools.wraps(test)
    def run(*args, **kwargs):
        async def main():
            # Not asyncio.timeout, since these tests catch cancellations.
            task = asyncio.create_task(test(*args, **kwargs))
            await asyncio.wait([task], timeout=PATIENCE)
            assert task.done(), f"it hangs: {task}"
            task.result()

        asyncio.run(main())

    del run.__wrapped__  # Or pytest-trio would take it for one of its own.
    run.__signature__ = inspect.signature(test)
    return run


async def idle(replica):
    await trio.sleep_forever()


async def leave(replica):
    pass


async def finish(replica):
    await replica.finish()


async def fail_on_request(replica):
    await replica.stop_requested()
    replica.fail("the engine crashed", data={"code": 7})


async def shut_down_on_request(replica):
    await replica.stop_requested()
    replica.shutdown("enough")


async def leave_on_request(replica):
    await replica.stop_requested()


class Peer:
    def __init__(self, port, body=idle, rank=1, **settings):
        self._block = functools.partial(join, port, rank, **settings)
        self._body = body
        self._outcome = None
        self._running = threading.Event()
        self._thread = threading.Thread(target=trio.run, args=(self._main,))

    async def _main(self):
        self._token = trio.lowlevel.current_trio_token()
        with trio.CancelScope() as self._scope:
            self._running.set()
            try:
                async with self._block() as self.replica:
                    self._outcome = await self._body(self.replica)
            except Exception as error:
                self._outcome = error

    def outcome(self):
        """Wait for its block to end. Return what that raised, or else what the body returned."""
        self._thread.join(PATIENCE)
        assert not self._thread.is_alive()
        return self._outcome

    def freeze(self):
        """Block its event loop. Returns the function that thaws it."""
        frozen, thawed = threading.Event(), threading.Event()
        self._thaw = thawed.set
        self._token.run_sync_soon(lambda: (frozen.set(), thawed.wait(PATIENCE)))
        frozen.wait()
        return thawed.set

    def __enter__(self):
        self._thaw = lambda: None
        self._thread.start()
        self._running.wait()
        return self

    def __exit__(self, *exc_info):
        self._thaw()
        with contextlib.suppress(trio.RunFinishedError):
            self._token.run_sync_soon(self._scope.cancel)
        self.outcome()
