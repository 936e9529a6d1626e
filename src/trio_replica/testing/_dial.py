"""Opening a connection. This is the kernel's work, so it goes on while the process is frozen."""

import errno

from .._util.address import is_loopback
from ._cluster import Host
from ._sockets import Owner, Socket, os_error
from ._waiting import Readiness

ANY_ADDRESS = ("", "0.0.0.0", "::")
_LOOPBACK = "127.0.0.1"
_SYN_PAUSES = (1, 2, 4, 8, 16, 32, 64)  # Linux's


class Dial:
    def __init__(self, owner: Owner, target: Host, port: int, *, loopback: bool) -> None:
        self._owner = owner
        self._cluster = owner.cluster
        self._target = target
        self._port = port
        self._loopback = loopback
        self._pauses = iter(_SYN_PAUSES)
        self._outcome: Socket | int | None = None  # a connection, or an errno
        self._settled = Readiness()

    async def run(self) -> Socket:
        self._send_syn()
        try:
            await self._settled.wait(ready=False)
        except BaseException:
            if isinstance(self._outcome, Socket):
                self._outcome.close()
            self._outcome = errno.ECANCELED
            raise
        assert self._outcome is not None
        if isinstance(self._outcome, int):
            raise os_error(self._outcome)
        return self._outcome

    def _send_syn(self) -> None:
        if (pause := next(self._pauses, None)) is None:
            self._settle(errno.ETIMEDOUT)
        elif self._outcome is None:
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
        listener = self._owner.listeners.get((target, self._port))
        if listener is None or not (
            listener.host in ANY_ADDRESS or is_loopback(listener.host) == self._loopback
        ):
            recorder.add("refuse", target.name, source.name)
            return errno.ECONNREFUSED
        if listener.full:
            return None
        recorder.add("connect", source.name, target.name)
        ends = (_LOOPBACK, _LOOPBACK) if self._loopback else (source.ip, target.ip)
        return Socket.connect(self._owner, listener, *ends)

    def _settle(self, outcome: Socket | int) -> None:
        self._outcome = outcome
        self._settled.wake()
