"""A worker's rules: it has at most one link, and follows what the leader says on it.

Before assembly, losing the leader is forgiven, as the leader forgives losing us. The worker goes
back to `DIALLING`, and its task dials again. After assembly there is nobody left to give a verdict,
so the worker gives itself one.
"""

from .._events import Dropped, EndingKind, LossReason, Waiting
from .._util.address import reachable_address
from .._wire import messages as wire
from .._wire.codec import encode
from .._wire.losses import PeerLost, ProtocolError
from .._wire.timers import FIRST_REMINDER_SECONDS, REMINDER_SECONDS
from .effects import Peer
from .link import Goodbye, Link, Progress
from .member import Member, Phase, Services, blame_leader


class Worker(Member):
    def __init__(self, me: wire.Join, services: Services, now: float) -> None:
        super().__init__(me, services)
        self.link: Link | None = None
        self.leader: wire.Welcome | None = None  # How the latest one introduced itself.
        self.why_no_leader = ""  # What became of the latest link, if we have to dial again.
        self._next_reminder = self.deadline = now + FIRST_REMINDER_SECONDS

    # The link

    def welcomed(
        self, peer: Peer, welcome: wire.Welcome, address: str, leader_host: str, now: float
    ) -> Link:
        """A leader has answered our `join`. `address` and `leader_host` are the two ends' IPs."""
        self.link = link = self.open_link(peer, welcome.silence_timeout, now)
        self.leader, self.why_no_leader = welcome, ""
        self.address, self.leader_host = address, leader_host
        try:
            self.hear(link, welcome, now)
        except ProtocolError as violation:
            self.lost(link, violation, now)
        return link

    def received(self, link: Link, data: bytes, now: float) -> None:
        was_excused_until, was_delivering = link.excused_until, link.is_delivering
        super().received(link, data, now)
        if link.closed:
            return
        self.deadline = link.next_beat  # We may have just beaten in answer to the leader's beat.
        excuse_has_changed = link.excused_until != was_excused_until
        if was_delivering or (link.goodbye and self._shutting_down and excuse_has_changed):
            self.say_goodbye(now)  # The wait can begin now, or has another length.

    def hear(self, link: Link, message: wire.Message, now: float) -> None:
        self.hear_leader(message, now)
        # Hang up at once, so that the leader's goodbye does not wait for our body's cleanup.
        if self.over or self.phase is Phase.DIALLING:
            self.close_link(link, now)

    def tell_leader(self, message: wire.Message, now: float) -> None:
        if self.link is None:
            return
        if isinstance(message, wire.Leave):
            self.link.send_last(message, encode(message), now)
        else:
            self.link.send(message, now)

    def lost(self, link: Link, loss: PeerLost, now: float) -> None:
        leader = self.leader
        assert leader is not None
        self.why_no_leader = f"it had answered, but then {loss}"
        self.move("lost")
        if self.phase is Phase.DIALLING:
            self.effects.append(Dropped(0, leader.host, leader.pid, loss.reason, str(loss)))
        elif self.phase is Phase.ENDED:
            self._end_without(leader, loss.reason, str(loss), now)
        self.close_link(link, now)

    def _end_without(
        self, leader: wire.Welcome, reason: LossReason, detail: str, now: float
    ) -> None:
        # Our own cause stands, unless it is a shutdown. That would hide a loss that came first.
        if self.end is not None and self.end.kind != EndingKind.SHUTDOWN:
            self._end_with(self.end)
            return
        if reason is not LossReason.DISCONNECTED:  # The leader may still hear us, and tell others.
            self.tell_leader(wire.Leave(reason, detail), now)
            detail = blame_leader(self.me.rank, detail)
        self._end_with(wire.End(reason, 0, leader.host, leader.pid, detail))

    def close_link(self, link: Link, now: float) -> None:
        super().close_link(link, now)
        self.link = None
        if self.phase is Phase.DIALLING:
            self.schedule(self._next_reminder)

    def tick(self, now: float) -> None:
        super().tick(now)
        if self.phase is Phase.DIALLING:
            if now >= self._next_reminder:
                self._next_reminder = now + REMINDER_SECONDS
                self.effects.append(Waiting(0, self.me.nnodes, missing=(0,)))
            self.schedule(self._next_reminder)

    # The block

    @property
    def ready(self) -> bool:
        return self.assembled is not None

    def enter(self, now: float) -> None:
        assert self.assembled is not None
        self.address = reachable_address(self.address, self.assembled.address)
        super().enter(now)

    def say_goodbye(self, now: float) -> None:
        """Wait for the leader's answer to our last words, if there is one to come."""
        link = self.link
        if link is None or link.is_delivering:
            return
        if self.over:
            self.close_link(link, now)
            return
        start, timeout = now, self.me.silence_timeout
        # A shutdown that gets no answer is reported as a lost leader, so it waits out a silence
        # that the leader announced. The other causes need no answer.
        if self._shutting_down and link.excused_until is not None:
            start = max(now, link.excused_until + timeout)
        link.begin_goodbye(Goodbye(start, timeout, Progress()))

    @property
    def goodbye_may_be_long(self) -> bool:
        leader_is_excused = self.link is not None and self.link.excused_until is not None
        return (self._shutting_down and leader_is_excused) or self.is_delivering

    @property
    def _shutting_down(self) -> bool:
        is_leaving = self.phase is Phase.LEAVING
        return is_leaving and self.end is not None and self.end.kind == EndingKind.SHUTDOWN
