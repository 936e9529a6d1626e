"""One rank's services, and which message goes to which."""

from functools import cached_property

from .._core.leader import Leader
from .._core.link import Link
from .._core.member import Member
from .._core.worker import Worker
from .._wire import messages as wire
from .._wire.losses import ProtocolError
from .channels import Mailbox, Relay
from .collectives import Collectives
from .members import Members
from .notices import Notices
from .pacing import pacer_of
from .silence import Silence


class Services:
    """Each service is made on first use, since most replicas use few of them."""

    def __init__(self, nnodes: int) -> None:
        self._nnodes = nnodes

    @cached_property
    def collectives(self) -> Collectives:
        return Collectives(self._nnodes)

    @cached_property
    def mailbox(self) -> Mailbox:
        return Mailbox(self._nnodes)

    @cached_property
    def relay(self) -> Relay:
        return Relay(self._nnodes)

    @cached_property
    def members(self) -> Members:
        return Members(self._nnodes)

    @cached_property
    def notices(self) -> Notices:
        return Notices()

    @cached_property
    def silence(self) -> Silence:
        return Silence()

    def hear_rank(self, leader: Leader, rank: int, message: wire.Message, now: float) -> None:
        match message:
            case wire.Call():
                self.collectives.hear_call(leader, rank, message, now)
            case wire.Post() | wire.Credit():
                self.relay.pass_on(leader, rank, message, now)
            case wire.Part():
                _hear_part(leader, leader.seats[rank], message, now)
            case wire.Who():
                self.members.send_page(leader, rank, now)
            case wire.Stop():
                self.notices.pass_on_stop(leader, message, now)
            case wire.Notice():
                leader.leaving.add(rank)
            case _:
                raise ProtocolError(f"an unexpected {wire.tag(message)!r} after assembly")

    def hear_leader(self, member: Member, message: wire.Message, now: float) -> None:
        match message:
            case wire.Result() | wire.CallFailed():
                self.collectives.hear_answer(member, message)
            case wire.Delivery() | wire.Credit():
                self.mailbox.receive(member, message, now)
            case wire.Part() if isinstance(member, Worker) and member.link is not None:
                _hear_part(member, member.link, message, now)
            case wire.Members():
                self.members.hear_page(member, message, now)
            case wire.Stop():
                self.notices.hear_stop(member, message)
            case _:
                raise member.unexpected(message)


def _hear_part(member: Member, link: Link, part: wire.Part, now: float) -> None:
    for message in pacer_of(member, link).join_parts(part):
        if isinstance(message, wire.Part):  # Parts within parts could go on without end.
            raise member.unexpected(message)
        member.hear(link, message, now)
