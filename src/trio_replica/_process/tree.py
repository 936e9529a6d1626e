"""A real tree of processes: the owner's side of the guardian, whose docstring has the dialogue."""

import errno
import fcntl
import marshal
import os
import signal
import socket
import sys
from contextlib import ExitStack, suppress
from typing import cast

import trio

from . import guardian, procfs
from .output import Output
from .seam import Command, Tree

LINUX = sys.platform == "linux"

_PACKAGE_FOLDER = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
_RUN_GUARDIAN = "import sys; sys.path += sys.argv[1:2]; from _process.guardian import main; main()"
_NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)
_USUAL_START_SECONDS = 5
_RETRY_SECONDS = 0.01
_ABANDON_SECONDS = 30  # How long a failed start waits for its processes to die.


async def start_tree(command: Command) -> Tree:
    _check_descriptors(command)
    plan = _make_plan(command)
    with ExitStack() as on_failure:
        ours, theirs = socket.socketpair()
        on_failure.enter_context(ours)
        with theirs:
            # With a standard stream closed, the socket could have a number that the child's takes.
            passed = fcntl.fcntl(theirs, fcntl.F_DUPFD_CLOEXEC, 3)
        try:
            python = [sys.executable, "-I", "-S", "-B", "-c", _RUN_GUARDIAN, _PACKAGE_FOLDER]
            # The child inherits its files from the guardian, which then closes its own copies.
            process = await trio.lowlevel.open_process(
                [*python, str(os.getpid()), str(passed)],
                stdin=command.stdin,
                stdout=command.stdout,
                stderr=command.stderr,
                pass_fds=(passed, *command.pass_fds),
                start_new_session=True,
            )
        finally:
            os.close(passed)
        on_failure.pop_all()
    tree = GuardedTree(process, ours, plan)
    try:
        await tree.wait_started(command)
    except BaseException:
        tree.kill()
        try:
            with trio.move_on_after(_ABANDON_SECONDS, shield=True):
                await tree.wait_gone()
        finally:
            tree.close()
        raise
    return tree


def _check_descriptors(command: Command) -> None:
    """Done first, since the next file that we open would take the number of a closed one."""
    streams = {"stdin": command.stdin, "stdout": command.stdout, "stderr": command.stderr}
    for name, fd in (*streams.items(), *(("pass_fds", fd) for fd in command.pass_fds)):
        if fd is not None and fd >= 0:
            try:
                fcntl.fcntl(fd, fcntl.F_GETFD)
            except OSError:
                raise OSError(errno.EBADF, f"{name} names file {fd}, which is not open") from None


def _make_plan(command: Command) -> guardian.Plan:
    env = os.environ if command.env is None else command.env
    has_procfs = LINUX and procfs.is_usable()
    return guardian.Plan(
        argv=list(map(os.fsencode, command.argv)),
        env={os.fsencode(name): os.fsencode(value) for name, value in env.items()},
        cwd=None if command.cwd is None else os.fsencode(command.cwd),
        pass_fds=tuple(map(int, command.pass_fds)),
        ignore_signals=command.ignore_signals,
        linux=LINUX,
        has_procfs=has_procfs,
        mark=procfs.new_mark() if has_procfs else None,
    )


class GuardedTree:
    def __init__(self, process: trio.Process, sock: socket.socket, plan: guardian.Plan) -> None:
        sock.setblocking(False)
        self.pid = 0
        self.returncode: int | None = None
        self.lost_guardian = False
        stdout, stderr = (
            None if pipe is None else Output(cast(trio.lowlevel.FdStream, pipe))
            for pipe in (process.stdout, process.stderr)
        )
        self.stdin = process.stdin
        self.stdout: trio.abc.ReceiveStream | None = stdout
        self.stderr: trio.abc.ReceiveStream | None = stderr
        self._outputs = [output for output in (stdout, stderr) if output]
        self._guardian = process
        self._socket = sock
        self._plan = plan
        self._partial_report = b""
        self._start_failure: tuple[bytes, int] | None = None
        self._guardian_finished = False
        self._start_settled = trio.Event()
        self._exited = trio.Event()
        self._gone = trio.Event()
        self._watch_ended = trio.Event()
        self._unsent_orders: dict[bytes, None] = {}
        # A system task needs no nursery around the user's body, so exceptions stay out of groups.
        # Neither the user's cancellations nor Ctrl-C can reach it.
        trio.lowlevel.spawn_system_task(self._watch)

    async def wait_started(self, command: Command) -> None:
        # The program may be running already. If so, a cancellation should stop it in the usual
        # way, with its grace. Only a start that hangs, as on a dead mount, is cut short.
        with trio.move_on_after(_USUAL_START_SECONDS, shield=True):
            await self._start_settled.wait()
        if not self._start_settled.is_set():
            await self._start_settled.wait()
        if self._start_failure:
            what, number = self._start_failure
            path = command.cwd if what == b"bad-cwd" else command.argv[0]
            raise OSError(number, os.strerror(number), path)
        if not self.pid:
            raise ChildProcessError(
                errno.ECHILD,
                f"its guardian process, run by {sys.executable}, exited with "
                f"{self._guardian.returncode}. See its standard error, and `ulimit -a`",
                command.argv[0],
            )

    async def wait_exited(self) -> None:
        await self._exited.wait()

    async def wait_gone(self) -> None:
        await self._watch_ended.wait()
        if not self._gone.is_set():
            # trio is shutting down, and has cancelled the watch. That closed the guardian's socket,
            # so it is killing the tree.
            await self._guardian.wait()
            self._gone.set()

    def pids(self) -> tuple[int, ...]:
        if self._gone.is_set():
            return ()
        if self.lost_guardian and self._plan.mark is not None:
            found = procfs.marked(self._plan.mark)
        elif self._guardian.returncode is not None and not self.lost_guardian:
            found = []  # The watch has yet to notice, because the event loop was blocked.
        elif self._plan.has_procfs and not self.lost_guardian:
            found = procfs.descendants(self._guardian.pid)
        else:  # We cannot list them. The child's pid is also the number of its process group.
            return (self.pid,)
        return tuple(sorted(each.pid for each in found if not each.dead))

    def send_signal(self, number: int, *, group: bool = False) -> None:
        self._order(guardian.SIGNAL_GROUP if group else guardian.SIGNAL_CHILD, number)

    def begin_stopping(self) -> None:
        self._order(guardian.BEGIN_STOPPING, 0)
        self._guardian.send_signal(signal.SIGCONT)
        for output in self._outputs:
            if not self._watch_ended.is_set():
                trio.lowlevel.spawn_system_task(output.collect)

    def kill(self) -> None:
        # Unlike closing it, this ends the stream even if our forked children hold the socket too.
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)
        self._guardian.send_signal(signal.SIGCONT)

    def close(self) -> None:
        self.kill()
        if self.stdin:
            cast(trio.lowlevel.FdStream, self.stdin).close()
        for output in self._outputs:
            output.release_pipe()

    def _order(self, kind: int, number: int) -> None:
        # If hundreds are waiting already, repeats are merged, as the kernel does with signals.
        was_behind = bool(self._unsent_orders)
        self._unsent_orders[bytes([kind, number])] = None
        if not was_behind and not self._send_orders():
            trio.lowlevel.spawn_system_task(self._send_orders_later)

    def _send_orders(self) -> bool:
        """Returns whether none is left."""
        for order in list(self._unsent_orders):
            try:
                self._socket.send(order, _NO_SIGPIPE)
            except BlockingIOError:
                return False
            except OSError:
                pass  # The tree is gone, or is being killed.
            del self._unsent_orders[order]
        return True

    async def _send_orders_later(self) -> None:
        # The socket may be closed at any time, so we cannot wait on it.
        while not self._send_orders():  # noqa: ASYNC110
            await trio.sleep(_RETRY_SECONDS)

    async def _watch(self) -> None:
        try:
            await self._watch_guardian()
        finally:
            self._assume_killed()
            self._watch_ended.set()

    async def _watch_guardian(self) -> None:
        with self._socket:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._talk_to_guardian)
                await self._guardian.wait()
                nursery.cancel_scope.cancel()
            with suppress(BlockingIOError):
                self._read_reports()
        if not self._guardian_finished:
            self.lost_guardian = True
            await self._kill_without_guardian()
        self._start_settled.set()
        self._gone.set()

    async def _talk_to_guardian(self) -> None:
        plan = marshal.dumps(vars(self._plan))
        unsent = len(plan).to_bytes(8) + plan
        with suppress(OSError):  # The guardian is dead, or the start was cancelled.
            while unsent:
                await trio.lowlevel.wait_writable(self._socket)
                with suppress(BlockingIOError):
                    unsent = unsent[self._socket.send(unsent, _NO_SIGPIPE) :]
        while True:
            await trio.lowlevel.wait_readable(self._socket)
            with suppress(BlockingIOError):
                return self._read_reports()

    def _read_reports(self) -> None:
        """Return at the end of the stream. Raise `BlockingIOError` if there may be more to come."""
        with suppress(ConnectionError):  # The guardian exited with an order unread.
            while data := self._socket.recv(4096):
                *lines, self._partial_report = (self._partial_report + data).split(b"\n")
                for what, number in map(bytes.split, lines):
                    self._record(what, int(number))

    def _record(self, what: bytes, number: int) -> None:
        if what == b"started":
            self.pid = number
        elif what == b"exited":
            self.returncode = number
            self._exited.set()
        elif what == b"gone":
            self._guardian_finished = True
            return
        else:
            self._start_failure = what, number
        if self.pid or self._start_failure:
            self._start_settled.set()

    async def _kill_without_guardian(self) -> None:
        """The tree's processes are no longer anybody's that we know, so look for their mark."""
        pause = 0.01
        while self._kill_what_can_be_found():
            await trio.sleep(pause)
            pause = min(2 * pause, 1)
            if pause == 1:  # Something is stuck, and `wait()` should not wait for it.
                self._start_settled.set()
                self._assume_killed()

    def _kill_what_can_be_found(self) -> bool:
        if self._plan.mark is None:
            # Once the child has gone, its group may be empty and the number a stranger's.
            ours = self.returncode is None or not self._plan.has_procfs
            return ours and bool(self.pid) and guardian.send_signal(-self.pid, signal.SIGKILL)
        try:
            found = procfs.marked(self._plan.mark)
        except OSError:  # We are out of descriptors or memory, for now.
            return True
        for process in found:
            if not process.dead:
                process.send_signal(signal.SIGKILL)
            elif process.parent == os.getpid():  # Orphans come to us if we are a container's init.
                with suppress(ChildProcessError):
                    os.waitpid(process.pid, os.WNOHANG)
        return not all(process.dead for process in found)

    def _assume_killed(self) -> None:
        """Only its parent could have told us how the child ended."""
        if self.returncode is None:
            self.returncode = -signal.SIGKILL
            self._exited.set()
