"""A simulated child process: one run of a function that `Simulation.program` has named."""

import math
import signal
from collections.abc import Awaitable, Callable, Iterator, Mapping

import trio

from .._process.seam import Command
from ._freezer import Freezer
from ._kernel.process import Process
from ._runner import _Runner
from ._stdio import Console, Device, Reader, Writer
from ._trace import ChildNews

Program = Callable[["ChildProcess"], Awaitable[int | None]]
Streams = tuple[Reader, Writer, Writer]

# A real program runs for a moment before it can receive signals, so one that comes at once kills.
_START_SECONDS = 0.001, 0.01


class _Parent(_Runner):
    """A process that may have children. They are killed when it ends, as by their guardian."""

    def __init__(
        self,
        process: Process,
        environ: Mapping[str, str],
        freezer: Freezer,
        abort: Callable[[BaseException], None],
    ) -> None:
        super().__init__(process, environ, freezer, abort)
        self._children: list[ChildProcess] = []  # until all of a child's descendants are gone

    @property
    def children(self) -> tuple["ChildProcess", ...]:
        """What it has started with `open_child` and is still running, oldest first."""
        return tuple(child for child in self._children if child.running)

    def _inheritance(self) -> Streams:
        """New descriptors for where its own standard streams lead."""
        return Reader(Device()), Writer(Console("stdout")), Writer(Console("stderr"))

    def _exit(self) -> None:
        super()._exit()
        for child in self.children:
            child.kill()

    def _forget(self, child: "ChildProcess") -> None:
        self._children.remove(child)


class ChildProcess(_Parent):
    """A simulated process that `open_child` has started. See `Simulation.program`.

    The program is given this object, and the test finds it in `node.children`. It takes 1 to 10 ms
    to start, runs on while its parent is frozen, and is killed when its parent ends.

    Attributes:
        argv: The command, as a list.
        env: Its variables, which are also what it finds in `os.environ`.
        cwd: What `open_child` was given. The real working directory does not change.
        stdin, stdout, stderr: Its own ends of its standard streams. `print()` does not go there.
    """

    def __init__(
        self,
        parent: _Parent,
        command: Command,
        process: Process,
        environ: dict[str, str],
        streams: Streams,
    ) -> None:
        super().__init__(process, environ, parent._freezer, parent._abort)
        self.argv = list(command.argv)
        self.env = environ
        self.cwd = command.cwd
        self.stdin: trio.abc.ReceiveStream = streams[0]
        self.stdout: trio.abc.SendStream = streams[1]
        self.stderr: trio.abc.SendStream = streams[2]
        self._streams = streams
        self._parent = parent
        self._command = command
        self._code = 1  # Python's, after an exception
        self._unkillable = False
        self._on_exit: Callable[[int], None] = lambda returncode: None
        self._exited = trio.Event()
        self._gone = trio.Event()  # Its descendants have exited too.
        parent._children.append(self)
        process.host.on_power_cut[self._lose_power] = None

    @property
    def returncode(self) -> int | None:
        """`None` while it runs. Then its exit code, or minus the signal that killed it."""
        return None if self.running else self._code

    def __repr__(self) -> str:
        return f"<ChildProcess: {self}>"

    def __str__(self) -> str:
        return f"{self._command.argv[0]} ({self.host}, pid {self.pid})"

    def kill(self) -> None:
        """Send it SIGKILL, as the kernel does when memory runs out."""
        self.send_signal(signal.SIGKILL)

    def freeze(self, seconds: float = math.inf, *, unkillable: bool = False) -> None:
        """Stop all its tasks, as SIGSTOP does, for `seconds` or until `thaw()`.

        The end of its `open_child` block wakes it, with SIGCONT.

        Args:
            unkillable: It is stuck in a driver instead, so even SIGCONT and SIGKILL wait for it to
                thaw. This provokes `ChildStuck`.
        """
        super().freeze(seconds)
        self._unkillable |= unkillable and self.running

    def _unfreeze(self) -> None:
        self._unkillable = False
        super()._unfreeze()

    def _notice_signal(self, number: int) -> None:
        if not self._unkillable:
            super()._notice_signal(number)

    def _default_action(self, number: int) -> None:
        if number not in self._command.ignore_signals:
            super()._default_action(number)

    async def _main(self, program: Program) -> None:
        await self._cluster.timers.sleep(self._cluster.random.uniform(*_START_SECONDS))
        if not self.running:
            return
        try:
            code = await program(self)
        except SystemExit as exit:
            code = exit.code if isinstance(exit.code, int | None) else 1
            if code != exit.code:
                await self.stderr.send_all(f"{exit.code}\n".encode())
        if not isinstance(code, int | None):
            raise TypeError(f"a program returns its exit code, or None for 0, not {code!r}")
        if self.running:
            self._code = (code or 0) % 256

    def _inheritance(self) -> Streams:
        stdin, stdout, stderr = self._streams
        return stdin.duplicate(), stdout.duplicate(), stderr.duplicate()

    def _family(self) -> Iterator["ChildProcess"]:
        yield self
        for child in self._children:
            yield from child._family()

    def _die_of(self, number: int) -> None:
        # Python dies of SIGINT only if the `KeyboardInterrupt` is in no group.
        if not isinstance(self._error, BaseExceptionGroup):
            self._code = -int(number)
        super()._die_of(number)

    def _lose_power(self) -> None:
        self._code = -int(signal.SIGKILL)
        self._error_seen = True
        self._kill("lost power")

    def _exit(self) -> None:
        del self._process.host.on_power_cut[self._lose_power]
        for stream in self._streams:
            stream.close()
        super()._exit()
        self._on_exit(self._code)
        self._exited.set()
        self._note_if_gone()

    def _forget(self, child: "ChildProcess") -> None:
        super()._forget(child)
        self._note_if_gone()

    def _note_if_gone(self) -> None:
        if not self.running and not self._children and not self._gone.is_set():
            self._gone.set()
            self._parent._forget(self)

    def _outcome(self) -> str:
        outcome = super()._outcome()
        return f"returned {self._code}" if outcome == "returned" else outcome

    def _record(self, kind: str, text: str = "") -> None:
        news = ChildNews(self._command.argv[0], self.pid, kind, text)
        self._cluster.recorder.add("child", self.host, None, news)
