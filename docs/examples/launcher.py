"""A small launcher with restarts and a drain. Run it on every node, under a scheduler:

    python launcher.py PORT COMMAND [ARGUMENT...]

`Launcher` touches no process, signal or socket itself. It is handed its way of starting the
engine, so test_launcher.py can hand it a fake and run it in a simulation.
"""

import contextlib
import os
import signal
import sys
from functools import partial

import trio

from trio_replica import RankLost, open_replica


class Launcher:
    def __init__(self, start_engine, *, max_restarts=3, drain_timeout=60):
        self._start_engine = start_engine
        self._max_restarts = max_restarts
        self._drain_timeout = drain_timeout
        self._replica = None
        self._stopping = False
        self._scope = trio.CancelScope()

    def stop(self):
        """Drain the whole replica or, if there is none just now, stop waiting for one."""
        self._stopping = True
        if self._replica is None:
            self._scope.cancel()
        else:
            self._replica.request_stop("asked to stop")

    async def run(self):
        attempt = 0
        with self._scope:
            while True:
                try:
                    async with open_replica(attempt=attempt) as self._replica:
                        attempt = self._replica.attempt  # a replaced node catches up
                        await self._supervise(self._replica)
                    return
                except RankLost:
                    if self._stopping or attempt >= self._max_restarts:
                        raise
                    attempt += 1
                finally:
                    self._replica = None

    async def _supervise(self, replica):
        async with self._start_engine(replica) as engine, trio.open_nursery() as nursery:
            nursery.start_soon(self._drain_when_asked, replica, engine)
            nursery.start_soon(self._report_exit, replica, engine)
            await engine.loaded()
            await replica.barrier()
            if replica.is_leader:
                print(f"all {replica.nnodes} ranks are serving", flush=True)

    async def _report_exit(self, replica, engine):
        code = await engine.exited()
        if not self._stopping:
            replica.fail(f"the engine exited with code {code}")

    async def _drain_when_asked(self, replica, engine):
        await replica.stop_requested()
        self._stopping = True
        if replica.is_leader:  # the workers run on, since requests in flight need them
            with trio.move_on_after(self._drain_timeout):
                await engine.drain()
            replica.shutdown("drained")
        await trio.sleep_forever()


class ProcessEngine:
    """A server whose leader opens a port once loaded, and finishes its requests on SIGTERM."""

    def __init__(self, process, port):
        self._process = process
        self._port = port

    async def loaded(self):
        while self._port is not None:
            with contextlib.suppress(OSError):
                async with await trio.open_tcp_stream("127.0.0.1", self._port):
                    return
            await trio.sleep(0.1)

    async def exited(self):
        return await self._process.wait()

    async def drain(self):
        self._process.terminate()
        await self._process.wait()


@contextlib.asynccontextmanager
async def start_process(port, command, replica):
    env = os.environ | {"NODE_RANK": str(replica.rank), "MASTER_ADDR": replica.leader_host}
    async with trio.open_nursery() as nursery:
        process = await nursery.start(partial(trio.run_process, command, env=env, check=False))
        yield ProcessEngine(process, port if replica.is_leader else None)
        nursery.cancel_scope.cancel()


async def main(port, *command):
    launcher = Launcher(partial(start_process, int(port), command))

    async def stop_on_sigterm(signals):
        async for _ in signals:
            launcher.stop()

    with trio.open_signal_receiver(signal.SIGTERM) as signals:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(stop_on_sigterm, signals)
            await launcher.run()
            nursery.cancel_scope.cancel()


if __name__ == "__main__":
    if len(sys.argv) < 3 or not sys.argv[1].isdigit():
        sys.exit(__doc__)
    trio.run(main, *sys.argv[1:])
