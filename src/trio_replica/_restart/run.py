"""`run_replica()`, and the decision that each rank takes after a failed attempt.

No rank decides for the others, since the leader may be what was lost. Each decides alone, from
facts that all of them share: the count of restarts, which is agreed at assembly, and the verdict,
which says whether it is final. `call_off.py` deals with news that came too late for that.
"""

import logging
import math
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Generic, TypeVar, Unpack

import trio

from .._admission.observers import Outlook
from .._block import open_replica
from .._config.settings import ReplicaOptions, Settings, check_options
from .._errors import JoinRefused, RankLost, final_loss
from .._events import (
    Assembled,
    Departed,
    Ended,
    EndingKind,
    Event,
    Listening,
    RefusalReason,
    Refused,
    Restarting,
    StandingBy,
)
from .._log import LOGGER
from .._net.tcp import current_network
from .._process.child import ChildStuck
from .._replica.replica import Replica, own_words, set_forecast
from .._util.groups import leaves
from .._util.logs import log
from .._util.text import describe_exception, printable
from .._util.unwinding import call_after
from .._wire.messages import MAX_RESTARTS_KEY, Cause
from . import call_off
from .arguments import check_arguments

T = TypeVar("T")

_ENDED_ON_PURPOSE = (EndingKind.FINISHED, EndingKind.SHUTDOWN)
_FIRST_PAUSE_SECONDS = 0.1
_LONGEST_PAUSE_SECONDS = 5.0


async def run_replica(
    body: Callable[[Replica], Awaitable[T]],
    addr: str | None = None,
    *,
    max_restarts: int = 3,
    stable_after: float | Callable[[], bool] = 3600,
    stop: trio.Event | None = None,
    previous: Replica | None = None,
    **options: Unpack[ReplicaOptions],
) -> T | None:
    """Run `await body(replica)` in a block, and in a new block after each failure.

    For example::

        async def train(replica):
            state = load_checkpoint()
            ...

        await run_replica(train, max_restarts=3)

    After a loss, or an `Exception` from any rank's body, every rank pauses and re-forms. The pause
    is 0.1 s at first, and doubles up to 5 s. It counts from the failure, so cleanup is part of it.
    No body starts until every rank's last one has unwound. A process that replaces a lost one, the
    leader included, learns from the others how many restarts are spent. A leader on port 0 keeps
    the port that it got, but the port is closed during the pause.

    No rank restarts after `finish()`, `shutdown()`, `request_stop()` or `fail(..., final=True)`. A
    rank that is cancelled, or that gave notice, leaves, and the others wait for its replacement.

    A stop or a final failure may come too late for the verdict. Each rank is then told when it
    comes back to re-form, and raises its last error, or returns `None` if it has none. This rank
    and the leader stay for up to 30 s to tell them, but do not wait for a rank that was lost. A
    worker gives up on its leader after 3 s if that host answers no dial, and after the silence
    timeout if the leader gave no verdict. A rank that is not told waits out its `timeout`.

    A leader that gives up stays for up to 2 s to tell its spares. They raise the last `RankLost`,
    or `JoinRefused` with the reason `stopped` if they missed the failure. A spare that no leader
    tells raises at its deadline. That is the `RankLost` if it was final, or if `max_restarts` is 0
    and no rank gave notice. Otherwise it is `LeaderUnreachable`.

    Args:
        body: This rank's work. When it returns, `finish()` is called if the replica still runs.
        addr: The leader, as for `open_replica`.
        max_restarts: How often to re-form. It must be equal on every rank.
        stable_after: An attempt that lasts this many seconds, from assembly to its failure,
            restores all the restarts. Or a plain function with no arguments, which says whether
            the attempt that has just failed does so. Each rank decides by its own clock or
            function. If they disagree, some may give up while the others wait out their `timeout`.
        stop: Setting it calls `request_stop()`. Between attempts it ends only this call.
        previous, options: The other arguments of `open_replica`. `restart_timeout` is also the
            seconds for each assembly after the first, and `on_event` is also given `Restarting`.
            If it raises then, so does this call. `previous` and `attempt` are for the first block.

    Returns:
        What `body` returned. `None` if `shutdown()` cut it short, or if a stop came before it ran.

    Raises:
        AssemblyTimeout, BindError, JoinRefused, ChildStuck: These are never retried, and nor
            is a group that holds a `ChildStuck`.
        NotNeeded: This process was a spare, and the replica ended well without it.
        Exception: The last attempt's `RankLost`, or this rank's own exception, once the restarts
            are spent or the ending is final.
    """
    if not trio.lowlevel.in_trio_task():
        raise RuntimeError(
            "trio_replica.run_replica() runs under trio. Under asyncio, enter "
            "`trio_replica.aio.open_replica(...)` in a loop of your own."
        )
    check_arguments(body, max_restarts, stable_after, stop, options)
    if stop is None:
        stop = trio.Event()
    runner = _Runner(body, addr, previous, options, max_restarts, stable_after, stop)
    del previous
    async with call_after(stop.wait, runner.stop_now):
        return await runner.run()


class _Attempt:
    """What this rank has seen of one pause, one assembly and one run of the body."""

    def __init__(self) -> None:
        self.waiting = trio.CancelScope()  # Cancelled only before assembly.
        self.replica: Replica | None = None
        self.called_off_by: set[int] = set()  # On the leader: workers that came to tell it.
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
        elif isinstance(event, Refused) and event.reason is RefusalReason.STOPPED:
            self.called_off_by.add(event.rank or 0)


class _Runner(Generic[T]):
    def __init__(
        self,
        body: Callable[[Replica], Awaitable[T]],
        addr: str | None,
        previous: Replica | None,
        options: ReplicaOptions,
        max_restarts: int,
        stable_after: float | Callable[[], bool],
        stop: trio.Event,
    ) -> None:
        self.stop = stop
        self._body = body
        self._addr = addr
        self._previous = previous
        self._max_restarts = max_restarts
        self._stable_after = stable_after
        self._on_event = options.get("on_event")
        config = {**(options.get("config") or {}), MAX_RESTARTS_KEY: max_restarts}
        self._options: ReplicaOptions = {**options, "config": config, "on_event": self._observe}
        self._attempt = _Attempt()
        self._last_loss: RankLost | None = None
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
                return None  # Our own `stop` came before the assembly.
            except Exception as error:
                replica = attempt.replica
                if replica is None:  # It did not assemble.
                    if attempt.called_off_by:
                        await self._pass_on_the_call_off(attempt, error)
                    # A spare has no last error. For it, the job has failed all the same.
                    was_a_spare = bool(attempt.spares) and not attempt.called_off_by
                    if not _is_a_stop(error) or was_a_spare:
                        raise
                    break
                if _ended_on_purpose(replica) or trio.current_effective_deadline() == -math.inf:
                    raise  # If we are cancelled, a pause would lose this error.
                spent = 0 if self._was_stable(attempt) else replica.restarts
                if await self._end_if_final(attempt, replica, spent, error):
                    raise
                if own_words(replica).gave_notice or _has_a_stuck_child(error):
                    raise  # The others restart, and wait for our replacement.
                pause = self._plan_restart(attempt, replica, spent, error)
                del replica  # Or it would keep its unread messages throughout the next attempt.
        # Another rank has told us of a stop. End as we would have, had we heard of it in time.
        text = "the replica will not re-form, because another rank was asked to stop"
        log(LOGGER, logging.WARNING, text, {"event": "stopped"})
        if self._last_error is not None:
            raise self._last_error
        return None

    async def _run_block(self, attempt: _Attempt) -> T | None:
        result = None
        async with open_replica(self._addr, previous=self._previous, **self._options) as replica:
            attempt.replica = replica
            set_forecast(replica, partial(self._forecast, attempt, replica))
            # Its traceback holds the old body's variables, such as a model.
            self._last_error = self._previous = None
            if attempt.waiting.cancel_called:  # In the very instant of assembly.
                await trio.lowlevel.checkpoint()
            try:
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

    def _was_stable(self, attempt: _Attempt) -> bool:
        if callable(self._stable_after):
            return self._stable_after()
        return attempt.seconds >= self._stable_after

    def _wants_no_restart(self, replica: Replica) -> bool:
        own = own_words(replica)
        return self.stop.is_set() or own.asked_to_stop or own.final_failure is not None

    def _forecast(self, attempt: _Attempt, replica: Replica) -> Outlook:
        """What `_end_if_final` is going to decide on the leader, once the body has unwound."""
        loss = replica.loss
        if loss is None or loss.final or self._wants_no_restart(replica):
            return "ended"
        if replica.restarts < self._max_restarts or _restart_is_free(replica):
            return "restarting"
        if self._max_restarts == 0:
            return "ended"
        if callable(self._stable_after):
            # The program expects one call, after its body has unwound. An observer causes no other.
            return "stopping"
        return "restarting" if self._was_stable(attempt) else "ended"

    async def _end_if_final(
        self, attempt: _Attempt, replica: Replica, spent: int, error: Exception
    ) -> bool:
        """Return whether no rank is to restart. If so, first tell those who could not know."""
        loss, own = replica.loss, own_words(replica)
        is_spent = spent >= self._max_restarts and not _restart_is_free(replica)
        verdict_says_so = loss is not None and loss.final and own.leader_answered
        if is_spent or verdict_says_so:  # Every rank knows. Only the spares do not.
            await self._tell(set(), attempt, replica, None)
            return True
        if not self._wants_no_restart(replica):
            return False
        others = call_off.expected_back(range(replica.nnodes), loss) - {replica.rank}
        await self._tell(others, attempt, replica, own.final_failure)
        if own.final_failure and isinstance(error, RankLost):
            raise final_loss(own.final_failure) from error  # As the others will.
        return True

    async def _tell(
        self, ranks: set[int], attempt: _Attempt, replica: Replica, cause: Cause | None
    ) -> None:
        """A worker can tell only the leader, which then tells the rest."""
        if replica.is_leader and (ranks or attempt.spares):
            await call_off.tell_the_workers(self._as_rank(0), cause, ranks, attempt.spares)
        elif 0 in ranks:
            answered = own_words(replica).leader_answered
            await call_off.tell_the_leader(self._as_rank(replica.rank), cause, it_answered=answered)

    def _plan_restart(
        self, attempt: _Attempt, replica: Replica, spent: int, error: Exception
    ) -> float:
        """Return the seconds to pause first."""
        pause = _FIRST_PAUSE_SECONDS
        if not _restart_is_free(replica):
            pause = min(pause * 2.0 ** min(spent, 10), _LONGEST_PAUSE_SECONDS)
            spent += 1
        # The time spent unwinding counts towards the pause, so that the ranks come back together.
        pause = max(pause - max(trio.current_time() - attempt.ended, 0), 0)
        self._last_loss, self._last_error, self._last_spares = replica.loss, error, attempt.spares
        self._previous = replica
        self._options["attempt"], self._options["restarts"] = replica.attempt + 1, spent
        if self._options.get("restart_timeout") is not None:
            self._options["timeout"] = self._options["restart_timeout"]
        event = Restarting(replica.attempt + 1, spent, self._max_restarts, pause, error)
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

    async def _pass_on_the_call_off(self, attempt: _Attempt, error: Exception) -> None:
        """We lead, and a worker has ended the assembly with `error`. The rest must hear too."""
        cause = None
        if isinstance(error, RankLost):
            cause = Cause(error.rank, error.host, error.pid, error.detail, error.data)
        settings = self._as_rank(0)
        workers = call_off.expected_back(range(1, settings.me.nnodes), self._last_loss)
        untold = workers - attempt.called_off_by
        await call_off.tell_the_workers(settings, cause, untold, self._last_spares)

    def _as_rank(self, rank: int) -> Settings:
        return check_options(
            self._addr, None, {**self._options, "rank": rank, "preferred_rank": None}
        )


def _ended_on_purpose(replica: Replica) -> bool:
    return replica.ending is not None and replica.ending.kind in _ENDED_ON_PURPOSE


def _has_a_stuck_child(error: Exception) -> bool:
    return any(isinstance(leaf, ChildStuck) for leaf in leaves(error))


def _is_a_stop(error: Exception) -> bool:
    return isinstance(error, JoinRefused) and error.reason == RefusalReason.STOPPED


def _restart_is_free(replica: Replica) -> bool:
    """Whether a rank had given notice. It is in the verdict, so that every rank counts alike."""
    loss = replica.loss
    return loss is not None and bool(loss.leaving)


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
