"""One rank's life: join, load, serve or follow, and then drain or fail."""

import logging
import signal
from collections.abc import AsyncIterator
from functools import partial

import trio

from trio_replica import RankLost, Replica, ReplicaError, open_replica
from trio_replica._util import http
from trio_replica._util.address import Address
from trio_replica._util.logs import log

from .api import LIMITS, Api
from .responses import render_error
from .settings import Dialect, EngineSettings
from .shard import Shard

logger = logging.getLogger("trio_replica.engine")

# How long clients have to take what is already generated, once nothing else keeps us alive.
_SEND_AFTER_DRAIN = 5
_SEND_AFTER_LOSS = 1


class _CannotListen(Exception):
    pass


async def run_node(settings: EngineSettings, signals: AsyncIterator[int]) -> int:
    """Be one rank of the engine, and return the process's exit code."""
    # The HTTP server lives here, outside the replica, so that it can tell clients of a loss.
    async with trio.open_nursery() as nursery:
        node = _EngineRank(settings, nursery)
        nursery.start_soon(node.obey, signals)
        await node.run()
        nursery.cancel_scope.cancel()
    return node.exit_code


class _EngineRank:
    def __init__(self, settings: EngineSettings, nursery: trio.Nursery) -> None:
        self.exit_code = 0
        self._settings = settings
        self._rank = settings.rendezvous.rank
        self._nursery = nursery
        self._api = Api(settings, self._unavailable)
        self._replica: Replica | None = None
        self._loaded = False
        self._stopping = False
        self._failure: str | None = None
        # Before and after the replica, a signal has only these to cancel.
        self._joining = trio.CancelScope()
        self._hanging = trio.CancelScope()

    def _unavailable(self) -> str | None:
        if self._replica is None:
            return "waiting for every rank to join"
        if self._stopping and self._failure is None:
            return "the engine is shutting down"
        if ending := self._replica.ending:
            return self._failure or f"the replica has ended: rank {ending.rank}, {ending.kind}"
        return None if self._loaded else "waiting for every rank to load"

    async def run(self) -> None:
        try:
            with self._joining:
                await self._join_and_serve()
        except ValueError as error:
            if self._replica is not None:
                raise
            self.exit_code = 2  # open_replica() refused a setting
            log(logger, logging.ERROR, str(error))
        except (ReplicaError, _CannotListen) as error:
            self._failure = str(error)
            self.exit_code = self.exit_code or 1
            log(logger, logging.ERROR, str(error), {"multiline": isinstance(error, ReplicaError)})
            self._api.scheduler.fail(self._failure)
            with trio.move_on_after(_SEND_AFTER_LOSS):
                await self._api.scheduler.wait_until_sent()
            is_anothers_loss = isinstance(error, RankLost) and error.rank != self._rank
            if is_anothers_loss and self._settings.faults.hangs():
                with self._hanging:
                    await trio.sleep_forever()
        else:
            log(logger, logging.INFO, f"rank {self._rank} has stopped")

    async def _join_and_serve(self) -> None:
        settings, rendezvous = self._settings, self._settings.rendezvous
        if settings.dialect is Dialect.SGLANG and not rendezvous.is_leader:
            await self._open_port("its health")
        if settings.faults.keeps_from_joining():
            await trio.sleep_forever()

        async with open_replica(
            rendezvous.addr,
            rank=rendezvous.rank,
            nnodes=rendezvous.nnodes,
            timeout=rendezvous.timeout,
            silence_timeout=settings.silence_timeout,
            name=settings.name,
            config={"model": settings.model},
            secret=settings.secret,
            tls=settings.tls,
            bind=settings.bind,
        ) as replica:
            self._replica = replica
            async with trio.open_nursery() as nursery:
                nursery.start_soon(settings.faults.fire_on_time)
                nursery.start_soon(self._drain_when_asked, replica)
                await self._serve(replica)

    async def _serve(self, replica: Replica) -> None:
        settings = self._settings
        await trio.sleep(settings.load_time)
        log(logger, logging.INFO, f"rank {self._rank} has loaded its shard of {settings.model}")
        await replica.barrier()
        self._loaded = True
        shard = Shard(replica, settings.token_time, settings.faults)
        if not replica.is_leader:
            await shard.follow()
        try:
            await self._open_port("the API")
        except _CannotListen as error:
            replica.fail(str(error))
        await self._api.scheduler.run(shard)

    async def _open_port(self, what: str) -> None:
        host, port = self._settings.host, self._settings.port
        try:
            listeners = await trio.open_tcp_listeners(port, host=host)
        except (OSError, UnicodeError) as error:
            raise _CannotListen(
                f"cannot serve {what} on {Address(host or '*', port)}: "
                f"{error}. Check --host and --port; ranks on one machine need different ports"
            ) from None
        serve = partial(http.serve, limits=LIMITS, render_error=render_error)
        await self._nursery.start(serve, listeners, self._api.handle)
        for listener in listeners:
            url = f"http://{Address(*listener.socket.getsockname()[:2])}"
            log(logger, logging.INFO, f"rank {self._rank} serves {what} at {url}", {"url": url})

    async def _drain_when_asked(self, replica: Replica) -> None:
        reason = await replica.stop_requested()
        self._stopping = True
        log(logger, logging.INFO, f"rank {self._rank} is draining: {reason}")
        if not replica.is_leader:
            return
        seconds = self._settings.drain_timeout
        with trio.move_on_after(seconds) as drain:
            await self._api.scheduler.wait_until_generated()
        if drain.cancelled_caught:
            replica.fail(f"requests outlasted --shutdown-timeout ({seconds:g} s)")
            return
        with trio.move_on_after(_SEND_AFTER_DRAIN):
            await self._api.scheduler.wait_until_sent()
        replica.shutdown(reason)

    async def obey(self, signals: AsyncIterator[int]) -> None:
        async for number in signals:
            name, replica = signal.Signals(number).name, self._replica
            if self._failure is not None or (replica is not None and replica.ending is not None):
                self._hanging.cancel()
            elif replica is None:
                self.exit_code = 0 if self._settings.rendezvous.is_leader else 128 + number
                self._joining.cancel()
            elif not replica.is_leader:
                # Like vLLM's, a worker does not wait for the leader's requests.
                self.exit_code = 128 + number
                replica.fail(f"{name} on a worker; to drain, signal the leader")
            elif self._stopping and number == signal.SIGINT:
                self.exit_code = 128 + number
                replica.fail(f"{name} cut the drain short")
            else:
                replica.request_stop(f"the leader received {name}")
