"""A worker's task: dial until seated, then watch the leader. `MemberState` decides."""

import logging
from collections.abc import Iterator

import trio

from .._config.settings import Settings
from .._errors import AssemblyTimeout
from .._events import Dropped, Joined, LossReason, Waiting
from .._protocol import messages as wire
from .._protocol.codec import ProtocolError, Refusal, encode
from .._protocol.member import Phase
from .._util.address import Address
from . import explain
from .handshake import HANDSHAKE_SECONDS, dial, introduce
from .link import GOODBYE_SECONDS, Link, LinkLost
from .liveness import Lifeline
from .role import FIRST_REMINDER_SECONDS, REMINDER_SECONDS, Role

_LEADER = 0
_DIAL_SECONDS = 5.0


def _pauses() -> Iterator[float]:
    pause = 0.005
    while True:
        yield pause
        pause = min(pause * 1.5, 0.25)


class Worker(Role):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._address = Address(settings.rendezvous.host, settings.rendezvous.port)
        self._link: Link | None = None
        self._last_failure: str | Exception = ""
        self._attempt_began = 0.0

    async def _gather(self) -> None:
        text = f"joining the leader at {self._address}"
        self.log.write(logging.INFO, "joining", text, addr=str(self._address))
        self.spawn(self._keep_dialling)
        await self.wait_until(lambda: self.member.assembled)

    async def _keep_dialling(self) -> None:
        remind_at = trio.current_time() + FIRST_REMINDER_SECONDS
        for pause in _pauses():
            failure = await self._attempt()
            if self.member.over:
                return
            self._last_failure = failure or self._last_failure
            if trio.current_time() >= remind_at:
                remind_at = trio.current_time() + REMINDER_SECONDS
                text = f"missing the leader at {self._address}: {self._last_failure}"
                self.log.write(logging.INFO, "waiting", text, missing=(0,))
                self.emit(Waiting(0, self.settings.me.nnodes, (0,)))
            self._attempt_began = trio.current_time() + pause
            await trio.sleep(pause)

    async def _attempt(self) -> str | Exception | None:
        """Dial once, and stay for as long as the leader does. Returns why a dial failed."""
        network, credentials = self.settings.network, self.settings.credentials
        try:
            with trio.fail_after(_DIAL_SECONDS):
                self._link = link = await dial(network, self._address, credentials, self.spawn)
            # A fresh clock: to hang up just after claiming the last seat would end the replica.
            deadline = trio.current_time() + HANDSHAKE_SECONDS
            answer = await introduce(link, network, credentials.secret, self.settings.me, deadline)
            if isinstance(answer, wire.Welcome):
                await self._watch(link, answer)
            else:
                self._hear(answer)
        except trio.TooSlowError:
            return self._stuck_at()
        except Refusal as refusal:
            self._hear(refusal.message)
        except ProtocolError as error:
            return f"what answers there is no leader: {error}"
        except (OSError, LinkLost) as error:
            return error.with_traceback(None)
        finally:
            self._disconnect()
        return None

    async def _watch(self, link: Link, welcome: wire.Welcome) -> None:
        """The leader's liveness task, from the handshake to its loss."""
        ours, theirs = self.settings.me.silence_timeout, welcome.silence_timeout
        lifeline = Lifeline(link, own_timeout=ours, peer_timeout=theirs)
        self.lifelines[_LEADER] = lifeline
        self.leader_host = link.connection.peer_host
        try:
            self._hear(welcome)
            await lifeline.listen(self._hear)
        except LinkLost as lost:
            self._lose_leader(lost.reason, lost.detail)

    def _hear(self, message: wire.Message) -> None:
        if self.member.over:
            return
        self.deliver(message)
        match message:
            case wire.Seated():
                me = self.settings.me
                self.emit(Joined(me.rank, me.host, me.pid))
            case wire.Retry():
                self._last_failure = message.detail
                self._disconnect()
            case wire.Refused():
                self.abort(explain.join_refused(self._address, message))
        if self.member.over:
            self._disconnect()  # At once: the leader waits for this, but not for our body.

    def _lose_leader(self, reason: LossReason, detail: str) -> None:
        phase, leader = self.member.phase, self.member.leader
        if last_words := self.member.lost(reason, detail):
            self.tell_leader(last_words)
        if phase in (Phase.CLAIMING, Phase.SEATED, Phase.GIVING_UP):
            self._last_failure = f"it had answered, but then {detail}"
        if phase is Phase.SEATED and leader is not None:
            self.emit(Dropped(0, leader.host, leader.pid, reason, detail))
        self.changed()

    def tell_leader(self, message: wire.Message) -> None:
        if lifeline := self.lifelines.get(_LEADER):
            lifeline.send(message, encode(message))

    def _stuck_at(self) -> str:
        if self._link is None:
            return "looking up the name or connecting got no answer"
        if self.lifelines:
            return f"it is still finding out whether another rank {self.settings.me.rank} lives"
        return "it accepted the connection but did not answer"

    async def leave(self, *, timed_out: bool) -> None:
        # An attempt that has only just begun says less than the one that failed before it.
        stuck = not self._last_failure or trio.current_time() - self._attempt_began > 1
        if stuck and self.member.phase in (Phase.DIALLING, Phase.CLAIMING):
            self._last_failure = self._stuck_at()
        await super().leave(timed_out=timed_out)

    def timeout_error(self) -> AssemblyTimeout:
        if self.member.timed_out or self.member.assembled:
            return super().timeout_error()
        return explain.leader_unreachable(self._address, self._last_failure)

    async def _say_goodbye(self) -> None:
        await self.wait_until(lambda: self.member.over)

    def _close(self) -> None:
        self._lose_leader(LossReason.SILENT, f"it did not answer within {GOODBYE_SECONDS} s")
        self._disconnect()

    def _disconnect(self) -> None:
        self.lifelines.clear()
        if self._link is not None:
            self._link.close()
            self._link = None
