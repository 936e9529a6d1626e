"""Signals as a Python process on Linux gets them, and `trio.open_signal_receiver` on a node."""

import enum
import errno
import signal
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from typing import Self

import trio

from .._util.signals import signal_name
from ._network.cluster import os_error


class Effect(enum.Enum):
    """What a signal does to a process that has no receiver for it."""

    NOTHING = enum.auto()
    STOP = enum.auto()
    INTERRUPT = enum.auto()
    TERMINATE = enum.auto()


# By name, since not every system has them all. Python itself ignores SIGPIPE and SIGXFSZ. SIGCONT
# wakes a process as it is sent, whether or not there is a receiver, and does nothing more.
_DEFAULT_EFFECTS = {
    **dict.fromkeys(("SIGCHLD", "SIGCONT", "SIGURG", "SIGWINCH"), Effect.NOTHING),
    **dict.fromkeys(("SIGPIPE", "SIGXFSZ"), Effect.NOTHING),
    **dict.fromkeys(("SIGSTOP", "SIGTSTP", "SIGTTIN", "SIGTTOU"), Effect.STOP),
    "SIGINT": Effect.INTERRUPT,
}


def default_effect(number: int) -> Effect:
    return _DEFAULT_EFFECTS.get(signal_name(number), Effect.TERMINATE)


def check_signal(number: object) -> None:
    if not isinstance(number, int) or isinstance(number, bool):
        raise TypeError(f"a signal is a number such as signal.SIGTERM, not {number!r}")
    if not 0 < number < signal.NSIG:
        raise ValueError(f"there is no signal number {number}: try signal.SIGTERM")


class Handlers:
    """Which receiver gets each signal in one process. The one that was opened last wins."""

    def __init__(self, unhandled: Callable[[int], None]) -> None:
        self._unhandled = unhandled
        self._receivers: dict[int, _Receiver | None] = {}

    def deliver(self, number: int) -> None:
        if receiver := self._receivers.get(number):
            receiver.add(number)
        else:
            self._unhandled(number)

    def receive(self, numbers: Iterable[int]) -> Iterator[AsyncIterator[int]]:
        """The generator behind `trio.open_signal_receiver`. A test compares it with trio's."""
        earlier = {}
        for number in numbers:
            check_signal(number)
            if signal_name(number) in ("SIGKILL", "SIGSTOP"):
                raise os_error(errno.EINVAL)
            earlier[int(number)] = self._receivers.get(number)
        if not earlier:
            raise TypeError("No signals were provided")
        receiver = _Receiver()
        self._receivers.update(dict.fromkeys(earlier, receiver))
        try:
            yield receiver
        finally:
            self._receivers.update(earlier)
            for number in receiver.close():
                self.deliver(number)


class _Receiver:
    def __init__(self) -> None:
        self._unread: dict[int, None] = {}  # A signal that comes twice unread counts once.
        self._reader = trio.lowlevel.ParkingLot()
        self._busy = False
        self._closed = False

    def add(self, number: int) -> None:
        self._unread[number] = None
        self._reader.unpark()

    def close(self) -> list[int]:
        """Return the signals that nobody has read."""
        self._closed = True
        return list(self._unread)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> int:
        if self._closed:
            raise RuntimeError("open_signal_receiver block already exited")
        if self._busy:
            raise trio.BusyResourceError("only one task can iterate on a signal receiver at a time")
        self._busy = True
        try:
            if self._unread:
                await trio.lowlevel.checkpoint()
            else:
                await self._reader.park()
        finally:
            self._busy = False
        number = next(iter(self._unread))
        del self._unread[number]
        return number
