"""Naming signals, and running a command that gives them a meaning of its own."""

import os
import signal
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterator
from contextlib import contextmanager
from typing import NoReturn

import trio

# By name, since not every system has them all.
_UNCATCHABLE = ("SIGKILL", "SIGSTOP")
_FAULTS = ("SIGSEGV", "SIGBUS", "SIGFPE", "SIGILL")  # After a handler, the fault would repeat.
_HARMLESS = ("SIGCHLD", "SIGCONT", "SIGURG", "SIGWINCH", "SIGINFO", "SIGTSTP", "SIGTTIN", "SIGTTOU")


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def fatal_signals() -> list[int]:
    """The signals that this process can catch, and that would otherwise end it.

    Those that it was started ignoring, as under `nohup`, are left out. So are those that C code
    handles, such as a profiler's.
    """
    return [
        number
        for number in signal.valid_signals()
        if signal_name(number) not in _UNCATCHABLE + _FAULTS + _HARMLESS
        and signal.getsignal(number) not in (signal.SIG_IGN, None)
    ]


@contextmanager
def exiting_on(numbers: Collection[int], exit_code_for: Callable[[int], int]) -> Iterator[None]:
    """Let these end the process at once, until `run_and_exit` takes them over."""

    def leave(number: int, _frame: object) -> None:
        os._exit(exit_code_for(number))  # An exception could be caught where it lands.

    handlers = {number: signal.signal(number, leave) for number in numbers}
    mask = signal.pthread_sigmask(signal.SIG_UNBLOCK, numbers)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        for number, handler in handlers.items():
            if signal.getsignal(number) is leave:
                signal.signal(number, handler)


def run_and_exit(
    main: Callable[[AsyncIterator[int]], Awaitable[int]],
    numbers: Collection[int],
    clock: trio.abc.Clock | None = None,
) -> NoReturn:
    """Exit with what `main(signals)` returns.

    Supervisors repeat themselves and Python takes a while to exit, so these signals never get
    their default action back, which would replace that exit code.
    """
    early: list[int] = []
    for number in numbers:
        signal.signal(number, lambda number, _frame: early.append(number))
    if sys.platform != "win32":
        signal.pthread_sigmask(signal.SIG_SETMASK, ())  # They were held during our imports.

    async def receive() -> int:
        with trio.open_signal_receiver(*numbers) as signals:
            for number in early:
                signal.raise_signal(number)
            return await main(signals)

    exit_code = trio.run(receive, clock=clock)
    for number in numbers:
        signal.signal(number, signal.SIG_IGN)  # Python drops its own handlers as it exits.
    sys.exit(exit_code)


def describe_exit(returncode: int) -> str:
    if returncode < 0:
        return f"was killed by {signal_name(-returncode)}"
    return f"exited with code {returncode}"
