"""--probe-command: one run of a shell command."""

import subprocess

import trio

from trio_replica import ChildStuck, open_child
from trio_replica_commands.signals import signal_name

from ..output.tail import Tail
from .check import Check, CheckFailed


class CommandCheck(Check):
    def __init__(self, command: str, environ: dict[str, str]) -> None:
        super().__init__("--probe-command")  # The command's own text may hold a token.
        self._command = command
        self._environ = environ

    async def run(self) -> None:
        output = Tail()
        try:
            code = await self._run(output)
        except (OSError, ChildStuck) as error:
            raise CheckFailed(str(error)) from None
        if code:
            how = f"exit code {code}" if code > 0 else f"killed by {signal_name(-code)}"
            lines = output.last_lines()
            raise CheckFailed(how, quote=f" ({lines[-1].strip()})" if lines else "")

    async def _run(self, output: Tail) -> int:
        async with (
            open_child(
                ["/bin/sh", "-c", self._command],
                env=self._environ,
                stdin=subprocess.DEVNULL,  # The launcher's own input is for the children.
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                grace=0,
            ) as process,
            trio.open_nursery() as nursery,
        ):
            assert process.stdout is not None
            nursery.start_soon(_collect, process.stdout, output)
            code = await process.wait()
            await process.stop()  # What it left in the background would hold the pipe open.
        return code


async def _collect(stream: trio.abc.ReceiveStream, output: Tail) -> None:
    async for data in stream:
        output.write(bytes(data))
