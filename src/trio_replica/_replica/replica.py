"""`Replica`: what the body of a block can ask of it."""

from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple, final

import trio
from trio.lowlevel import enable_ki_protection

from .._admission.observers import Outlook
from .._config.rendezvous import Rendezvous
from .._errors import CollectiveMismatch, RankLost, rank_lost
from .._events import Ending, EndingKind
from .._seats.leader import SeatingLeader
from .._seats.plan import previous_of
from .._util.callbacks import check_handler
from .._util.seconds import check_seconds
from .._util.text import ExceptionText, clip, printable
from .._util.unwinding import call_after, protected_context_manager
from .._wire import limits
from .._wire import messages as wire
from .._wire.values import TooLarge, json_copy, json_encode
from .channel import Channel, Outbox
from .session import Session, now, raise_ended, read_waiting_if_one_peer

_BARRIER, _FINISH = wire.Call("barrier"), wire.Call("finish")


@dataclass(frozen=True, slots=True)
class Member:
    """One rank of a replica, as `Replica.members` lists it.

    Attributes:
        rank: Its place in the replica.
        host, pid: Its host's own name, and its process there.
        address: The IP address at which the other ranks can reach it.
    """

    rank: int
    host: str
    address: str
    pid: int


@final
class Replica:
    """This rank's handle on an assembled replica. `open_replica` makes it.

    The collectives are `barrier`, `broadcast`, `all_gather` and `finish`. All ranks call the same
    ones in the same order, one at a time. `barrier` says what they all raise. For messages between
    particular ranks, at any time, there is `channel`.

    A `reason` or `detail` that you give is cut at 4,096 characters.

    The properties can still be read after the block.
    """

    def __init__(self, session: Session) -> None:
        assert session.rules.assembled is not None
        self._session = session
        self._rules = session.rules
        self._services = session.rules.services
        self._assembled = session.rules.assembled
        self._channels: dict[str, Channel] = {}
        self._in_collective = False
        self._cancelled_collective: str | None = None
        self._final_failure: wire.Cause | None = None

    def __repr__(self) -> str:
        where = f"rank {self.rank} of {self.nnodes}"
        return f"<Replica {printable(self.id)}, {where}, {self._rules.phase}>"

    @property
    def rendezvous(self) -> Rendezvous:
        """The settings with which this rank found the replica. Its `rank` is always a number."""
        return replace(self._session.settings.rendezvous, rank=self.rank)

    @property
    def rank(self) -> int:
        """This process's place, from 0 to `nnodes - 1`."""
        return self._rules.me.rank

    @property
    def nnodes(self) -> int:
        """How many ranks there are, the leader included."""
        return self._rules.me.nnodes

    @property
    def is_leader(self) -> bool:
        """Whether this is rank 0."""
        return self.rank == 0

    @property
    def name(self) -> str:
        """The name that every rank gave, or that came from the scheduler. It may be `""`."""
        return self._rules.me.name

    @property
    def id(self) -> str:
        """The same on every rank, and new for each assembly. No message passes between two."""
        return self._assembled.id

    @property
    def attempt(self) -> int:
        """The highest `attempt` that any rank gave. So a newcomer learns it from the survivors."""
        return self._assembled.attempt

    @property
    def restarts(self) -> int:
        """How many of the earlier attempts count against a limit. It is the same on every rank.

        It comes from the ranks that gave `restarts`, and is 0 if none did. Under `run_replica` it
        is how much of `max_restarts` is spent.
        """
        return self._assembled.restarts

    @property
    def leader_host(self) -> str:
        """An IP address of the leader that is known to work from this rank."""
        return self._rules.leader_host

    @property
    def address(self) -> str:
        """The IP address at which the other ranks can reach this one.

        It is that of this rank's end of its connection to the leader. A worker on the leader's host
        has the leader's address.
        """
        return self._rules.address

    @property
    def ending(self) -> Ending | None:
        """The first cause of the replica's end, whatever the block raised. `None` while it runs.

        After a worker's own `fail` or `shutdown` it is that, until the leader's verdict is in.
        """
        return self._rules.ending

    @property
    def loss(self) -> RankLost | None:
        """The whole verdict if the replica has failed, as the error that its blocks raise.

        A body can read this while it unwinds, to learn who was lost and with what `data`. It is
        `None` while the replica runs, and after it has finished or shut down. Like `ending`, it
        may change once, when the leader's verdict replaces this rank's own cause.
        """
        end = self._rules.loss(cut_short=True)
        return None if end is None else rank_lost(end)

    @enable_ki_protection
    async def members(self) -> tuple[Member, ...]:
        """Return who is there, in order of rank. The other ranks need not call this.

        The first call asks the leader, so it must come before the replica ends. Otherwise it raises
        `RankLost` or `trio.ClosedResourceError`, as `barrier` does.
        """
        session, rules, members = self._session, self._rules, self._services.members
        await trio.lowlevel.checkpoint()
        read_waiting_if_one_peer(session)
        if rules.end is None:
            members.fetch(rules, now(session))
            session.perform()
        await session.wait_until(lambda: members.complete or rules.end)
        if not members.complete:
            if rules.finished:
                raise trio.ClosedResourceError("the replica has finished; call members() earlier")
            await raise_ended(session)
        return tuple(Member(rank, *who) for rank, who in enumerate(members.ranks))

    def channel(self, name: str) -> Channel:
        """Return the channel of this name. Messages that came for it earlier have been kept.

        Raises:
            ValueError: The name is over 1,024 characters, or this rank has used 256 names already.
        """
        if not isinstance(name, str):
            raise TypeError(f"a channel's name must be a string, not {name!r}")
        if name not in self._channels:
            if clip(name, limits.MAX_NAME_CHARS) != name:
                longest = limits.MAX_NAME_CHARS
                raise ValueError(
                    f"a channel's name must be valid text of up to {longest} characters"
                )
            if len(self._channels) == limits.MAX_CHANNELS:
                raise ValueError(
                    f"a rank may use {limits.MAX_CHANNELS} channels, and {name!r} is one more. "
                    "Put what varies in the value and not in the name, or use ask()."
                )
            self._channels[name] = Channel(self._session, self._outbox, str.__str__(name))
        return self._channels[name]

    @cached_property
    def _outbox(self) -> Outbox:
        return Outbox(self._session)

    async def answer_questions(self, handler: Callable[[str], Awaitable[object]]) -> None:
        """Answer each `ask_leader(addr, question)` with `await handler(question)`.

        This returns when the replica has finished. Only the leader is ever asked, one question at
        a time. An answer is JSON, up to 1 MiB. The handler's `Exception` is logged and told to the
        asker, and ends nothing. The handler is cancelled when the asker leaves, or 30 s after the
        question came.

        Raises:
            trio.BusyResourceError: Another task is already answering.
            RankLost, trio.ClosedResourceError: As for `barrier`.
        """
        session, rules = self._session, self._rules
        check_handler(handler)
        await trio.lowlevel.checkpoint_if_cancelled()
        wait_for_the_end = partial(session.wait_until, lambda: rules.end)
        if isinstance(rules, SeatingLeader) and rules.end is None:
            with trio.CancelScope() as answering:
                async with call_after(wait_for_the_end, answering.cancel):
                    await session.questions.answer(rules, handler)
        await wait_for_the_end()
        if not rules.finished:
            await raise_ended(session)
        await trio.lowlevel.cancel_shielded_checkpoint()

    # Collectives

    async def barrier(self) -> None:
        """Return when every rank has called this.

        A call cannot be taken back. If it is cancelled, the other ranks still count it, so this
        rank's next collective ends the replica. The same goes for every collective. One whose
        result arrives before the verdict does returns as usual.

        Raises:
            CollectiveMismatch: Every rank has called a collective, but not all the same one. Every
                caller raises this, and the replica goes on.
            trio.BusyResourceError: Another task of this rank is in a collective.
            RankLost: The replica has failed, and the caller is shielded from the cancellation.
            trio.ClosedResourceError: The replica has ended in another way, or the block is over.
        """
        await self._collective(_BARRIER)

    async def broadcast(self, value: object = None, *, root: int = 0) -> Any:
        """Return a copy of the `value` of rank `root`, on every rank. The others' are ignored.

        For example::

            port = await replica.broadcast(pick_a_port() if replica.is_leader else None)

        This raises what `all_gather` does.
        """
        if not isinstance(root, int) or not 0 <= root < self.nnodes:
            raise ValueError(f"root must be a rank from 0 to {self.nnodes - 1}, not {root!r}")
        mine = value if root == self.rank else None
        return await self._collective(_call_with("broadcast", mine, int(root)))

    async def all_gather(self, value: object) -> list[Any]:
        """Return a copy of every rank's `value`, in order of rank.

        The leader sends the whole result to every rank, which limits this to a few thousand ranks.
        It raises what `barrier` does, and these as well.

        Raises:
            TypeError, ValueError: `value` is not finite JSON with string keys, is nested over 64
                deep, or holds an integer of over 4,096 bits. Nothing was sent. A tuple counts as
                a list.
            ValueError: The result would be over 1 MiB. Every caller raises this.
        """
        values: list[Any] = await self._collective(_call_with("all_gather", value))
        return values

    async def finish(self) -> None:
        """Say that this rank's work is done, and wait until every rank's is.

        The replica has then ended well, and nothing cancels the rest of the block. The last rank
        to be done may just leave its block instead. On the leader, this returns once every
        channel's messages have been passed on. It raises what `barrier` does.
        """
        await self._collective(_FINISH)
        # After this the body may block the loop, so the leader must have nothing left to relay.
        await self._session.wait_until(lambda: not self._rules.is_delivering)

    @enable_ki_protection
    async def _collective(self, call: wire.Call) -> Any:
        if self._in_collective:
            raise trio.BusyResourceError("another task of this rank is already in a collective")
        if self._cancelled_collective and self._rules.end is None:
            # The others would pair this call with the one that we walked away from.
            detail = f"it called {call.op}() after a cancelled {self._cancelled_collective}()"
            self._leave(wire.Leave(EndingKind.CANCELLED, detail))
        self._in_collective = True
        try:
            answer = await self._call_and_wait(call)
        except BaseException:  # A cancellation, or Ctrl-C.
            self._cancelled_collective = call.op
            raise
        finally:
            self._in_collective = False
        match answer:
            case wire.Result():
                return answer.value
            case wire.CallFailed("mismatch", detail):
                advice = "Every rank must call the same collectives in the same order."
                raise CollectiveMismatch(f"{printable(detail)}. {advice}")
            case wire.CallFailed(_, detail):
                raise ValueError(
                    f"{printable(detail)}. It may be larger, since counting stops at the limit. "
                    "Send a path or an address instead."
                )
        if call.op == "finish" and self._rules.finished:  # The verdict is its answer.
            return None
        await raise_ended(self._session)

    async def _call_and_wait(self, call: wire.Call) -> wire.Result | wire.CallFailed | None:
        """`None` means that the replica has ended. An answer that has come is never cancelled."""
        session, rules, collectives = self._session, self._rules, self._services.collectives
        await trio.lowlevel.checkpoint_if_cancelled()
        if rules.end is not None:
            await trio.lowlevel.cancel_shielded_checkpoint()
            return None
        collectives.call(rules, call, trio.current_time())
        session.perform()
        if collectives.answer or rules.end:  # We lead, and were the last to call.
            await trio.lowlevel.cancel_shielded_checkpoint()
        else:
            await session.wait_until(lambda: collectives.answer or rules.end)
        answer, collectives.answer = collectives.answer, None
        return answer

    # Silence

    @protected_context_manager
    async def allow_silence(self, seconds: float) -> AsyncIterator[None]:
        """Announce that this rank may block its event loop for up to `seconds`, a finite number.

        Its death, or its host's, is still noticed meanwhile. Entering takes a round trip::

            async with replica.allow_silence(600):
                model = load_model()  # No await for minutes.

        The others notice its death at once, and its host's within about the silence timeout. This
        rank learns of a loss only when it wakes. While the leader blocks, no worker can hear of
        another's loss.
        """
        session, rules, silence = self._session, self._rules, self._services.silence
        until = trio.current_time() + min(check_seconds("seconds", seconds), limits.MAX_SECONDS)
        await trio.lowlevel.checkpoint()
        session.read_waiting()
        silence.begin(rules, until, trio.current_time())
        session.perform()
        try:
            with trio.move_on_after(rules.me.silence_timeout):
                for transport, link in list(rules.links.items()):
                    await session.wait_until(partial(silence.peer_is_ready, rules, link))
                    await transport.flushed()
            yield
        finally:
            session.read_waiting()
            silence.end(rules, until, trio.current_time())
            session.perform()

    # Ending

    @enable_ki_protection
    def request_stop(self, reason: str = "") -> None:
        """Wake `stop_requested` on every rank, so that each can wind its work down.

        This cancels nothing, but after it `run_replica` does not restart. If the replica finishes
        before the leader hears the request, it wakes only this rank.
        """
        reason = _as_detail("reason", reason)
        self._session.read_waiting()
        self._services.notices.request_stop(self._rules, reason, now(self._session))
        self._session.perform()

    @enable_ki_protection
    async def stop_requested(self) -> str:
        """Wait until some rank has called `request_stop`, and return the first reason.

        Any number of tasks may wait, and cancelling one changes nothing. If the replica fails or
        the block ends first, this raises `RankLost` or `trio.ClosedResourceError`, as `barrier`.
        """
        session = self._session
        stop_reason = partial(self._services.notices.stop_reason, self._rules)
        if stop_reason() is not None:
            await trio.lowlevel.checkpoint()
        await session.wait_until(
            lambda: stop_reason() is not None or session.body_scope.cancel_called or session.closed
        )
        reason = stop_reason()
        if reason is None:
            await raise_ended(session)
        return reason

    @enable_ki_protection
    def give_notice(self) -> None:
        """Say that this rank will not come back, as when its machine is about to be taken away.

        The replica goes on. When a loss ends it, `RankLost.leaving` lists this rank, a spare may
        take its seat at once, and `run_replica` spends no restart. Notice has no such effect if
        the replica has already ended, or if this rank leads and is then killed.

        A process can also give its seat to a spare, and stay as the last spare itself. After the
        `RankLost`, call `run_replica` or `open_replica` again, with `rank="auto"` and this replica
        as `previous`, even if the rank was fixed. Until it has held a seat again, the process is
        then last in line:

        - Its old rank and its `preferred_rank` count for nothing.
        - It gets only a seat that is still empty after `seat_timeout`, or shortly before it, the
          leader or a survivor would give up. Of two such processes, one that has been a spare
          since its notice goes first.
        - It never leads. If it was rank 0, the replica needs another process at that address.
        """
        self._session.read_waiting()
        self._services.notices.give_notice(self._rules, now(self._session))
        self._session.perform()

    @enable_ki_protection
    def shutdown(self, reason: str = "") -> None:
        """Cut every rank's block short, on purpose and with no exception.

        The blocks still raise `RankLost` if the leader heard of a loss first. Do not call this in
        `finally`, where it would hide a crash.

        Only the leader can tell the other ranks. So a worker's block raises `RankLost` against
        rank 0 if the leader has not answered within 0.75 s of the body's end. If the leader is
        inside `allow_silence`, the block waits until it wakes or overruns its time. To wait less,
        put a cancel scope around the block.
        """
        self._leave(wire.Leave(EndingKind.SHUTDOWN, _as_detail("reason", reason)))

    @enable_ki_protection
    def fail(self, detail: str, *, data: object = None, final: bool = False) -> None:
        """Report this rank's failure now, without waiting for its body to unwind.

        Every body is cancelled, and every block raises `RankLost`, unless another cause came first.

        Args:
            detail: What went wrong.
            data: JSON of up to 64 KiB, which becomes `RankLost.data`.
            final: Whether no restart can help. Under `run_replica` every rank then raises this
                failure, even if the replica had already ended for another cause.
        """
        limit = limits.MAX_FAILURE_DATA_BYTES
        try:
            data = json_copy(data, limit)
        except TooLarge:
            raise ValueError(f"data is over {limit} bytes; send less") from None
        exception = isinstance(detail, ExceptionText)
        detail, me = _as_detail("detail", detail), self._rules.me
        if final and self._final_failure is None:
            self._final_failure = wire.Cause(me.rank, me.host, me.pid, detail, data)
        self._leave(wire.Leave(EndingKind.RAISED, detail, data, exception, bool(final)))

    def _leave(self, cause: wire.Leave) -> None:
        self._session.read_waiting()
        self._rules.leave(cause, now(self._session))
        self._session.perform()


class OwnWords(NamedTuple):
    """What a rank said of the next attempt. It may have come too late for the verdict."""

    gave_notice: bool
    asked_to_stop: bool
    final_failure: wire.Cause | None
    leader_answered: bool


def own_words(replica: Replica) -> OwnWords:
    notices = replica._services.notices
    return OwnWords(
        notices.gave_notice,
        notices.stop_was_requested,
        replica._final_failure,
        replica._rules.has_verdict,
    )


def gave_notice_on(replica: Replica | None) -> bool:
    return isinstance(replica, Replica) and own_words(replica).gave_notice


def set_forecast(replica: Replica, forecast: Callable[[], Outlook]) -> None:
    """`forecast` is called for each observer that asks between the verdict and the block's end."""
    replica._session.forecast = forecast


def as_previous(replica: Replica | None) -> wire.Previous | None:
    if replica is None:
        return None
    if not isinstance(replica, Replica):
        raise TypeError(f"previous must be the Replica of an earlier block, not {replica!r}")
    return previous_of(replica._rules)


def _call_with(op: wire.Operation, value: object, root: int = 0) -> wire.Call:
    if value is None:
        return wire.Call(op, root)
    try:
        return wire.Call(op, root, json_encode(value, limits.MAX_RESULT_BYTES))
    except TooLarge as error:
        return wire.Call(op, root, oversize=error.size)  # So every caller raises, not just this.


def _as_detail(what: str, text: str) -> str:
    if not isinstance(text, str):
        raise TypeError(f"{what} must be a string, not {type(text).__name__}")
    return clip(text, limits.MAX_DETAIL_CHARS)
