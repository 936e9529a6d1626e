"""Opening a connection. This is the kernel's work, so it goes on while the process is frozen."""

import errno

from ..._util.address import is_loopback
from .cluster import Host
from .ports import LOOPBACK_IPV4, LOOPBACK_IPV6, os_error
from .sockets import Endpoint, Listener, Owner, Socket
from .waiting import Readiness

_SYN_PAUSES = (1, 2, 4, 8, 16, 32, 64)  # Linux's


def source_ip(source: Host, target_ip: str) -> str:
    """The address from which a machine talks to another, unless the socket is bound to one."""
    if not is_loopback(target_ip):
        return source.ip
    return LOOPBACK_IPV6 if ":" in target_ip else LOOPBACK_IPV4


class Dial:
    def __init__(self, owner: Owner, target: Host, ours: Endpoint, theirs: Endpoint) -> None:
        self._owner = owner
        self._cluster = owner.cluster
        self._target = target
        self._ours = ours
        self._theirs = theirs
        self._pauses = iter(_SYN_PAUSES)
        self._outcome: Socket | int | None = None  # a connection, or an errno
        self.settled = Readiness()

    async def run(self) -> Socket:
        self._send_syn()
        try:
            await self.settled.wait(ready=False)
        except BaseException:
            if isinstance(self._outcome, Socket):
                self._outcome.close()
            self._outcome = errno.ECANCELED
            raise
        assert self._outcome is not None
        if isinstance(self._outcome, int):
            raise os_error(self._outcome)
        return self._outcome

    def abandon(self) -> None:
        """The socket is closed, or its process is gone."""
        if isinstance(self._outcome, Socket):
            self._outcome.close()
        self._settle(errno.ECONNABORTED)

    def _send_syn(self) -> None:
        if self._outcome is not None:
            return
        if (pause := next(self._pauses, None)) is None:
            self._settle(errno.ETIMEDOUT)
        else:
            timers = self._cluster.timers
            round_trip = self._cluster.round_trip(self._owner.host, self._target)
            timers.call_at(timers.now() + round_trip, lambda: self._take_answer(pause))

    def _take_answer(self, pause: float) -> None:
        if self._outcome is None:
            if (answer := self._answer()) is not None:
                self._settle(answer)
            else:
                self._cluster.timers.call_at(self._cluster.timers.now() + pause, self._send_syn)

    def _answer(self) -> Socket | int | None:
        source, target, recorder = self._owner.host, self._target, self._cluster.recorder
        if not self._owner.alive:
            return errno.ENETDOWN
        if not self._cluster.connects(source, target):
            return None
        if not (found := target.ports.listeners(*self._theirs)):
            recorder.add("refuse", target.name, source.name)
            return errno.ECONNREFUSED
        listener = found[0] if len(found) == 1 else self._cluster.random.choice(found)
        assert isinstance(listener, Listener)
        if listener.full:
            return None
        recorder.add("connect", source.name, target.name)
        return Socket.connect(self._owner, listener, self._ours, self._theirs)

    def _settle(self, outcome: Socket | int) -> None:
        self._outcome = outcome
        self.settled.wake()
