"""PyTorch's store at MASTER_PORT, which the leader's launcher hosts as torchrun does.

A script that was written for torchrun may dial the store without `init_process_group`, or use it
after RANK 0 has exited. So no child can be its host.

The server is PyTorch's own, in a process under the children's Python. That process takes seconds to
import PyTorch, so two things keep it out of the children's way. It lasts across the attempts, and
makes an empty store for each. And it is the launcher that listens on the port, before any child
starts, and then hands the socket over. A child that dials early waits in the backlog.
"""

import array
import enum
import logging
import math
import os
import signal
import socket
import subprocess
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import trio

from trio_replica import ChildStuck, open_child, printable

from ..options import Given
from ..plumbing import clip
from ..signals import describe_exit
from .command import Command, is_python, with_its_interpreter

logger = logging.getLogger("trio_replica.run")

_SCRIPT = Path(__file__).with_name("hook") / "_trio_replica_hook" / "store.py"
_OPT_OUT = "TORCH_DISABLE_SHARE_RDZV_TCP_STORE"  # torchrun's own name for it
_FLAGS = (
    *("--master-addr", "--master-port", "--rdzv-endpoint", "--rdzv-backend", "--rdzv-conf"),
    *("--rdzv-id", "--standalone", "--local-addr", "--nproc-per-node"),
)
# A scheduler may signal every process of the job. The children may need the store while they save.
_IGNORED = (
    *(signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT),
    *(signal.SIGUSR1, signal.SIGUSR2),
)
# It needs no threads for arithmetic, and no accelerator's plug-in.
_LEAN = {"OMP_NUM_THREADS": "1", "TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
_START_SECONDS = 60
_CLOSE_SECONDS = 3
_POLL_SECONDS = 0.05
_QUIET_SECONDS = 1  # A longer wait at the end would look like a hang.
_LINE_BYTES = 65536
_BACKLOG = 65535  # Every RANK may be in it at once. The kernel lowers this to its own limit.


def choose_python(given: Given, command: Command, *, serve: bool) -> str | None:
    """The Python that is to host the store, or `None` if this line leaves that to its children."""
    if serve or os.environ.get(_OPT_OUT) == "1" or not _was_written_for_torchrun(given):
        return None
    words = command.leaders.words
    for word in *words, *command.workers.words:
        if "{master_port}" in word or "{master_endpoint}" in word:
            return None  # The command is told the port so that it can listen there.
    if words[0] == os.environ.get("PYTHON_EXEC"):
        return words[0]
    interpreter = with_its_interpreter(words, command.environ)[0]
    return interpreter if is_python(interpreter) else None


def _was_written_for_torchrun(given: Given) -> bool:
    def has(name: str) -> bool:
        is_torchruns = given.is_typed(name) or given.source(name).startswith("PET_")
        return is_torchruns and (name, given.text(name)) != ("--standalone", "0")

    # --nnodes is our flag as well, so it says nothing beside one that only we have.
    is_ours = "--addr" in given or "--local" in given
    return any(map(has, _FLAGS)) or (has("--nnodes") and not is_ours)


class Store:
    """One for each node. It does nothing until that node leads."""

    _nursery: trio.Nursery  # `run` opens it.

    def __init__(self, python: str | None, command: Command) -> None:
        self.is_lingering = False
        self._python = python
        self._command = command
        self._host: _Host | None = None
        self._listener: socket.socket | None = None
        self._serving = trio.CancelScope()
        self._lingering = trio.CancelScope()

    async def run(self, *, task_status: trio.TaskStatus[None]) -> None:
        """Cancelling this kills the process."""
        async with trio.open_nursery() as self._nursery:
            task_status.started()
            await trio.sleep_forever()

    def start_early(self) -> None:
        """Begin the import, unless that has been done or is known to fail."""
        host = self._host
        if self._python and (host is None or (host.state is _State.over and not host.is_unfit)):
            environ = self._command.lasting_environ(0) | _LEAN
            self._host = _Host()
            self._nursery.start_soon(self._host.run, self._python, environ)

    def retire(self) -> None:
        """Another launcher leads now. If it is on this host, it needs the port."""
        self._stop_listening()
        if self._host:
            self._host.kill()

    async def prepare(self, *, leads: bool) -> bool:
        """Close the last attempt's store, and return whether this node will host the next.

        Not until the nodes have met again is it known that their old children have gone.
        """
        was_opened = self._listener is not None
        self._stop_listening()
        if not leads:
            self.retire()
        if self._host:
            await self._host.free_the_port(was_needed=was_opened)
        if not leads or self._python is None:
            return False
        self.start_early()
        assert self._host is not None
        await self._host.wait_while(_State.starting)
        return self._host.state is not _State.over

    def open(self, port: int, on_failure: Callable[[str], None]) -> None:
        """Listen at once. Raises `OSError`."""
        self.start_early()  # The process may have died during --before-attempt.
        has_both = socket.has_dualstack_ipv6()
        family = socket.AF_INET6 if has_both else socket.AF_INET
        listener = socket.create_server(
            ("", port), family=family, dualstack_ipv6=has_both, backlog=_BACKLOG
        )
        self._listener, self._serving = listener, trio.CancelScope()
        self._nursery.start_soon(self._serve, listener, self._serving, on_failure)

    def _stop_listening(self) -> None:
        self._serving.cancel()
        if self._listener:
            self._listener.close()
            self._listener = None

    async def _serve(
        self, listener: socket.socket, scope: trio.CancelScope, on_failure: Callable[[str], None]
    ) -> None:
        host = self._host
        assert host is not None
        with scope, listener:
            await host.wait_while(_State.starting, _State.importing)
            await trio.lowlevel.checkpoint_if_cancelled()  # If so, the listener has been closed.
            if host.state is _State.over:
                await trio.lowlevel.wait_readable(listener)  # The script may never want the store.
            else:
                await host.serve(listener)
            on_failure(
                f"the process that hosts PyTorch's store has failed: {host.trouble}. To leave "
                f"the store to RANK 0, set {_OPT_OUT}=1"
            )

    async def outlast_its_clients(self, most_seconds: float) -> None:
        """Return once nobody is connected."""
        began = trio.current_time()
        self._lingering.deadline = began + most_seconds
        self.is_lingering, has_said_so = True, False
        with self._lingering:
            while self._host and self._host.has_clients():
                await trio.sleep(_POLL_SECONDS)
                if not has_said_so and trio.current_time() > began + _QUIET_SECONDS:
                    has_said_so = True
                    logger.info(
                        "keeping PyTorch's store until other nodes' children have left it, or "
                        "--grace has passed"
                    )

    def abandon_clients(self) -> None:
        self._lingering.cancel()


class _State(enum.Enum):
    starting = enum.auto()  # It has yet to say whether it has PyTorch.
    importing = enum.auto()
    idle = enum.auto()
    serving = enum.auto()
    over = enum.auto()  # It has gone, or is being killed.


class _Host:
    """One process. `hook/_trio_replica_hook/store.py` is its side."""

    def __init__(self) -> None:
        self.state = _State.starting
        self.trouble = "it does not answer"
        self.is_unfit = False  # Another process would fail in the same way.
        self._changed = trio.lowlevel.ParkingLot()
        self._exited = trio.Event()
        self._pid: int | None = None
        self._overdue_at = trio.current_time() + _START_SECONDS
        self._scope = trio.CancelScope(deadline=self._overdue_at)
        self._connection, self._their_end = trio.socket.socketpair()

    def _become(self, state: _State) -> None:
        if self.state is not _State.over:
            self.state = state
            self._changed.unpark_all()

    async def wait_while(self, *states: _State) -> None:
        while self.state in states:
            await self._changed.park()

    def kill(self) -> None:
        self._become(_State.over)
        self._scope.cancel()

    async def run(self, python: str, environ: dict[str, str]) -> None:
        try:
            with self._scope, self._connection, self._their_end, suppress(ChildStuck):
                async with open_child(
                    [python, _SCRIPT],
                    env=environ,
                    stdin=self._their_end.fileno(),
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    ignore_signals=_IGNORED,
                    grace=0,
                ) as process:
                    self._their_end.close()
                    self._pid = process.pid
                    await self._follow()
                    if not self.is_unfit:
                        self.trouble = f"it {describe_exit(await process.wait())}"
            # The end of one that is serving fails the attempt instead.
            if self.state not in (_State.serving, _State.over):
                logger.warning(f"cannot host PyTorch's store: {self.trouble}")
        except OSError as error:  # The children will fail in the same way, and say so.
            self.trouble = f"it could not be started: {error.strerror}"
        finally:
            self._become(_State.over)
            self._exited.set()

    async def _follow(self) -> None:
        """Return when it has no more to say."""
        unread = b""
        with suppress(OSError):
            while len(unread) < _LINE_BYTES and not self.is_unfit:
                data = await self._connection.recv(_LINE_BYTES)
                if not data:
                    return
                *lines, unread = (unread + data).split(b"\n")
                for line in lines:
                    self._hear(line.decode(errors="replace"))

    def _hear(self, line: str) -> None:
        if line == "found":
            self._scope.deadline = math.inf  # The import may be slow. Children have timeouts.
            self._become(_State.importing)
        elif line == "idle":
            self._become(_State.idle)
        elif line == "absent":
            self.is_unfit = True
            self.kill()
        else:
            self.is_unfit, self.trouble = True, printable(clip(line, 300))

    async def serve(self, listener: socket.socket) -> None:
        """Hand the socket over, and return only if the process ends."""
        self._become(_State.serving)
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [listener.fileno()]))]
        with suppress(OSError, trio.ClosedResourceError):  # It has just gone.
            await self._connection.sendmsg([b"."], rights)
        listener.close()
        await self._exited.wait()

    async def free_the_port(self, *, was_needed: bool) -> None:
        """Have it close its store. If it is stuck, in that or in its import, it is killed."""
        if self.state is _State.serving:
            # If we were cancelled here, a late answer could pass for that to our next request.
            with trio.move_on_after(_CLOSE_SECONDS, shield=True):
                with suppress(OSError, trio.ClosedResourceError):
                    await self._connection.send(b".")
                await self.wait_while(_State.serving)
        is_overdue = was_needed and trio.current_time() > self._overdue_at
        if self.state is _State.serving or (self.state is _State.importing and is_overdue):
            self.kill()
        if self.state is _State.over:
            await self._exited.wait()

    def has_clients(self) -> bool:
        if self.state is not _State.serving:
            return False
        import psutil

        try:
            connections = psutil.Process(self._pid).net_connections("tcp")
        except psutil.Error:
            return False
        # The store is a client of itself, and so has both ends of one connection.
        return sum(each.status == psutil.CONN_ESTABLISHED for each in connections) > 2
