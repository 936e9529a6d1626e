"""`Replica`: what the body of a block can ask of it."""

from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, final

import trio
from trio.lowlevel import enable_ki_protection

from .._config.rendezvous import Rendezvous
from .._errors import CollectiveMismatch, RankLost, rank_lost
from .._events import Ending, EndingKind
from .._protocol import limits
from .._protocol import messages as wire
from .._protocol.leader_endpoint import LeaderEndpoint
from .._protocol.values import TooLarge, json_copy, json_encode
from .._util.callbacks import check_handler
from .._util.seconds import check_seconds
from .._util.text import ExceptionText, clip, printable
from .._util.unwinding import protected_context_manager
from .channel import Channel
from .outbox import Outbox
from .questions import Answerer
from .session import Session


@dataclass(frozen=True, slots=True)
class Member:
    """One rank of a replica. `address` is the IP address at which the others can reach it."""

    rank: int
    host: str
    address: str
    pid: int


@final
class Replica:
    """This rank's handle on an assembled replica. `open_replica` makes it.

    The collectives are `barrier`, `broadcast`, `all_gather` and `finish`. All ranks call the
    same ones in the same order, one at a time. Their values are JSON, up to 1 MiB a result.
    """

    def __init__(self, session: Session) -> None:
        assert session.member.assembled is not None
        self._session = session
        self._member = session.member
        self._assembled = session.member.assembled
        self._outbox = Outbox(session)
        self._channels: dict[str, Channel] = {}
        self._in_collective = False
        self._cancelled_collective: str | None = None

    def __repr__(self) -> str:
        where = f"rank {self.rank} of {self.nnodes}"
        return f"<Replica {printable(self.id)}, {where}, {self._member.phase}>"

    @property
    def rendezvous(self) -> Rendezvous:
        return replace(self._session.settings.rendezvous, rank=self.rank)

    @property
    def rank(self) -> int:
        return self._member.me.rank

    @property
    def nnodes(self) -> int:
        return self._member.me.nnodes

    @property
    def is_leader(self) -> bool:
        return self.rank == 0

    @property
    def name(self) -> str:
        return self._session.settings.me.name

    @property
    def id(self) -> str:
        """The same on every rank, and new for each assembly."""
        return self._assembled.id

    @property
    def attempt(self) -> int:
        """The highest `attempt` that any rank gave."""
        return self._assembled.attempt

    @property
    def leader_host(self) -> str:
        """An IP address of the leader that is known to work from this rank."""
        return self._session.endpoint.leader_host

    @property
    def address(self) -> str:
        """The IP address at which the other ranks can reach this one."""
        return self._session.endpoint.address

    @property
    def ending(self) -> Ending | None:
        """The first cause of the replica's end, whatever the block raised.

        After a worker's own `fail` or `shutdown` it is that, until the leader's verdict is in.
        """
        return self._member.ending

    @property
    def loss(self) -> RankLost | None:
        """The whole verdict, if the replica has failed."""
        end = self._member.loss(cut_short=True)
        return None if end is None else rank_lost(end)

    @property
    def restarts(self) -> int:
        return self._assembled.restarts

    @enable_ki_protection
    async def members(self) -> tuple[Member, ...]:
        """Return who is there, in order of rank. The other ranks need not call this."""
        session, member = self._session, self._member
        await trio.lowlevel.checkpoint()
        session.read_waiting_if_one_peer()
        if member.end is None:
            session.act(member.roster.fetch())
        await session.wait_until(lambda: member.roster.complete or member.end)
        if not member.roster.complete:
            if member.finished:
                raise trio.ClosedResourceError("the replica has finished; call members() earlier")
            await session.raise_ended()
        return tuple(Member(rank, *who) for rank, who in enumerate(member.roster.ranks))

    def channel(self, name: str) -> Channel:
        """Return the channel of this name. Messages that came for it earlier have been kept."""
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

    async def answer_questions(self, handler: Callable[[str], Awaitable[object]]) -> None:
        """Answer each `ask_leader(addr, question)` with `await handler(question)`.

        This returns when the replica has finished. Only the leader is ever asked, one question at
        a time. An answer is JSON, up to 1 MiB. The handler's `Exception` is logged and told to the
        asker, and ends nothing. The handler is cancelled once nobody waits for its answer.
        """
        session = self._session
        check_handler(handler)
        await trio.lowlevel.checkpoint_if_cancelled()
        if isinstance(session.endpoint, LeaderEndpoint):
            await Answerer(session, session.endpoint, handler).run()
        else:
            await session.wait_until(lambda: self._member.end)
        if not self._member.finished:
            await session.raise_ended()
        await trio.lowlevel.cancel_shielded_checkpoint()

    # Collectives

    async def barrier(self) -> None:
        """Return when every rank has called this."""
        await self._collective(wire.Call("barrier"))

    async def broadcast(self, value: object = None, *, root: int = 0) -> Any:
        """Return a copy of the `value` of rank `root`, on every rank."""
        if not isinstance(root, int) or not 0 <= root < self.nnodes:
            raise ValueError(f"root must be a rank from 0 to {self.nnodes - 1}, not {root!r}")
        mine = value if root == self.rank else None
        return await self._collective(_call_with("broadcast", mine, int(root)))

    async def all_gather(self, value: object) -> list[Any]:
        """Return a copy of every rank's `value`, in order of rank."""
        values: list[Any] = await self._collective(_call_with("all_gather", value))
        return values

    async def finish(self) -> None:
        """Say that this rank's work is done, and wait until every rank's is.

        The replica has then ended, and nothing cancels the rest of the block.
        """
        await self._collective(wire.Call("finish"))
        # After this the body may block the loop, so the leader must have nothing left to relay.
        await self._session.wait_until(lambda: not self._session.endpoint.still_delivering)

    @enable_ki_protection
    async def _collective(self, call: wire.Call) -> Any:
        if self._in_collective:
            raise trio.BusyResourceError("another task of this rank is already in a collective")
        session, member = self._session, self._member
        if self._cancelled_collective and member.end is None:
            # The others would pair this call with the one that we walked away from.
            detail = f"it called {call.op}() after a cancelled {self._cancelled_collective}()"
            self._leave(wire.Leave(EndingKind.CANCELLED, detail))
        self._in_collective, answer = True, None
        try:
            await trio.lowlevel.checkpoint_if_cancelled()
            if member.end is None:
                session.act(member.call(call))
                if session.answer is None and member.end is None:
                    await session.wait_until(lambda: session.answer or member.end)
                else:
                    await trio.lowlevel.cancel_shielded_checkpoint()
                answer, session.answer = session.answer, None
            else:
                await trio.lowlevel.cancel_shielded_checkpoint()
        except BaseException:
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
        if call.op != "finish" or not member.finished:
            await session.raise_ended()

    # Silence

    @protected_context_manager
    async def allow_silence(self, seconds: float) -> AsyncIterator[None]:
        """Announce that this rank may block its event loop for up to `seconds`.

        Its death, or its host's, is still noticed meanwhile. Entering takes a round trip.
        """
        session, endpoint = self._session, self._session.endpoint
        until = trio.current_time() + min(check_seconds("seconds", seconds), limits.MAX_SECONDS)
        await trio.lowlevel.checkpoint()
        session.read_waiting()
        session.perform(endpoint.begin_silence(until, trio.current_time()))
        try:
            with trio.move_on_after(endpoint.me.silence_timeout):
                for peer, transport in list(session.transports.items()):
                    await session.wait_until(partial(endpoint.ready_for_silence, peer))
                    await transport.flushed()
            yield
        finally:
            session.read_waiting()
            session.perform(endpoint.end_silence(until, trio.current_time()))

    # Ending

    @enable_ki_protection
    def request_stop(self, reason: str = "") -> None:
        """Wake `stop_requested` on every rank. This cancels nothing."""
        reason = _as_detail("reason", reason)
        self._session.read_waiting()
        self._session.act(self._member.request_stop(reason))

    @enable_ki_protection
    async def stop_requested(self) -> str:
        """Wait until some rank has called `request_stop`, and return the first reason."""
        session, member = self._session, self._member
        if member.stop_reason is not None:
            await trio.lowlevel.checkpoint()
        await session.wait_until(
            lambda: (
                member.stop_reason is not None
                or session.body_scope.cancel_called
                or session.closed.is_set()
            )
        )
        if member.stop_reason is None:
            await session.raise_ended()
        return member.stop_reason

    @enable_ki_protection
    def give_notice(self) -> None:
        """Say that this rank will not come back, as when its machine is about to be taken away.

        The replica goes on. When a loss ends it, a spare may take this seat at once, and
        `run_replica` spends no restart.
        """
        self._session.read_waiting()
        self._session.act(self._member.give_notice())

    @enable_ki_protection
    def shutdown(self, reason: str = "") -> None:
        """Cut every rank's block short, on purpose and with no exception.

        Do not call this in `finally`, where it would hide a crash.
        """
        self._leave(wire.Leave(EndingKind.SHUTDOWN, _as_detail("reason", reason)))

    @enable_ki_protection
    def fail(self, detail: str, *, data: object = None, final: bool = False) -> None:
        """Report this rank's failure now. Every block raises `RankLost`, carrying `data`."""
        limit = limits.MAX_FAILURE_DATA_BYTES
        try:
            data = json_copy(data, limit)
        except TooLarge:
            raise ValueError(f"data is over {limit} bytes; send less") from None
        exception = isinstance(detail, ExceptionText)
        detail = _as_detail("detail", detail)
        self._leave(wire.Leave(EndingKind.RAISED, detail, data, exception=exception, final=final))

    def _leave(self, cause: wire.Leave) -> None:
        self._session.read_waiting()
        self._session.act(self._member.leave(cause))


def as_previous(replica: Replica | None) -> wire.Previous | None:
    if not isinstance(replica, Replica | None):
        raise TypeError(f"previous must be the Replica of an earlier block, not {replica!r}")
    return None if replica is None else replica._member.as_previous()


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
