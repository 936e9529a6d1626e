"""What a rank can announce without ending the replica: a request to stop, or that it is leaving.

Both go through the leader, which alone knows whose request came first. Either can cross the
verdict and never arrive. So a rank also remembers what it said, for `run_replica` to act on.
"""

from .._core.effects import Wake
from .._core.leader import Leader
from .._core.member import Member, Phase
from .._wire import messages as wire


class Notices:
    def __init__(self) -> None:
        self.gave_notice = False
        self._stop_reason: str | None = None
        self._own_stop_reason: str | None = None

    @property
    def stop_was_requested(self) -> bool:
        return self._stop_reason is not None or self._own_stop_reason is not None

    def stop_reason(self, member: Member) -> str | None:
        if self._stop_reason is None and member.finished:
            # If we asked to stop, the request crossed that verdict and will get no answer.
            return self._own_stop_reason
        return self._stop_reason

    def request_stop(self, member: Member, reason: str, now: float) -> None:
        if self.stop_reason(member) is not None:
            return
        if member.phase is not Phase.RUNNING:  # There is no leader left to ask.
            self._stop_reason = reason
            member.effects.append(Wake())
        elif self._own_stop_reason is None:
            self._own_stop_reason = reason
            member.tell_leader(wire.Stop(reason), now)

    def pass_on_stop(self, leader: Leader, stop: wire.Stop, now: float) -> None:
        if self._stop_reason is None:
            leader.tell_everybody(stop, now)

    def hear_stop(self, member: Member, stop: wire.Stop) -> None:
        member.end_is_final = True
        if self._stop_reason is None:
            self._stop_reason = stop.detail
            member.effects.append(Wake())

    def give_notice(self, member: Member, now: float) -> None:
        if member.phase is Phase.RUNNING and not self.gave_notice:
            member.tell_leader(wire.Notice(), now)
        self.gave_notice = True
