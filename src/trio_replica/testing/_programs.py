"""`open_child` on a node: which programs there are, and how one is started and stopped."""

import contextlib
import contextvars
import errno
import os
import shlex
import signal
import stat
import subprocess
from functools import partial
from typing import cast

import trio

from .._process.output import Output
from .._process.seam import Command, simulated_start
from ._child import ChildProcess, Program, Streams, _Parent
from ._errors import SimulationError
from ._kernel.ports import os_error
from ._kernel.process import Process
from ._stdio import PIPE_BUFFER, Device, File, Pipe, Reader, Writer


class Programs:
    def __init__(self, nursery: trio.Nursery) -> None:
        self.started: list[ChildProcess] = []
        self._nursery = nursery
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
        await parent._process.debt.paid()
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
        tree = _Tree(child, command, self._nursery)
        self.started.append(child)
        child._record("start", shlex.join(command.argv))
        child._start(self._nursery, self.context_for(child, context), partial(child._main, program))
        await trio.lowlevel.cancel_shielded_checkpoint()
        return tree

    def _find(self, parent: _Parent, command: Command) -> tuple[Program, contextvars.Context]:
        name = command.argv[0]
        if not parent.running:  # It was killed, and its `finally` clauses are running.
            raise os_error(errno.ESRCH)
        if command.pass_fds:
            parent._refuse("passed file descriptors to a child")
        if command.cwd is not None and not stat.S_ISDIR(os.stat(command.cwd).st_mode):
            raise NotADirectoryError(errno.ENOTDIR, os.strerror(errno.ENOTDIR), command.cwd)
        if name not in self._programs:
            hint = f"in a simulation, define it with sim.program({name!r}, async_fn)"
            raise FileNotFoundError(errno.ENOENT, f"{os.strerror(errno.ENOENT)} ({hint})", name)
        return self._programs[name]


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

    def __init__(self, child: ChildProcess, command: Command, nursery: trio.Nursery) -> None:
        self._child = child
        self._then = child._parent._process.debt.then
        self._nursery = nursery
        self.pid = child.pid
        self.lost_guardian = False
        self.returncode: int | None = None
        child._on_exit = partial(setattr, self, "returncode")
        stdin, stdout, stderr = (stream.device for stream in child._streams)
        self.stdin = Writer(stdin) if command.stdin == subprocess.PIPE else None
        self.stdout = _Output(stdout) if command.stdout == subprocess.PIPE else None
        self.stderr = _Output(stderr) if command.stderr == subprocess.PIPE else None
        self._outputs = [each for each in (self.stdout, self.stderr) if isinstance(each, _Output)]

    async def wait_exited(self) -> None:
        await self._child._exited.wait()

    async def wait_gone(self) -> None:
        await self._child._gone.wait()

    def pids(self) -> tuple[int, ...]:
        return tuple(sorted(each.pid for each in self._child._family() if each.running))

    def send_signal(self, number: int, *, group: bool = False) -> None:
        if number:
            self._then(lambda: self._child.send_signal(number))

    def begin_stopping(self) -> None:
        self._then(self._begin_stopping)

    def _begin_stopping(self) -> None:
        if self._child._frozen:
            self._child.send_signal(signal.SIGCONT)
        for output in self._outputs:
            self._nursery.start_soon(output.collect)

    def kill(self) -> None:
        self._then(self._kill)

    def _kill(self) -> None:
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
