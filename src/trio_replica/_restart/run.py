"""`run_replica()`, and the decision that each rank takes after a failed attempt.

No rank decides for the others, since the leader may be what was lost. Each decides alone, from
facts that all of them share: the verdict, the budget, and whether a stop was requested.
`budget.py` and `late_stop.py` see to it that the last two really are shared.
"""

import logging
import math
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, Generic, TypeVar

import trio

from .._config.rendezvous import Rendezvous
from .._core.block import open_replica
from .._core.log import LOGGER
from .._core.replica import Replica
from .._errors import RankLost
from .._events import (
    Assembled,
    Departed,
    Ended,
    EndingKind,
    Event,
    Listening,
    Restarting,
    StandingBy,
)
from .._net.tcp import current_network
from .._process.child import ChildStuck
from .._protocol.messages import End
from .._util.groups import leaves
from .._util.logs import log
from .._util.text import describe_exception, printable
from .._util.unwinding import Outcome, protected_context_manager
from . import late_stop
from .arguments import check_arguments
from .budget import MAX_RESTARTS_KEY, Budget

T = TypeVar("T")

_ENDED_ON_PURPOSE = (EndingKind.FINISHED, EndingKind.SHUTDOWN)


async def run_replica(
    body: Callable[[Replica], Awaitable[T]],
    addr: str | None = None,
    *,
    max_restarts: int = 3,
    stable_after: float | Callable[[], bool] = 3600,
    stop: trio.Event | None = None,
    restart_timeout: float | None = None,
    **options: Any,
) -> T | None:
    """Run `await body(replica)` in a block, and in a new block after each failure.

    Args:
        body: This rank's work. When it returns, `finish()` is called if the replica still runs.
        addr: The leader, as for `open_replica`.
        max_restarts: How often to re-form. It must be equal on every rank.
        stable_after: An attempt that lasts this many seconds restores all the restarts. Or a
            function that says whether the attempt that has just failed does so.
        stop: Setting it calls `request_stop()`, after which no rank restarts. Between attempts
            it ends only this call.
        restart_timeout: Seconds for each assembly after the first. Defaults to `timeout`.
        options: The other arguments of `open_replica`. `on_event` is also given `Restarting`.

    Returns:
        What `body` returned. `None` if `shutdown()` cut it short, or if a stop came before it ran.

    Raises:
        AssemblyTimeout, BindError, JoinRefused, ChildStuck: These are never retried.
        NotNeeded: This process was a spare, and the replica ended well without it.
        Exception: The last attempt's `RankLost`, or this rank's own exception, once the restarts
            are spent or a stop was requested.
    """
    if not trio.lowlevel.in_trio_task():
        raise RuntimeError(
            "trio_replica.run_replica() runs under trio. Under asyncio, enter "
            "`trio_replica.aio.open_replica(...)` in a loop of your own."
        )
    check_arguments(body, max_restarts, stable_after, stop, options)
    runner = _Runner(
        body,
        {**options, "addr": addr, "restart_timeout": restart_timeout},
        Budget(max_restarts),
        stable_after,
        trio.Event() if stop is None else stop,
    )
    async with _when_set(runner.stop, runner.stop_now):
        return await runner.run()


class _Attempt:
    """What this rank has seen of one pause, one assembly and one run of the body."""

    def __init__(self) -> None:
        self.waiting = trio.CancelScope()  # Cancelled only before assembly.
        self.replica: Replica | None = None
        self.heard_of_stop: set[int] = set()  # On the leader: workers that came to tell it.
        self.spares: list[str] = []  # Hosts: of all spares on the leader, and on a spare its own.
        self.began = self.ended = math.inf

    @property
    def seconds(self) -> float:
        """From assembly to the verdict. Unlike the body's unwinding, that is alike on all ranks."""
        return min(self.ended, trio.current_time()) - self.began

    def observe(self, event: Event) -> None:
        if isinstance(event, Assembled):
            self.began = trio.current_time()
        elif isinstance(event, Ended):
            self.ended = trio.current_time()
        elif isinstance(event, StandingBy):
            self.spares.append(event.host)
        elif isinstance(event, Departed) and event.host in self.spares:
            self.spares.remove(event.host)
        elif (rank := late_stop.rank_that_heard(event)) is not None and self.began == math.inf:
            self.heard_of_stop.add(rank)
            self.waiting.cancel(f"rank {rank} says that the job was asked to stop")


class _Runner(Generic[T]):
    def __init__(
        self,
        body: Callable[[Replica], Awaitable[T]],
        options: dict[str, Any],
        budget: Budget,
        stable_after: float | Callable[[], bool],
        stop: trio.Event,
    ) -> None:
        self.stop = stop
        self._body = body
        self._budget = budget
        self._stable_after = stable_after
        self._on_event: Callable[[Event], object] | None = options.get("on_event")
        config = {**(options.get("config") or {}), MAX_RESTARTS_KEY: budget.max_restarts}
        self._options = {**options, "config": config, "on_event": self._observe}
        self._attempt = _Attempt()
        self._last_verdict: End | None = None
        self._last_spares: list[str] = []
        self._last_error: Exception | None = None

    async def run(self) -> T | None:
        pause = 0.0
        while True:
            self._attempt = attempt = _Attempt()
            if self.stop.is_set():
                self.stop_now()
            try:
                with attempt.waiting:
                    if pause:
                        await trio.sleep(pause)
                    return await self._run_block(attempt)
            except Exception as error:
                if (replica := attempt.replica) is None:  # It did not assemble.
                    was_a_spare = bool(attempt.spares)  # Then the job has failed without it.
                    if late_stop.is_from_the_leader(error) and not was_a_spare:
                        break
                    raise
                if not await self._should_restart(attempt, replica, error):
                    raise
                pause = self._plan_restart(attempt, replica, error)
            else:  # `attempt.waiting` was cancelled, by a worker's news or by our own `stop`.
                if attempt.heard_of_stop:
                    break
                return None
        await self._end_for_a_late_stop(attempt)
        return None

    async def _run_block(self, attempt: _Attempt) -> T | None:
        result = None
        async with open_replica(**self._options) as replica:
            attempt.replica = replica
            # Its traceback holds the old body's variables, such as a model.
            self._last_error = self._options["previous"] = None
            if attempt.waiting.cancel_called:  # In the very instant of assembly.
                await trio.lowlevel.checkpoint()
            try:
                await self._budget.agree(replica)
                result = await self._body(replica)
            finally:
                if self.stop.is_set():  # Perhaps so lately that no other task has run since.
                    self.stop_now()
            if replica.ending is None:
                await replica.finish()
        return result

    def _observe(self, event: Event) -> None:
        self._attempt.observe(event)
        if isinstance(event, Listening):
            self._options["bind"] = event.addr  # Workers come back to the port that port 0 picked.
        if self._on_event is not None:
            self._on_event(event)

    # Restarting

    async def _should_restart(self, attempt: _Attempt, replica: Replica, error: Exception) -> bool:
        """If not, this first tells those who could not know: spares, or after a late stop, all."""
        if replica.ending is not None and replica.ending.kind in _ENDED_ON_PURPOSE:
            return False
        if trio.current_effective_deadline() == -math.inf:
            return False  # We are cancelled, and the pause would lose this error.
        stable_after = self._stable_after
        if stable_after() if callable(stable_after) else attempt.seconds >= stable_after:
            self._budget.restore(replica.attempt)
        spares = attempt.spares if replica.is_leader else []
        is_spent = self._budget.is_spent and not _restart_is_free(replica)
        if is_spent or replica._member.stop_was_announced:
            await late_stop.tell(set(), spares, replica.rank, self._options)
            return False
        # From here on, the other ranks are going to restart.
        if self.stop.is_set() or replica._member.stop_was_requested:
            ranks = late_stop.ranks_to_tell(replica.rank, replica.nnodes, replica._member.end)
            await late_stop.tell(ranks, spares, replica.rank, self._options)
            return False
        is_stuck = any(isinstance(leaf, ChildStuck) for leaf in leaves(error))
        return not (is_stuck or replica._member.gave_notice)

    def _plan_restart(self, attempt: _Attempt, replica: Replica, error: Exception) -> float:
        """Return the seconds to pause first."""
        budget = self._budget
        # The time spent unwinding counts towards the pause, so that the ranks come back together.
        pause = budget.excuse() if _restart_is_free(replica) else budget.spend()
        pause = max(pause - max(trio.current_time() - attempt.ended, 0), 0)
        self._last_verdict, self._last_error = replica._member.end, error
        self._last_spares = attempt.spares
        self._options |= {"attempt": replica.attempt + 1, "previous": replica}
        if (timeout := self._options["restart_timeout"]) is not None:
            self._options["timeout"] = timeout
        event = Restarting(replica.attempt + 1, budget.spent, budget.max_restarts, pause, error)
        current_network().observe(event)
        _log_restart(replica, event)
        self._observe(event)
        return pause

    # Stopping

    def stop_now(self) -> None:
        if (replica := self._attempt.replica) is not None:
            replica.request_stop(f"rank {replica.rank} was asked to stop")
        else:
            self._attempt.waiting.cancel("run_replica was asked to stop")

    async def _end_for_a_late_stop(self, attempt: _Attempt) -> None:
        """Another rank has told us of a stop. End as we would have, had we heard of it in time."""
        text = "the replica will not re-form, because another rank was asked to stop"
        log(LOGGER, logging.WARNING, text, {"event": "stopped"})
        if attempt.heard_of_stop:
            given = {name: self._options.get(name) for name in ("addr", "rank", "nnodes")}
            ranks = late_stop.ranks_to_tell(
                0, Rendezvous.from_env(**given).nnodes, self._last_verdict
            )
            await late_stop.tell(ranks - attempt.heard_of_stop, self._last_spares, 0, self._options)
        if self._last_error is not None:
            raise self._last_error


def _restart_is_free(replica: Replica) -> bool:
    """Whether a rank had given notice. It is in the verdict, so that every rank counts alike."""
    return replica._member.end is not None and bool(replica._member.end.leaving)


def _log_restart(replica: Replica, event: Restarting) -> None:
    is_ours = not isinstance(event.error, RankLost)
    cause = describe_exception(event.error) if is_ours else str(event.error)
    which = f"restart {event.restart} of {event.max_restarts}"
    which = "re-forming, at no cost in restarts," if _restart_is_free(replica) else which
    text = f"{which} in {event.delay:.1f} s: {cause}"
    facts = {
        "event": "restarting",
        "rank": replica.rank,
        "nnodes": replica.nnodes,
        "attempt": event.attempt,
    }
    # The caller never sees this exception, so the log is the only place for its traceback.
    log(LOGGER, logging.WARNING, printable(text), facts, error=event.error if is_ours else None)


@protected_context_manager
async def _when_set(event: trio.Event, callback: Callable[[], None]) -> AsyncIterator[None]:
    """Call `callback` if `event` is set during this block. Exceptions come out bare."""

    @trio.lowlevel.enable_ki_protection
    async def watch() -> None:
        with watching:
            await event.wait()
            callback()

    outcome, watching = Outcome(), trio.CancelScope(shield=True)
    try:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(watch)
            with outcome.catch():
                yield
            watching.cancel()
    except BaseExceptionGroup as group:  # Only a Ctrl-C that landed as the nursery closed.
        outcome.keep(group.exceptions[0])
    outcome.raise_if(BaseException)
