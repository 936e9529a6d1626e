"""`open_replica()`, and the `Replica` that it yields. Start reading here."""

import math
import ssl
from collections.abc import AsyncIterator, Callable, Mapping
from typing import Any, NoReturn, final

import trio
from trio.lowlevel import enable_ki_protection

from .._config.rendezvous import Rendezvous
from .._config.settings import check_seconds, check_settings
from .._errors import CollectiveMismatch
from .._events import Ending, EndingKind, Event
from .._protocol import limits
from .._protocol import messages as wire
from .._protocol.values import json_copy, json_size
from .._util.text import clip, printable
from .._util.unwinding import protected_context_manager
from . import explain
from .leader import Leader
from .role import Role
from .worker import Worker


@protected_context_manager
async def open_replica(
    addr: str | None = None,
    *,
    rank: int | None = None,
    nnodes: int | None = None,
    timeout: float | None = 300,
    silence_timeout: float = 10,
    name: str | None = None,
    attempt: int = 0,
    config: Mapping[str, Any] | None = None,
    secret: str | bytes | None = None,
    tls: ssl.SSLContext | None = None,
    bind: str | None = None,
    on_event: Callable[[Event], object] | None = None,
) -> AsyncIterator["Replica"]:
    """Enter once every rank is here, and be cancelled as soon as one is lost.

    Args:
        addr: The leader, as `host:port`. This, `rank`, `nnodes` and `name` default to what
            the scheduler's variables say; without any, the replica is a single node.
        rank: 0 for the leader, which listens. The others dial it.
        nnodes: How many ranks there are, the leader included.
        timeout: Seconds for assembly. Zero or less means the default, `math.inf` no limit.
        silence_timeout: Seconds without a word before a peer is lost.
        name: Ranks with another name are refused, so that two jobs do not mix.
        attempt: How often this rank has re-formed.
        config: JSON that must be equal on every rank.
        secret: What both sides must prove they know. Defaults to `$TRIO_REPLICA_SECRET`.
        tls: A server's context on the leader, a client's on workers.
        bind: Where the leader listens, when that differs from `addr`.
        on_event: Called with each `Event`. Its exception counts as the body's.

    Raises:
        AssemblyTimeout, BindError, JoinRefused: The body never ran.
        RankLost: The replica failed. If the body raised too, its exception comes out instead.
    """
    settings = check_settings(
        addr, rank, nnodes, timeout, silence_timeout, name,
        attempt, config, secret, tls, bind, on_event,
    )  # fmt: skip
    role = Leader(settings) if settings.rendezvous.is_leader else Worker(settings)
    # No exception may enter the nursery, which would wrap it. It waits in `outcome` instead.
    outcome = role.outcome
    try:
        with trio.fail_after(settings.rendezvous.timeout) as assembly:
            async with trio.open_nursery() as nursery:
                with outcome.catch(), role.block:  # A loss cancels `role.block`.
                    await role.gather(nursery)  # Starts the listener and the liveness tasks.
                    assembly.deadline = math.inf
                    if assembly.cancel_called:  # It fired in this very instant.
                        await trio.lowlevel.checkpoint()
                    role.enter()
                    with outcome.catch(cancellation=False):
                        yield Replica(role)
                with outcome.catch():
                    await role.leave(timed_out=assembly.cancel_called)
            outcome.raise_if(trio.Cancelled)  # On to its own scope: `assembly`, or the caller's.
    except trio.TooSlowError:
        outcome.keep(role.timeout_error())
    except BaseExceptionGroup as group:  # Only a Ctrl-C that landed as the nursery closed.
        outcome.keep(group.exceptions[0])
    role.raise_outcome()


@final
class Replica:
    """This rank's handle on an assembled replica. `open_replica` makes it.

    The collectives are `barrier`, `broadcast`, `all_gather` and `finish`. All ranks call the
    same ones in the same order, one at a time. Their values are JSON, up to 1 MiB a result.
    """

    def __init__(self, role: Role) -> None:
        assert role.member.assembled is not None
        self._role = role
        self._member = role.member
        self._assembled = role.member.assembled
        self._in_collective = False
        self._cancelled_collective: str | None = None
        self._silences: list[float] = []

    def __repr__(self) -> str:
        where = f"rank {self.rank} of {self.nnodes}"
        return f"<Replica {printable(self.id)}, {where}, {self._member.phase}>"

    @property
    def rendezvous(self) -> Rendezvous:
        return self._role.settings.rendezvous

    @property
    def rank(self) -> int:
        return self.rendezvous.rank

    @property
    def nnodes(self) -> int:
        return self.rendezvous.nnodes

    @property
    def is_leader(self) -> bool:
        return self.rendezvous.is_leader

    @property
    def name(self) -> str:
        return self._role.settings.me.name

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
        return self._role.leader_host

    @property
    def ending(self) -> Ending | None:
        """The first cause of the replica's end, whatever the block raised.

        After a worker's own `fail` or `shutdown` it is that, until the leader's verdict is in.
        """
        end = self._member.end
        return None if end is None else Ending(EndingKind(end.kind), end.rank, end.detail)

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

    @enable_ki_protection
    async def _collective(self, call: wire.Call) -> Any:
        if self._in_collective:
            raise trio.BusyResourceError("another task of this rank is already in a collective")
        role, member = self._role, self._member
        if self._cancelled_collective and member.end is None:
            # The others would pair this call with the one that we walked away from.
            detail = f"it called {call.op}() after a cancelled {self._cancelled_collective}()"
            role.report(wire.Leave(EndingKind.CANCELLED, detail))
        self._in_collective, answer = True, None
        try:
            await trio.lowlevel.checkpoint_if_cancelled()
            if member.end is None:
                member.call()
                role.tell_leader(call)
                if member.awaiting_answer and member.end is None:
                    await role.wait_until(lambda: member.answer or member.end)
                else:
                    await trio.lowlevel.cancel_shielded_checkpoint()
                answer, member.answer = member.answer, None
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
                raise ValueError(f"{printable(detail)}. Send a path or an address instead.")
        if call.op != "finish" or not self._finished():
            await self._raise_ended()

    def _finished(self) -> bool:
        return self._member.end is not None and self._member.end.kind == EndingKind.FINISHED

    async def _raise_ended(self) -> NoReturn:
        await trio.lowlevel.checkpoint()
        # Not cancelled, so the caller is shielded or outside the block. It must not hang.
        if not self._role.closed and (loss := self._member.loss(cut_short=True)):
            raise explain.rank_lost(loss)
        raise trio.ClosedResourceError("the replica has ended; to form it again, enter a new block")

    # Silence

    @protected_context_manager
    async def allow_silence(self, seconds: float) -> AsyncIterator[None]:
        """Announce that this rank may block its event loop for up to `seconds`.

        Its death, or its host's, is still noticed meanwhile. Entering takes a round trip.
        """
        until = trio.current_time() + check_seconds("seconds", seconds)
        await trio.lowlevel.checkpoint()
        self._silences.append(until)
        try:
            self._announce_silence()
            with trio.move_on_after(self._role.settings.me.silence_timeout):
                for lifeline in list(self._role.lifelines.values()):
                    await lifeline.excuses.wait_until_heard()
            yield
        finally:
            self._silences.remove(until)
            self._announce_silence()

    def _announce_silence(self) -> None:
        until = max(self._silences, default=-math.inf)
        for lifeline in self._role.lifelines.values():
            lifeline.excuses.announce(until)

    # Ending

    @enable_ki_protection
    def request_stop(self, reason: str = "") -> None:
        """Wake `stop_requested` on every rank. This cancels nothing."""
        stop = wire.Stop(_as_detail("reason", reason))
        if self._member.request_stop(stop):
            self._role.tell_leader(stop)
        self._role.changed()

    @enable_ki_protection
    async def stop_requested(self) -> str:
        """Wait until some rank has called `request_stop`, and return the first reason."""
        role, member = self._role, self._member
        if member.stop_reason is not None:
            await trio.lowlevel.checkpoint()
        await role.wait_until(
            lambda: member.stop_reason is not None or role.block.cancel_called or role.closed
        )
        if member.stop_reason is None:
            await self._raise_ended()
        return member.stop_reason

    @enable_ki_protection
    def shutdown(self, reason: str = "") -> None:
        """Cut every rank's block short, on purpose and with no exception.

        Do not call this in `finally`, where it would hide a crash.
        """
        self._role.report(wire.Leave(EndingKind.SHUTDOWN, _as_detail("reason", reason)))

    @enable_ki_protection
    def fail(self, detail: str, *, data: object = None) -> None:
        """Report this rank's failure now. Every block raises `RankLost`, carrying `data`."""
        data = json_copy(data)
        if json_size(data) > limits.MAX_FAILURE_DATA_BYTES:
            raise ValueError(f"data is over {limits.MAX_FAILURE_DATA_BYTES} bytes; send less")
        self._role.report(wire.Leave(EndingKind.RAISED, _as_detail("detail", detail), data))


def _call_with(op: wire.Operation, value: object, root: int = 0) -> wire.Call:
    value = json_copy(value)
    if (size := json_size(value)) > limits.MAX_RESULT_BYTES:
        return wire.Call(op, root, oversize=size)  # So that every caller raises, not just this.
    return wire.Call(op, root, value)


def _as_detail(what: str, text: str) -> str:
    if not isinstance(text, str):
        raise TypeError(f"{what} must be a string, not {type(text).__name__}")
    return clip(text, limits.MAX_DETAIL_CHARS)
