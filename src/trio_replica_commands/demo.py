"""`trio-replica demo`: real processes, a real fault, and a check of what each one saw."""

import os
import shutil
import signal
import subprocess
import sys
import textwrap
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

import msgspec
import trio

from trio_replica import printable

from .demo_rank import Bound, Gathered, LeftBlock, Milestone, Orders, Ready
from .options import CommandError, Parser, UsageError, flag, one_of, whole_number
from .plumbing import quoted

R = TypeVar("R", bound=Milestone)

RANK_COMMAND = [sys.executable, "-P", "-m", "trio_replica_commands.demo_rank"]
# Seconds. The timeout that a fault is there to show is short, and all other waits are patient.
SHORT_TIMEOUT = 1.5
PATIENCE = 60.0

_EXPECTED_KIND = {
    "kill": "disconnected",
    "freeze": "silent",
    "absent": "AssemblyTimeout",
    "none": "finished",
}
_REPORTS = msgspec.json.Decoder(Ready | Bound | Gathered | LeftBlock)
_BOLD, _CYAN, _BOLD_GREEN = "1", "36", "1;32"  # a terminal's codes

_DESCRIPTION = """\
Watch real processes assemble, lose a rank and all say which.

The processes meet on loopback and exchange a value. Then the fault is injected,
and each shows what it saw and how soon. The exit status is 0 only if all
reacted as they should."""


@dataclass(frozen=True, kw_only=True)
class DemoOptions:
    nnodes: int = flag(
        4, whole_number(2, 64), "N", "How many ranks, counting the leader. Each is a process."
    )
    fault: str = flag(
        "kill",
        lambda text: one_of(*_EXPECTED_KIND)(text.lower()),
        "|".join(_EXPECTED_KIND),
        "What befalls one worker: SIGKILL, SIGSTOP, never starting, or nothing. [default: kill]",
    )


def main(words: list[str]) -> None:
    parser = Parser("trio-replica demo [OPTIONS]", _DESCRIPTION, {"Options": [DemoOptions]})
    given, arguments = parser.read(words)
    if arguments:
        raise UsageError(f"the demo takes no argument, such as {quoted(arguments[0])}")
    options = given.read(DemoOptions)
    if os.name != "posix":
        raise CommandError("the demo needs POSIX signals; on Windows, run it in WSL")
    try:
        trio.run(Demo(options.nnodes, options.fault).run)
    except KeyboardInterrupt:
        _say("\nInterrupted; every rank has been stopped.")
        sys.exit(128 + signal.SIGINT)
    except BrokenPipeError:  # as under `| head`
        os._exit(1)  # Python would try the pipe again as it exits, and complain.


class DemoFailed(CommandError):
    def __init__(self, problem: str) -> None:
        super().__init__("\n".join(_lines(f"the demo failed: {problem}")))


class Rank:
    """The demo's end of one child process."""

    def __init__(self, number: int, process: trio.Process) -> None:
        self.number = number
        self.process = process
        self._unread = b""

    async def send(self, orders: Orders) -> None:
        assert self.process.stdin is not None
        with suppress(trio.BrokenResourceError):  # The next `expect` says how it died.
            await self.process.stdin.send_all(msgspec.json.encode(orders) + b"\n")

    async def expect(self, kind: type[R], deed: str) -> R:
        with trio.move_on_after(PATIENCE) as patience:
            report = await self._next_report()
            if report is None:
                status = await self.process.wait()
                raise DemoFailed(f"rank {self.number} did not {deed}: it {_exited(status)}")
        if patience.cancelled_caught:
            raise DemoFailed(f"rank {self.number} did not {deed} within {PATIENCE:g} s")
        if not isinstance(report, kind):
            instead = report.message if isinstance(report, LeftBlock) else repr(report)
            raise DemoFailed(f"rank {self.number} did not {deed}: {instead}")
        return report

    async def expect_exit(self, expected: int) -> None:
        with trio.move_on_after(PATIENCE):
            status = await self.process.wait()
            if status != expected:
                raise DemoFailed(f"rank {self.number} {_exited(status)}, not {expected}")
            return
        raise DemoFailed(f"rank {self.number} did not exit within {PATIENCE:g} s")

    async def _next_report(self) -> Milestone | None:
        assert self.process.stdout is not None
        while True:
            while b"\n" in self._unread:
                line, _, self._unread = self._unread.partition(b"\n")
                with suppress(msgspec.DecodeError):  # A site's start-up hook may print, too.
                    report: Milestone = _REPORTS.decode(line)
                    return report
            data = await self.process.stdout.receive_some()
            if not data:
                return None
            self._unread += data


class Demo:
    def __init__(self, nnodes: int, fault: str) -> None:
        self.nnodes = nnodes
        self.fault = fault
        self.victim = None if fault == "none" else min(2, nnodes - 1)
        self.ranks: list[Rank] = []
        self.secret = os.urandom(32).hex()  # So that the demo leaves no file behind.

    async def run(self) -> None:
        try:
            await self.spawn()
            began = await self.introduce()
            if self.fault != "absent":
                await self.watch_assembly(began)
            await self.judge(self.inject_fault(began))
        finally:
            await self.reap()

    async def spawn(self) -> None:
        numbers = list(range(self.nnodes))
        if self.fault == "absent":
            numbers = [number for number in numbers if number != self.victim]
            _heading(f"Starting a replica of {self.nnodes} on this machine, but not all of it")
        else:
            _heading(f"Starting a replica of {self.nnodes} processes on this machine")
        for number in numbers:
            try:
                # A group of its own keeps Ctrl-C from a child. And if the demo is killed, the
                # kernel sends SIGHUP and SIGCONT to an orphaned group that has a frozen member.
                process = await trio.lowlevel.open_process(
                    RANK_COMMAND, stdin=subprocess.PIPE, stdout=subprocess.PIPE, process_group=0
                )
            except OSError as error:
                raise DemoFailed(f"cannot start rank {number}: {error}; lower --nnodes") from None
            self.ranks.append(Rank(number, process))
        for rank in self.ranks:
            await rank.expect(Ready, "start")

    async def introduce(self) -> float:
        """Let the leader pick a port and tell the workers which. Return when it was bound."""
        leader, *workers = self.ranks
        await leader.send(self.orders(leader, "127.0.0.1:0"))
        bound = await leader.expect(Bound, "listen")
        for worker in workers:
            await worker.send(self.orders(worker, bound.addr))
        _row(leader, f"pid {leader.process.pid}", f"leads, listening on {bound.addr}")
        for worker in workers:
            _row(worker, f"pid {worker.process.pid}", "dials the leader")
        return bound.at

    def orders(self, rank: Rank, addr: str) -> Orders:
        return Orders(
            addr,
            rank.number,
            self.nnodes,
            timeout=SHORT_TIMEOUT if self.fault == "absent" else PATIENCE / 2,
            silence_timeout=SHORT_TIMEOUT if self.fault == "freeze" else PATIENCE / 2,
            secret=self.secret,
            finish=self.fault == "none",
        )

    async def watch_assembly(self, began: float) -> None:
        reports = {rank: await rank.expect(Gathered, "assemble") for rank in self.ranks}
        replica_id = reports[self.ranks[0]].replica_id
        _heading(f"\nReplica {replica_id} assembled, and its ranks exchanged pids")
        for rank, report in reports.items():
            _row(rank, _milliseconds(report.at - began), f"all_gather() returned {report.pids}")
            if report.pids != [rank.process.pid for rank in self.ranks]:
                raise DemoFailed(f"rank {rank.number} gathered the wrong pids")
            if report.replica_id != replica_id:
                raise DemoFailed(f"rank {rank.number} is in replica {report.replica_id}")

    def inject_fault(self, began: float) -> float:
        """Return the moment from which the ranks' reactions are timed."""
        if self.victim is None:
            _heading("\nNo fault: every rank calls finish()")
            return began
        if self.fault == "absent":
            _heading(f"\nRank {self.victim} never starts; the timeout is {SHORT_TIMEOUT:g} s")
            return began
        process = self.ranks[self.victim].process
        if self.fault == "kill":
            _heading(f"\nKilling rank {self.victim} with SIGKILL while all are idle")
        else:
            _heading(
                f"\nFreezing rank {self.victim} with SIGSTOP while all are idle; "
                f"the silence timeout is {SHORT_TIMEOUT:g} s"
            )
        injected = time.monotonic()
        process.send_signal(signal.SIGKILL if self.fault == "kill" else signal.SIGSTOP)
        return injected

    async def judge(self, since: float) -> None:
        survivors = [rank for rank in self.ranks if rank.number != self.victim]
        outcomes = {}
        for rank in survivors:
            outcomes[rank] = outcome = await rank.expect(LeftBlock, "leave its block")
            _row(rank, _milliseconds(outcome.at - since), outcome.message)

        blamed = () if self.victim is None else (self.victim,)
        kind = _EXPECTED_KIND[self.fault]
        for rank, outcome in outcomes.items():
            if (outcome.kind, outcome.blamed) != (kind, blamed) or outcome.at < since:
                duty = f"name rank {self.victim} ({kind})" if blamed else "finish"
                raise DemoFailed(f"rank {rank.number} did not {duty}: {outcome.message}")
            await rank.expect_exit(1 if blamed else 0)

        slowest = _milliseconds(max(outcome.at for outcome in outcomes.values()) - since)
        if not blamed:
            verdict = f"all {self.nnodes} ranks finished"
        elif len(survivors) == 1:
            verdict = f"the leader named rank {self.victim}"
        else:
            verdict = f"all {len(survivors)} other ranks named rank {self.victim}"
        _say(_styled(f"\nOK: {verdict} within {slowest}, and exited.", _BOLD_GREEN))

    async def reap(self) -> None:
        for rank in self.ranks:
            rank.process.kill()
        with trio.move_on_after(PATIENCE, shield=True):
            for rank in self.ranks:
                assert rank.process.stdio is not None
                await rank.process.stdio.aclose()
                await rank.process.wait()


def _say(text: str) -> None:
    print(text, flush=True)


def _styled(text: str, code: str) -> str:
    if not sys.stdout.isatty() or os.environ.get("NO_COLOR"):
        return text
    return f"\x1b[{code}m{text}\x1b[0m"


def _heading(text: str) -> None:
    _say(_styled(text, _BOLD))


def _lines(text: str) -> list[str]:
    """An error has a line for each of its notes, and has escaped any line break from a peer."""
    return [printable(line) for line in text.split("\n")]


def _row(rank: Rank, figure: str, text: str) -> None:
    name, figure = f"  rank {rank.number:<2}", f"{figure:>11}  "
    lines = _lines(text)
    indent = len(name + figure)
    if sys.stdout.isatty():
        width = max(shutil.get_terminal_size().columns - indent, 20)
        lines = [
            part for line in lines for part in textwrap.wrap(line, width, break_on_hyphens=False)
        ]
    _say(_styled(name, _CYAN) + figure + f"\n{' ' * indent}".join(lines))


def _milliseconds(seconds: float) -> str:
    return f"{seconds * 1000:.1f} ms"


def _exited(status: int) -> str:
    return f"died of signal {-status}" if status < 0 else f"exited with status {status}"
