"""One rank's life: join, load, serve or follow, and then drain or fail."""

import logging
import signal
import ssl
import sys
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager

import trio

from trio_replica import AssemblyTimeout, JoinRefused, RankLost, Replica, ReplicaError, open_replica

from .api import Api, CannotListen
from .faults import Faults
from .health import Status
from .model import Shard
from .settings import Settings

logger = logging.getLogger("trio_replica.engine")

# How long clients have to take what is already generated, once nothing else keeps us alive.
_SEND_AFTER_DRAIN = 5
_SEND_AFTER_ABORT = 1


async def run_node(settings: Settings, signals: AsyncIterator[int]) -> int:
    """Be one rank of the engine. Return the process's exit code, or die as the real one would."""
    # The HTTP server lives here, outside the replica, so that it can tell clients of a loss.
    async with trio.open_nursery() as nursery:
        node = _EngineRank(settings, nursery)
        nursery.start_soon(node.obey, signals)
        exit_code = await node.run()
        nursery.cancel_scope.cancel()
    return exit_code if exit_code >= 0 else _die_of(-exit_code)


def _die_of(number: int) -> int:
    if sys.platform != "win32":
        if number != signal.SIGKILL:
            signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)
    return 128 + number  # A container's first process is immune to its own signals.


class _EngineRank:
    def __init__(self, settings: Settings, nursery: trio.Nursery) -> None:
        self._settings = settings
        self._behaviour = settings.behaviour
        self._rank = settings.placement.ranks[0]
        self._nursery = nursery
        self._status = Status()
        self._api = Api(settings, self._status)
        self._scheduler = self._api.scheduler
        self._replica: Replica | None = None
        self._refusal: JoinRefused | None = None  # of one of our further ranks
        self._exit_code_of_signal: int | None = None
        self._signalled = trio.Event()
        self._drain_deadline: float | None = None
        # What a signal may cut short.
        self._joining = trio.CancelScope()
        self._draining = trio.CancelScope()

    async def run(self) -> int:
        try:
            with self._joining:
                await self._join_and_serve()
            if self._refusal is not None:
                raise self._refusal
        except ValueError as error:
            if self._replica is not None:
                raise
            logger.error(str(error))
            return 2  # open_replica() refused a setting
        except (ReplicaError, CannotListen) as error:
            exit_code = await self._fail(error)
        else:
            if self._rank != 0:
                await self._hang_if_asked()  # A real worker is not told that its leader has gone.
            logger.info(f"rank {self._rank} has stopped")
            exit_code = self._behaviour.exit_after_drain if self._rank == 0 else 0
        return exit_code if self._exit_code_of_signal is None else self._exit_code_of_signal

    async def _fail(self, error: Exception) -> int:
        logger.error(str(error), extra={"multiline": isinstance(error, ReplicaError)})
        is_anothers_loss = isinstance(error, RankLost) and error.rank != self._rank
        if is_anothers_loss:
            await self._hang_if_asked()
        self._status.failure = str(error)
        await self._abort_requests(str(error))
        if is_anothers_loss and self._status.loaded:
            return self._behaviour.exit_after_loss
        if is_anothers_loss or isinstance(error, AssemblyTimeout):
            return self._behaviour.exit_after_failed_start
        return 1

    async def _hang_if_asked(self) -> None:
        """--sim-hang-on-loss: go on as if the replica were still there, as a real vLLM does.

        A worker waits for its next order for ever. A leader takes requests and says that it is
        healthy, until a step times out. So an idle leader never finds out.
        """
        is_serving = self._rank == 0 and self._status.loaded
        if not is_serving:
            if not self._signalled.is_set() and self._settings.faults.hangs():
                await self._signalled.wait()
        elif self._settings.faults.hangs():
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._drain_alone_when_signalled, nursery.cancel_scope)
                await self._scheduler.wait_until_a_step_is_due()
                await trio.sleep(self._behaviour.step_timeout)
                nursery.cancel_scope.cancel()

    async def _drain_alone_when_signalled(self, hanging: trio.CancelScope) -> None:
        await self._signalled.wait()
        self._status.draining = True
        await self._finish_requests()
        hanging.cancel()

    async def _abort_requests(self, reason: str) -> None:
        if self._behaviour.reports_aborts:
            self._scheduler.fail(reason)
            with trio.move_on_after(_SEND_AFTER_ABORT):
                await self._scheduler.wait_until_sent()

    async def _join_and_serve(self) -> None:
        settings = self._settings
        if self._behaviour.worker_has_port and self._rank != 0:
            await self._api.open_port(self._nursery, "its health")
        if settings.faults.keeps_from_joining():
            await trio.sleep_forever()

        for rank in settings.placement.ranks[1:]:
            self._nursery.start_soon(self._be_further_rank, rank)
        async with self._open_replica(self._rank, settings.tls) as replica:
            self._replica = replica
            async with trio.open_nursery() as nursery:
                nursery.start_soon(settings.faults.fire_on_time)
                nursery.start_soon(self._drain_when_asked, replica)
                await self._serve(replica)

    def _open_replica(
        self, rank: int, tls: ssl.SSLContext | None
    ) -> AbstractAsyncContextManager[Replica]:
        settings, rendezvous = self._settings, self._settings.placement.rendezvous
        return open_replica(
            rendezvous.addr,
            rank=rank,
            nnodes=rendezvous.nnodes,
            timeout=rendezvous.timeout,
            silence_timeout=settings.faults.sim_silence_timeout,
            name=settings.placement.name,
            config={"model": settings.options.model},
            # Real engines are open, and we take their lines as they are.
            secret=settings.security.secret or False,
            tls=tls,
            bind=settings.faults.sim_bind if rank == self._rank else None,
        )

    async def _be_further_rank(self, rank: int) -> None:
        """Be another data-parallel engine on this node. It loads and fails with the first."""
        try:
            async with self._open_replica(rank, self._settings.further_ranks_tls) as replica:
                await replica.barrier()
                pace = Faults(rank=rank, sim_token_time=self._settings.faults.sim_token_time)
                await Shard(replica, pace).follow()
        except JoinRefused as error:
            self._refusal = error
            self._joining.cancel()
        except (ReplicaError, ValueError):
            pass  # Our first rank meets the same error, and reports it.

    async def _serve(self, replica: Replica) -> None:
        settings = self._settings
        await trio.sleep(settings.faults.sim_load_time)
        logger.info(f"rank {self._rank} has loaded its shard of {settings.options.model}")
        await replica.barrier()
        self._status.loaded = True
        shard = Shard(replica, settings.faults)
        if not replica.is_leader:
            await shard.follow()
        try:
            await self._api.open_port(self._nursery, "the API")
        except CannotListen as error:
            replica.fail(str(error))
        await self._scheduler.run(shard)

    async def _drain_when_asked(self, replica: Replica) -> None:
        reason = await replica.stop_requested()
        self._status.draining = True
        logger.info(f"rank {self._rank} is draining: {reason}")
        if not replica.is_leader:
            return
        why = await self._finish_requests()
        if why:
            text = f"aborted {self._scheduler.unfinished} unfinished sequences: {why}"
            logger.warning(text)
            await self._abort_requests(text)
        replica.shutdown(reason)

    async def _finish_requests(self) -> str | None:
        """Wait until every request is answered, or else return why some cannot be."""
        seconds = self._behaviour.drain_timeout
        if self._drain_deadline is None:  # A drain that goes on after a loss gets no more time.
            self._drain_deadline = trio.current_time() + seconds
        deadline = self._drain_deadline
        if self._status.stalled and self._scheduler.unfinished:
            return "the last health check timed out"
        with trio.move_on_at(deadline) as self._draining:
            await self._scheduler.wait_until_idle(patience=_SEND_AFTER_DRAIN)
        if not self._scheduler.unfinished:
            with trio.move_on_after(_SEND_AFTER_ABORT):
                await self._scheduler.wait_until_sent()
            return None
        if trio.current_time() < deadline:
            return "SIGINT cut the drain short"
        return f"they outlasted --shutdown-timeout ({seconds:g} s)"

    async def obey(self, signals: AsyncIterator[int]) -> None:
        async for number in signals:
            name, replica = signal.Signals(number).name, self._replica
            self._signalled.set()
            if self._rank == 0 and self._status.loaded and self._status.draining:
                if number == signal.SIGINT and self._behaviour.second_sigint_aborts:
                    self._draining.cancel()
            elif self._status.failure is not None or (replica and replica.ending is not None):
                pass  # We are leaving already, or else we were hanging until this signal.
            elif replica is None or not self._status.loaded:
                self._leave(number)
            elif not replica.is_leader:
                if number == signal.SIGTERM and self._behaviour.worker_ignores_sigterm:
                    logger.warning("ignoring SIGTERM; to drain, signal the leader")
                else:
                    self._leave(number)
            else:
                replica.request_stop(f"the leader received {name}")

    def _leave(self, number: int) -> None:
        """Obey a signal at once, with no drain."""
        behaviour, name = self._behaviour, signal.Signals(number).name
        is_leader = self._rank == 0
        code = behaviour.leader_exit_on_signal if is_leader else behaviour.worker_exit_on_signal
        self._exit_code_of_signal = -number if code is None else code
        if self._replica is None:
            self._joining.cancel()
        elif is_leader:
            self._replica.shutdown(f"the leader received {name} while loading")
        else:
            self._replica.fail(f"{name} on a worker; to drain, signal the leader")
