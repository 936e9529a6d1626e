"""One machine's TCP ports: who holds which, and who may share one. The rules are Linux's."""

import errno
import itertools
import os
from collections.abc import Callable, Iterator

ANY_IPV4, ANY_IPV6 = "0.0.0.0", "::"
LOOPBACK_IPV4, LOOPBACK_IPV6 = "127.0.0.1", "::1"
_EPHEMERAL = range(32768, 61000)
_TIME_WAIT_SECONDS = 60


def os_error(code: int) -> OSError:
    return OSError(code, os.strerror(code))


def ephemeral_ports() -> Iterator[int]:
    return itertools.cycle(_EPHEMERAL)


class Binding:
    """A claim on a port. The connections that were made through it keep it after its socket."""

    def __init__(
        self, ip: str, *, reuse_address: bool, reuse_port: bool = False, ipv6_only: bool = False
    ) -> None:
        self.ip = ip
        self.port = 0
        self.reuse_address = reuse_address
        self.reuse_port = reuse_port
        self.listener: object = None
        self._ipv6_only = ipv6_only
        self._users = 1
        self._held_until = 0.0

    def covers(self, ip: str) -> bool:
        if self.ip == ANY_IPV6:
            return ":" in ip or not self._ipv6_only
        return self.ip == ip or (self.ip == ANY_IPV4 and ":" not in ip)

    def conflicts_with(self, holder: "Binding") -> bool:
        if holder is self or not (self.covers(holder.ip) or holder.covers(self.ip)):
            return False
        if self.reuse_port and holder.reuse_port:
            return False
        return holder.listener is not None or not (self.reuse_address and holder.reuse_address)

    def acquire(self) -> None:
        self._users += 1

    def release(self, time_wait_from: float | None = None) -> None:
        """The end of a connection that closed first keeps the port for a while, in TIME_WAIT."""
        self._users -= 1
        if time_wait_from is not None:
            self._held_until = time_wait_from + _TIME_WAIT_SECONDS

    def is_held(self, now: float) -> bool:
        return self._users > 0 or now < self._held_until


class Ports:
    def __init__(self, now: Callable[[], float], ephemeral: Iterator[int]) -> None:
        """The machines share `ephemeral`, so that two do not agree on a port by luck."""
        self._now = now
        self._ephemeral = ephemeral
        self._bindings: dict[int, list[Binding]] = {}

    def pick(self) -> int:
        for port in itertools.islice(self._ephemeral, len(_EPHEMERAL)):
            if not self._holders(port):
                return port
        raise os_error(errno.EADDRINUSE)

    def bind(self, binding: Binding, port: int) -> None:
        port = port or self.pick()
        self.check(binding, port)
        binding.port = port
        self._bindings.setdefault(port, []).append(binding)

    def check(self, binding: Binding, port: int) -> None:
        if any(map(binding.conflicts_with, self._holders(port))):
            raise os_error(errno.EADDRINUSE)

    def listeners(self, ip: str, port: int) -> list[object]:
        """Those who would take a connection to this address. Only SO_REUSEPORT allows several."""
        return [each.listener for each in self._holders(port) if each.listener and each.covers(ip)]

    def forget(self) -> None:
        """The machine has lost power."""
        self._bindings.clear()

    def _holders(self, port: int) -> list[Binding]:
        now = self._now()
        if held := [each for each in self._bindings.pop(port, ()) if each.is_held(now)]:
            self._bindings[port] = held
        return held
