"""Running a command that gives signals a meaning of its own."""

import signal
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Collection
from typing import NoReturn

import trio


def run_and_exit(
    main: Callable[[AsyncIterator[int]], Awaitable[int]], numbers: Collection[int]
) -> NoReturn:
    """Exit with what `main(signals)` returns.

    Supervisors repeat themselves and Python takes a while to exit, so these signals never get
    their default action back, which would replace that exit code.
    """
    early: list[int] = []
    for number in numbers:
        signal.signal(number, lambda number, _frame: early.append(number))

    async def receive() -> int:
        with trio.open_signal_receiver(*numbers) as signals:
            for number in early:
                signal.raise_signal(number)
            return await main(signals)

    exit_code = trio.run(receive)
    for number in numbers:
        signal.signal(number, signal.SIG_IGN)  # Python drops its own handlers as it exits.
    sys.exit(exit_code)
