"""Child processes: what `open_child` starts on a node, after `Simulation.program` has named it.

`Programs` starts one. `ChildProcess` is the process itself, and `_Tree` is its parent's side.
"""

import contextlib
import contextvars
import errno
import math
import os
import shlex
import shutil
import signal
import stat
import subprocess
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from typing import cast

import trio

from .._process.output import Output
from .._process.seam import Command, simulated_start
from ._errors import SimulationError, Unwind
from ._network.kernel import Process
from ._runner import _Runner
from ._stdio import PIPE_BUFFER, Console, Device, File, Pipe, Reader, Writer
from ._trace import ChildNews

Program = Callable[["ChildProcess"], Awaitable[int | None]]
Streams = tuple[Reader, Writer, Writer]

# A real program runs for a moment before it can receive signals, so one that comes at once kills.
_START_SECONDS = 0.001, 0.01


class _Parent(_Runner):
    """A process that may have children. They are killed when it ends, as by their guardian."""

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


class ChildProcess(_Parent):
    """A simulated process that `open_child` has started. See `Simulation.program`.

    The program is given this object, and the test finds it in `node.children`. It takes 1 to 10 ms
    to start, runs on while its parent is frozen, and is killed when its parent ends. It may call
    `open_child`, and `open_replica`, which reads `env`. If it ends with `sys.exit()`, or with an
    error that `open_simulation` ignores, that only sets its exit code.

    Attributes:
        argv: The command, as a list.
        env: Its variables, which are also what it finds in `os.environ`.
        cwd: What `open_child` was given. The real working directory does not change.
        stdin, stdout, stderr: Its own ends of its standard streams. `print()` does not go there.
            A pipe holds 64 KiB, and a write with no reader left raises `trio.BrokenResourceError`.
            They may lead to a real file, but not to a real pipe or socket.
    """

    def __init__(
        self,
        parent: _Parent,
        command: Command,
        process: Process,
        environ: dict[str, str],
        streams: Streams,
    ) -> None:
        super().__init__(process, environ, parent._nursery, parent._abort)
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
        self._error_excused = True  # even if this is only the end of the simulation
        self._kill("lost power")

    def _exit(self) -> None:
        del self._process.host.on_power_cut[self._lose_power]
        for stream in self._streams:
            stream.close()
        super()._exit()
        self._exited.set()
        self._note_if_gone()

    def _note_if_gone(self) -> None:
        if not self.running and not self._children and not self._gone.is_set():
            self._gone.set()
            self._parent._children.remove(self)
            if isinstance(self._parent, ChildProcess):
                self._parent._note_if_gone()

    def _outcome(self) -> str:
        outcome = super()._outcome()
        return f"returned {self._code}" if outcome == "returned" else outcome

    def _record(self, kind: str, text: str = "") -> None:
        news = ChildNews(self.pid, kind, text, self._command.argv[0])
        self._cluster.recorder.add("child", self.host, None, news)


class Programs:
    def __init__(self) -> None:
        self.started: list[ChildProcess] = []
        self._programs: dict[str, tuple[Program, contextvars.Context]] = {}
        self._outside = dict(os.environ)

    def define(self, name: str, program: Program) -> None:
        if not isinstance(name, str) or not name:
            raise TypeError(f"name must be the first word of the command, as text, not {name!r}")
        if not callable(program):
            raise TypeError("pass an async function of one argument: sim.program(name, fn)")
        # A child is another process, so it gets the test's context variables and not its parent's.
        self._programs[name] = program, contextvars.copy_context()

    def context_for(self, parent: _Parent, context: contextvars.Context) -> contextvars.Context:
        """A copy of `context` in which `open_child` starts simulated children of `parent`."""
        context = context.copy()
        context.run(simulated_start.set, partial(self._start, parent))
        return context

    async def _start(self, parent: _Parent, command: Command) -> "_Tree":
        program, context = self._find(parent, command)
        environ = dict(parent._environ if command.env is None else command.env)
        # `open_replica` on a node ignores the variables of the test's own process, which may run
        # under a scheduler. Handing them down to a child must not bring them back.
        machine = parent._process
        placement = {
            name: value
            for name, value in environ.items()
            if name in machine.environ or self._outside.get(name) != value
        }
        streams = _connect(parent, command)
        process = Process(machine.cluster, machine.host, placement)
        child = ChildProcess(parent, command, process, environ, streams)
        tree = _Tree(child)
        self.started.append(child)
        child._record("start", shlex.join(command.argv))
        child._start(self.context_for(child, context), partial(child._main, program))
        await trio.lowlevel.cancel_shielded_checkpoint()
        return tree

    def _find(self, parent: _Parent, command: Command) -> tuple[Program, contextvars.Context]:
        name = command.argv[0]
        if not parent.running:  # It was killed, and its `finally` clauses are running.
            raise Unwind
        if command.pass_fds:
            parent._refuse("passed file descriptors to a child")
        if command.cwd is not None and not stat.S_ISDIR(os.stat(command.cwd).st_mode):
            raise NotADirectoryError(errno.ENOTDIR, os.strerror(errno.ENOTDIR), command.cwd)
        if name not in self._programs:
            raise _not_found(
                name, f"in a simulation, define it with sim.program({name!r}, async_fn)"
            )
        # Without a PATH, a real machine looks only in /bin and /usr/bin.
        has_path = command.env is None or "PATH" in command.env
        if not (has_path or "/" in name or shutil.which(name, path=os.defpath)):
            raise _not_found(name, "env has no PATH: pass env=os.environ | {...}")
        return self._programs[name]


def _not_found(name: str, hint: str) -> OSError:
    return FileNotFoundError(errno.ENOENT, f"{os.strerror(errno.ENOENT)} ({hint})", name)


def _connect(parent: _Parent, command: Command) -> Streams:
    """The child's standard streams. The other end of a new pipe is for `_Tree` to open."""
    with contextlib.ExitStack() as spare, contextlib.ExitStack() as unless_all_goes_well:
        inherited = parent._inheritance()
        for stream in inherited:
            spare.callback(stream.close)

        def device(target: int | None, number: int) -> Device:
            if target is None or target in (0, 1, 2):
                return inherited[number if target is None else target].device
            if target in (subprocess.PIPE, subprocess.DEVNULL):
                return Pipe() if target == subprocess.PIPE else Device()
            status = os.fstat(target)
            if not (stat.S_ISREG(status.st_mode) or os.path.samestat(status, os.stat(os.devnull))):
                parent._refuse("gave a child a real pipe, socket or terminal")
            return File(target)

        stdin = Reader(device(command.stdin, 0))
        unless_all_goes_well.callback(stdin.close)
        stdout = Writer(device(command.stdout, 1))
        unless_all_goes_well.callback(stdout.close)
        merged = command.stderr == subprocess.STDOUT
        stderr = Writer(stdout.device if merged else device(command.stderr, 2))
        unless_all_goes_well.pop_all()
    return stdin, stdout, stderr


class _Tree:
    """The parent's side of a child: the `Tree` of `_process.seam`.

    Every descendant was started by an `open_child` of its own. So it has its own process group,
    and it gets SIGKILL as soon as its parent has exited.
    """

    stdin: trio.abc.SendStream | None
    stdout: trio.abc.ReceiveStream | None
    stderr: trio.abc.ReceiveStream | None

    def __init__(self, child: ChildProcess) -> None:
        self._child = child
        self.pid = child.pid
        self.lost_guardian = False
        command = child._command
        stdin, stdout, stderr = (stream.device for stream in child._streams)
        self.stdin = Writer(stdin) if command.stdin == subprocess.PIPE else None
        self.stdout = _Output(stdout) if command.stdout == subprocess.PIPE else None
        self.stderr = _Output(stderr) if command.stderr == subprocess.PIPE else None
        self._outputs = [each for each in (self.stdout, self.stderr) if isinstance(each, _Output)]

    @property
    def returncode(self) -> int | None:
        return self._child.returncode

    async def wait_exited(self) -> None:
        await self._child._exited.wait()

    async def wait_gone(self) -> None:
        await self._child._gone.wait()

    def pids(self) -> tuple[int, ...]:
        return tuple(sorted(each.pid for each in self._child._family() if each.running))

    def send_signal(self, number: int, *, group: bool = False) -> None:
        if number:
            self._child.send_signal(number)

    def begin_stopping(self) -> None:
        if self._child._frozen:
            self._child.send_signal(signal.SIGCONT)
        for output in self._outputs:
            self._child._nursery.start_soon(output.collect)

    def kill(self) -> None:
        for each in list(self._child._family()):
            each.kill()

    def close(self) -> None:
        self.kill()
        if isinstance(self.stdin, Writer):
            self.stdin.close()
        for output in self._outputs:
            output.release_pipe()


class _Output(Output):
    """The real rules for a child's output while it is stopped, on a simulated pipe."""

    def __init__(self, pipe: Device) -> None:
        self._device = pipe
        super().__init__(cast(trio.lowlevel.FdStream, Reader(pipe)))

    def fileno(self) -> int:
        raise SimulationError("a simulated pipe has no file descriptor: use receive_some()")

    def release_pipe(self) -> None:
        if not self._ended:
            self._unread += self._device.read(PIPE_BUFFER) or b""
        self._ended = True
        self._pipe.close()
