"""An interactive bash on a real pseudo-terminal, and a person who types at it."""

import contextlib
import os
import pty
import re
import shlex
import sys
import termios

import trio

from tests.commands.launcher.harness import PATIENCE

CTRL_C, CTRL_Z, CTRL_BACKSLASH = "\x03", "\x1a", "\x1c"


class Terminal:
    def __init__(self, stream):
        self.screen = ""
        self._stream = stream
        self._seen = 0

    async def type(self, keys):
        await self._stream.send_all(keys.encode())

    async def run(self, *args, before=(), after=""):
        """Type a launcher's command line."""
        words = [*before, sys.executable, "-m", "trio_replica", "run", *map(str, args)]
        await self.type(f"{shlex.join(words)} {after}\n")

    async def shows(self, pattern):
        """Wait for a match that follows the previous one, and return it."""
        with trio.move_on_after(PATIENCE):
            while not (found := re.compile(pattern).search(self.screen, self._seen)):
                self.screen += (await self._stream.receive_some()).decode(errors="replace")
            self._seen = found.end()
            return found
        raise AssertionError(f"never showed {pattern!r}\n{self.screen}")

    async def exit_code(self):
        await self.shows("prompt> ")
        await self.type("echo code $?\n")
        return int((await self.shows(r"code (\d+)\s"))[1])

    def resize(self, rows, columns):
        termios.tcsetwinsize(self._stream.fileno(), (rows, columns))


@contextlib.asynccontextmanager
async def open_terminal(lab):
    """Closing it hangs up, which ends the shell's jobs."""
    ours, theirs = pty.openpty()
    # The tests themselves may be a background job, which ignores the keyboard's signals.
    bash = ["env", "--default-signal", "setsid", "--ctty", "bash", "--norc", "--noediting", "-i"]
    env = {"PS1": "prompt> ", "PS2": "", "HISTFILE": "", "TERM": "dumb"}
    async with trio.lowlevel.FdStream(ours) as stream:
        try:
            await lab.spawn(bash, env=env, stdin=theirs, stdout=theirs, stderr=theirs)
        finally:
            os.close(theirs)
        terminal = Terminal(stream)
        await terminal.shows("prompt> ")
        yield terminal
