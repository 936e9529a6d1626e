"""The launcher's side of the guardian: start a node's children, hear how they end, stop them."""

import errno
import logging
import marshal
import os
import signal
import sys
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, closing, suppress
from dataclasses import dataclass, field
from pathlib import Path

import trio

from trio_replica._util.logs import log

from . import guardian
from .console import Console, Sink
from .job import Job
from .placement import Placement
from .relay import Relay

logger = logging.getLogger("trio_replica.run")


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


@dataclass
class Child:
    stdout: Relay | None  # Without a prefix or a log, the child writes straight to ours.
    stderr: Relay
    guardian_fds: tuple[int, int]  # the other ends of those two, as the guardian knows them
    rank: int = 0
    program: str = ""
    pid: int | None = None
    returncode: int | None = None
    start_errno: int | None = None
    signals: list[int] = field(default_factory=list)  # those that we sent it

    @property
    def relays(self) -> dict[str, Relay]:
        return {"stderr": self.stderr} | ({"stdout": self.stdout} if self.stdout else {})

    @property
    def exit_code(self) -> int:
        """As a shell would give it."""
        assert self.returncode is not None
        return self.returncode if self.returncode >= 0 else 128 - self.returncode

    def describe(self) -> str:
        if self.start_errno is not None:
            return f"{self.program} could not be started: {os.strerror(self.start_errno)}"
        if self.returncode is None:
            how = "is still running"
        elif self.returncode < 0:
            how = f"was killed by {signal_name(-self.returncode)}"
        else:
            how = f"exited with code {self.returncode}"
        if self.signals and self.returncode != -self.signals[0]:
            how += f" after we sent {signal_name(self.signals[0])}"
        elif self.signals:
            how += ", which we sent"
        return f"{self.program} (RANK {self.rank}, pid {self.pid}) {how}"


class Children:
    """`endings` yields each child as it ends, and closes when the whole tree is gone."""

    def __init__(self, job: Job, nursery: trio.Nursery, children: list[Child], orders: int) -> None:
        self.started = trio.Event()
        self.gone = trio.Event()
        self.lost_guardian = False
        self._job = job
        self._nursery = nursery
        self._children = children
        self._orders_fd = orders
        self._orders: trio.lowlevel.FdStream | None = trio.lowlevel.FdStream(orders)
        self._plan_sent = False
        self._stopping = False
        self._send_ending, self.endings = trio.open_memory_channel[Child](len(children))

    def launched(self) -> list[Child]:
        return [child for child in self._children if child.pid or child.start_errno is not None]

    async def start(self, placement: Placement) -> None:
        argv = placement.argv(self._job)
        # Slurm may send the signal that asks us for a drain to every process of the step.
        ignored = [int(signal.SIGUSR1)] if self._job.serve and "SLURM_STEP_ID" in os.environ else []
        plan = []
        for local_rank, child in enumerate(self._children):
            child.rank, child.program = placement.first_rank + local_rank, argv[0]
            await self._start_relays(child, placement.attempt)
            environ = placement.environ(self._job, local_rank)
            encoded = {os.fsencode(name): os.fsencode(value) for name, value in environ.items()}
            plan.append((list(map(os.fsencode, argv)), encoded, ignored, *child.guardian_fds))
        data = marshal.dumps(plan)
        if self._orders:
            # A dead guardian shows in its reports.
            with suppress(trio.BrokenResourceError, trio.ClosedResourceError):
                await self._orders.send_all(len(data).to_bytes(8) + data)
                self._plan_sent = True

    async def _start_relays(self, child: Child, attempt: int) -> None:
        for name, relay in child.relays.items():
            if self._job.prefix_output:
                relay.prefix = b"[%d] " % child.rank
            if self._job.log_dir:
                folder = Path(self._job.log_dir, f"attempt_{attempt}", f"rank_{child.rank}")
                await self._nursery.start(relay.copy_to_file, folder / f"{name}.log")
            self._nursery.start_soon(relay.run)

    def forward(self, number: int) -> None:
        self._order(number)

    def ask_to_stop(self, number: int, *, drain: bool = False) -> None:
        """Only the first request counts: a second signal could interrupt a child's saving.

        A `drain` signals the children alone, and not their process groups.
        """
        if not self._stopping:
            self._stopping = True
            self._order(number, guardian.DRAIN if drain else guardian.STOP)

    def kill(self) -> None:
        if self._orders:
            self._note_signal(signal.SIGKILL)
            self._orders.close()
            self._orders = None

    async def stop(self) -> None:
        """SIGTERM, then SIGKILL after the grace."""
        if self._plan_sent and self._orders:
            self.ask_to_stop(signal.SIGTERM)
            with trio.move_on_after(self._job.grace):
                await self.gone.wait()
            if not self.gone.is_set():
                text = f"processes remain after --grace {self._job.grace:g}; killing them"
                log(logger, logging.WARNING, text)
        self.kill()
        with trio.move_on_after(guardian.KILL_SECONDS + 1):
            await self.gone.wait()
        async with trio.open_nursery() as nursery:
            for child in self._children:
                for relay in child.relays.values():
                    nursery.start_soon(relay.finish)

    def _order(self, number: int, flags: int = 0) -> None:
        if self._plan_sent and self._orders:
            self._note_signal(number)
            with suppress(BrokenPipeError, BlockingIOError):
                os.write(self._orders_fd, bytes([number | flags]))

    def _note_signal(self, number: int) -> None:
        for child in self._children:
            if child.returncode is None and number not in child.signals:
                child.signals.append(number)

    async def read_reports(self, reports: trio.lowlevel.FdStream, process: trio.Process) -> None:
        unread = b""
        async for data in reports:
            *lines, unread = (unread + data).split(b"\n")
            for what, index, number in map(bytes.split, lines):
                self._record(what, self._children[int(index)], int(number))
        self.lost_guardian = await process.wait() != 0
        if self.lost_guardian and sys.platform == "linux":
            for child in self.launched():
                if child.returncode is None:
                    child.returncode = -signal.SIGKILL  # the guardian's parting signal
        self._send_ending.close()
        self.gone.set()

    def _record(self, what: bytes, child: Child, number: int) -> None:
        if what == b"started":
            child.pid = number
            if all(other.pid for other in self._children):
                self.started.set()
            return
        if what == b"exited":
            child.returncode = number
        else:
            child.start_errno, child.returncode = number, 127 if number == errno.ENOENT else 126
        for relay in child.relays.values():
            relay.catch_up()
        self._send_ending.send_nowait(child)


@asynccontextmanager
async def open_children(job: Job, console: Console) -> AsyncIterator[Children]:
    """Start the guardian, so that it is ready by the time the replica has assembled."""
    with ExitStack() as our_ends, ExitStack() as their_ends:
        passed: list[int] = []

        def pass_on(fd: int) -> int:
            their_ends.callback(os.close, fd)
            passed.append(fd)
            return fd

        def relay_to(sink: Sink, *, breaks_with_sink: bool = False) -> tuple[Relay, int]:
            read_end, write_end = os.pipe()
            relay = Relay(read_end, sink, breaks_with_sink=breaks_with_sink)
            our_ends.callback(relay.close)
            return relay, pass_on(write_end)

        def prepare_child() -> Child:
            stderr, stderr_fd = relay_to(console.stderr)
            if not (job.prefix_output or job.log_dir):
                return Child(None, stderr, (1, stderr_fd))
            stdout, stdout_fd = relay_to(console.stdout, breaks_with_sink=True)
            return Child(stdout, stderr, (stdout_fd, stderr_fd))

        (orders_in, orders_out), (reports_in, reports_out) = os.pipe(), os.pipe()
        reports = our_ends.enter_context(closing(trio.lowlevel.FdStream(reports_in)))
        command = [sys.executable, "-I", "-S", guardian.__file__]
        command += [str(pass_on(orders_in)), str(pass_on(reports_out))]
        async with trio.open_nursery() as nursery:
            children = Children(
                job, nursery, [prepare_child() for _ in range(job.nproc)], orders_out
            )
            our_ends.callback(children.kill)
            process = await trio.lowlevel.open_process(
                command, pass_fds=passed, start_new_session=True
            )
            their_ends.close()
            nursery.start_soon(children.read_reports, reports, process)
            yield children
            nursery.cancel_scope.cancel()
