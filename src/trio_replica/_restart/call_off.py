"""Telling the other ranks that an ending is final, when the verdict came too early to say so.

A request to stop, or a failure that no restart can cure, can cross a crash: by the time it reaches
the leader, the verdict has gone out and the connections are closed. The other ranks then restart.
They would wait out their timeout for the rank that stopped, or run the job with its replacement.

The news cannot wait for the next assembly, which never completes if the crashed node stays away.
So it travels in the handshake. A worker dials once more, and sends `call_off` in place of `join`.
The leader listens once more, and refuses each worker that comes back for the reason `stopped`.

Spares are told in the same way when the leader gives up for any reason. They have heard the
verdict, but not that it was the last.
"""

import math
from collections.abc import Iterable
from contextlib import closing

import trio
from trio.lowlevel import enable_ki_protection

from .._admission.dialler import Dialler
from .._admission.door import Door, bind
from .._admission.handshake import Conversation, Request
from .._admission.reception import CALLED_OFF
from .._admission.terms import check_same_job
from .._config.settings import Settings
from .._errors import BindError, RankLost
from .._events import LossReason, RefusalReason, Refused
from .._log import Log
from .._net.seam import Connection
from .._net.transport import Transport
from .._seats.leader import STILL_BUSY
from .._util.unwinding import HeldError
from .._wire import messages as wire
from .._wire.losses import Refusal

_TELLING_SECONDS = 30  # How long to wait for ranks that are still cleaning up.
_NO_SIGN_SECONDS = 3  # And for a leader's host that shows no sign of life.
_SPARES_SECONDS = 2  # A spare has nothing to clean up, so it is dialling already.
_PROCESS_IS_GONE = (LossReason.DISCONNECTED, LossReason.SILENT, LossReason.CANCELLED)


def expected_back(ranks: Iterable[int], loss: RankLost | None) -> set[int]:
    if loss is None:
        return set(ranks)
    gone = {loss.rank} if loss.reason in _PROCESS_IS_GONE else set()
    return set(ranks) - gone - set(loss.leaving)


async def tell_the_leader(
    settings: Settings, cause: wire.Cause | None, *, it_answered: bool
) -> None:
    """Return once the leader has heard, or cannot be told.

    A host that answers no dial is given up at once. If the leader gave a verdict, it may be
    cleaning up with its port closed, and that is worth a long wait. If it gave none, it is dead or
    stalled, and gets the time that any silent peer would.
    """
    me = settings.me
    request = wire.CallOff(wire.VERSION, me.rank, me.nnodes, me.host, me.name, cause)
    held = HeldError()
    async with trio.open_nursery() as nursery:
        dialler, answer = Dialler(settings, nursery.start_soon), None
        patience = _TELLING_SECONDS if it_answered else min(me.silence_timeout, _TELLING_SECONDS)
        with held.catch(), trio.move_on_after(patience):
            while answer is None:
                with trio.move_on_after(_NO_SIGN_SECONDS) as dialling:
                    found = await dialler.connect()
                if not dialling.cancelled_caught:
                    with closing(found):
                        assert isinstance(found, Transport)
                        answer = await dialler.ask(found, request)
                elif not isinstance(dialler.obstacle, ConnectionRefusedError):
                    break
    held.raise_if(BaseException)


async def tell_the_workers(
    settings: Settings, cause: wire.Cause | None, ranks: set[int], spare_hosts: list[str]
) -> None:
    """Return once `ranks` and the spares have heard, or cannot be told."""
    if not ranks and not spare_hosts:
        return
    try:
        listener = bind(settings)
    except BindError:  # Another leader has the port, and the workers are its concern.
        return
    host = _Farewell(settings.me, cause, ranks, spare_hosts)
    door = Door(settings, host, Log(settings))

    @enable_ki_protection
    async def turn_away(connection: Connection) -> None:
        tls = settings.credentials.server_tls
        with closing(Transport(connection, nursery.start_soon, tls)) as transport:
            await door.admit(transport)

    held = HeldError()
    with closing(listener):
        async with trio.open_nursery() as nursery:
            with held.catch(), trio.move_on_after(_TELLING_SECONDS), host.scope:
                while True:
                    for connection in await door.accept(listener):
                        nursery.start_soon(turn_away, connection)
            nursery.cancel_scope.cancel()
    held.raise_if(BaseException)


class _Farewell:
    """A `Host` for the door that lets nobody in. Its `scope` ends when all have been told."""

    def __init__(
        self, me: wire.Join, cause: wire.Cause | None, ranks: set[int], spare_hosts: list[str]
    ) -> None:
        self.empty_seats = me.nnodes - 1
        self._me = me
        self._cause = cause
        self._ranks, self._spares = set(ranks), list(spare_hosts)
        self._is_for_spares = not ranks
        self._spares_are_due = trio.current_time() + _SPARES_SECONDS
        self.scope = trio.CancelScope(deadline=math.inf if ranks else self._spares_are_due)

    async def answer(self, request: Request, conversation: Conversation) -> None:
        if isinstance(request, wire.Query):
            return
        if self._is_for_spares and not _was_a_spare(request):  # It may be of the job's next run.
            conversation.send(wire.Retry(wire.VERSION, STILL_BUSY))
            return
        check_same_job(self._me, request)
        detail = CALLED_OFF
        if self._is_for_spares:
            detail = "the replica failed, and its leader will not re-form it"
        raise Refusal(RefusalReason.STOPPED, detail, self._cause)

    def turned_away(self, refused: Refused) -> None:
        if refused.reason is RefusalReason.STOPPED:
            if refused.rank in self._ranks:
                self._ranks.remove(refused.rank)
            elif refused.host in self._spares:
                self._spares.remove(refused.host)
        if not self._ranks:
            self.scope.deadline = self._spares_are_due if self._spares else -math.inf


def _was_a_spare(request: wire.Join | wire.CallOff) -> bool:
    if isinstance(request, wire.CallOff) or request.previous is None:
        return False
    return request.previous.rank is None
