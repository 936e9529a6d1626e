"""`open_replica()`, and the tasks that run inside it. Start reading here.

The tasks only move bytes and sleep. What the bytes mean, and when to wake, is decided by the
rules in `_protocol`. A `Session` stands between the two. When a worker is killed:

1. Its kernel closes its connection, and the leader's `watch` task reads the end of the stream.
2. `LeaderState.lost` makes that the verdict, and tells every rank, the leader's own included.
3. Each rank's `MemberState` answers the verdict with the effect `CancelBody`.
4. `Session.perform` carries that out: it cancels `session.body_scope`.
5. The body unwinds, the block says goodbye and closes its sockets, and `RankLost` is raised.

On the other workers, `watch` reads the verdict, and the rest is the same from step 3.
"""

import contextlib
import itertools
import math
from collections.abc import AsyncIterator
from typing import Unpack

import trio
from trio.lowlevel import enable_ki_protection

from .._config.settings import ReplicaOptions, check_options
from .._errors import rank_lost
from .._net.seam import Listener
from .._protocol.effects import LOCAL, Peer
from .._util.unwinding import Outcome
from .assembly_error import assembly_error
from .replica import Replica, as_previous
from .session import Session
from .trio_only import trio_context_manager

_ACCEPT_PAUSE_SECONDS = 0.1


@trio_context_manager
async def open_replica(
    addr: str | None = None, *, previous: Replica | None = None, **options: Unpack[ReplicaOptions]
) -> AsyncIterator[Replica]:
    """Enter once every rank is here, and be cancelled as soon as one is lost.

    Args:
        addr: The leader, as `host:port`. This, `rank`, `nnodes` and `name` default to what
            the scheduler's variables say; without any, the replica is a single node.
        rank: 0 for the leader, which listens. The others dial it. With `"auto"`, the first
            process to bind `addr` leads, and gives out the other ranks. A process beyond `nnodes`
            is a spare: it waits here for a seat in a later assembly.
        nnodes: How many ranks there are, the leader included.
        timeout: Seconds for assembly. Zero or less means the default, `math.inf` no limit.
        silence_timeout: Seconds without a word before a peer is lost.
        name: Ranks with another name are refused, so that two jobs do not mix.
        attempt: How often this rank has re-formed.
        config: JSON that must be equal on every rank.
        secret: What both sides must prove they know. Defaults to `$TRIO_REPLICA_SECRET`, and
            then to a file of the user's own, which is made on first use. With `False` there is
            none, and whoever reaches the port may join.
        tls: A server's context on the leader, a client's on workers, or both as a pair.
        bind: Where the leader listens, when that differs from `addr`.
        on_event: Called with each `Event`. Its exception counts as the body's.
        preferred_rank: With `"auto"`, the rank to take if nobody has a better claim to it.
        previous: This process's last replica, so that the survivors keep their ranks.
        seat_timeout: Seconds for which a seat waits for its last holder, before a spare may
            take it. Defaults to half of `timeout`, and at most 60.
        restart_timeout: Seconds for which a spare dials, after a failure. Defaults to `timeout`.

    Raises:
        AssemblyTimeout, BindError, JoinRefused: The body never ran.
        NotNeeded: This process was a spare, and the replica ended well without it.
        RankLost: The replica failed. If the body raised too, its exception comes out instead.
    """
    settings = check_options(addr, as_previous(previous), options)
    del previous  # Or each block would keep alive all those before it.
    # No exception may enter the nursery, which would wrap it in a group. It waits here instead.
    outcome = Outcome()
    try:
        with trio.fail_after(settings.rendezvous.timeout) as assembly:
            async with trio.open_nursery() as nursery:
                session = Session(settings, outcome, assembly, nursery, listen, dial)
                # However this ends, `session.close` closes every socket, and that ends every task.
                with outcome.catch(), contextlib.closing(session):
                    # A loss cancels this scope: see `CancelBody` in `Session.perform`.
                    with outcome.catch(), session.body_scope:
                        await trio.lowlevel.checkpoint_if_cancelled()
                        nursery.start_soon(keep_time, session)
                        if not settings.rendezvous.is_leader:
                            session.start_dialling()  # Runs `dial`, which goes on to `watch`.
                        elif settings.rendezvous.multi:
                            session.start_listening()  # Runs `listen`, which starts `watch`.
                        await session.wait_for_everybody()

                        # The deadline was for assembly. The body may take as long as it likes.
                        assembly.deadline = math.inf
                        if assembly.cancel_called:  # It passed in this very instant.
                            await trio.lowlevel.checkpoint()
                        session.enter()
                        # Keep the body's exception, but let a cancellation reach its scope.
                        with outcome.catch(cancellation=False):
                            yield Replica(session)

                    await session.say_goodbye(timed_out=assembly.cancel_called)
            # A cancellation is raised again here, for `assembly` or the caller's scope to catch.
            outcome.raise_if(trio.Cancelled)
    except trio.TooSlowError:
        outcome.keep(assembly_error(settings, session.endpoint))
    except BaseExceptionGroup as group:  # Only a Ctrl-C that landed as the nursery closed.
        outcome.keep(group.exceptions[0])
    outcome.raise_if(BaseException)
    if loss := session.member.loss(cut_short=session.body_scope.cancelled_caught):
        raise rank_lost(loss) from None  # Not from the body's Cancelled.


# The tasks are shielded from cancellation. So a rank that is cancelled from outside goes on
# beating while its body unwinds, and can then tell the others why it left.


@enable_ki_protection
async def listen(session: Session, listener: Listener, nursery: trio.Nursery) -> None:
    """The leader's listener. It starts a `watch` task for each connection."""
    peers = itertools.count(LOCAL + 1)  # Numbers for the connections. `LOCAL` is our own rank's.
    with trio.CancelScope(shield=True), _Supervised(session):
        while session.listener is listener:
            try:
                await listener.wait_acceptable()
                # Another task may have run since we were woken, and ended our turn as the leader.
                if session.listener is not listener:
                    return
                for peer in itertools.islice(peers, session.accepts_at_once()):
                    if not (connection := listener.accept_nowait()):
                        break
                    session.connected(peer, connection)
                    nursery.start_soon(watch, session, peer)
            except trio.ClosedResourceError:
                return
            except OSError as error:
                # Out of descriptors, most likely. That must not end a healthy replica.
                if not session.accept_failed(error):
                    await trio.sleep(_ACCEPT_PAUSE_SECONDS)


@enable_ki_protection
async def watch(session: Session, peer: Peer) -> None:
    """One peer's liveness task: it passes on every sign of life, and the end of the stream.

    A peer that only falls silent wakes nobody here. `keep_time` notices that, for all peers.
    """
    transport = session.transports.get(peer)
    with trio.CancelScope(shield=True), _Supervised(session):
        try:
            while transport is not None and session.transports.get(peer) is transport:
                await transport.connection.wait_readable()
                session.read(peer)
        except trio.ClosedResourceError:
            # A transport closes itself if its backlog overflows, and that loss must be reported.
            session.read(peer)


@enable_ki_protection
async def dial(session: Session, peer: Peer, scope: trio.CancelScope) -> None:
    """One of a worker's attempts to reach the leader. The session cancels `scope` to end it."""
    network, leader = session.settings.network, session.settings.leader
    name = leader.host_to_dial
    # In this order, because a dial's cancellation comes in an exception group. That is no crash.
    with _Supervised(session), scope:
        try:
            # A process without a rank, on the leader's host, first tries to be the leader itself.
            could_lead = session.may_lead and await network.is_own(name)
            if could_lead and not scope.cancel_called and session.try_to_lead():
                return
            connection = await network.dial(name, leader.port)
        except OSError as error:
            if not scope.cancel_called:
                session.dial_failed(peer, error.with_traceback(None))
            return
        if scope.cancel_called:  # Too late to stop it connecting.
            connection.close()
            return
        session.connected(peer, connection, name)
    if not scope.cancel_called:
        await watch(session, peer)


@enable_ki_protection
async def keep_time(session: Session) -> None:
    """Sleep until the rules' next deadline. That is how beats are sent, and silence is noticed."""
    with _Supervised(session):
        while not session.closed.is_set():
            with trio.CancelScope(shield=True, deadline=session.endpoint.deadline) as session.alarm:
                await session.closed.wait()
            session.tick()


class _Supervised:
    """Around a task: if it breaks, the block ends with its exception, and does not hang."""

    def __init__(self, session: Session) -> None:
        self._session = session

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if error is None or isinstance(error, trio.Cancelled):
            return False
        self._session.abort(error)
        self._session.close()
        return True
