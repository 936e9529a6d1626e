"""What the leader of a block answers to each request that has come through the handshake."""

from collections.abc import Callable

from msgspec.structs import replace

from .._core.effects import FailAssembly
from .._events import RefusalReason, Refused
from .._seats.leader import STILL_BUSY, SeatingLeader
from .._wire import messages as wire
from .._wire.limits import MAX_SPARES
from .._wire.losses import Refusal
from .door import ROOM_FOR_STRANGERS
from .handshake import Conversation, Request
from .observers import Outlook, Questions, send_report
from .terms import check_same_config, check_same_job

CALLED_OFF = "the job was asked to stop, so the replica will not re-form"


class Reception:
    """A `Host` for the door. After it has added to the leader's effects, it calls `perform`."""

    def __init__(
        self,
        leader: SeatingLeader,
        questions: Questions,
        outlook: Callable[[], Outlook],
        perform: Callable[[], None],
    ) -> None:
        self._leader = leader
        self._questions = questions
        self._outlook = outlook
        self._perform = perform

    @property
    def empty_seats(self) -> int:
        return self._leader.empty_seats

    async def answer(self, request: Request, conversation: Conversation) -> wire.Join | None:
        leader = self._leader
        if isinstance(request, wire.Query):
            await send_report(leader, self._questions, self._outlook, request, conversation)
            return None
        # Second claims, and workers that we have hung up on, hold links too. Those need a bound.
        is_crowded = len(leader.links) >= 2 * leader.me.nnodes + MAX_SPARES + ROOM_FOR_STRANGERS
        if leader.over or is_crowded:
            # Even a misfit: the next leader on this port may be the one that it wants.
            conversation.send(wire.Retry(wire.VERSION, STILL_BUSY))
            return None
        check_same_job(leader.me, request)
        if isinstance(request, wire.CallOff):
            refusal = Refusal(RefusalReason.STOPPED, CALLED_OFF, request.cause)
            if leader.assembled is None:
                leader.effects.append(FailAssembly(refusal.message))
            raise refusal
        check_same_config(leader.me, request)
        if conversation.loss is not None:  # It tired of waiting, and will have dialled again.
            return None
        if request.address:
            return request
        return replace(request, address=conversation.transport.connection.peer_host)

    def turned_away(self, refused: Refused) -> None:
        self._leader.turned_away(refused)
        self._perform()
