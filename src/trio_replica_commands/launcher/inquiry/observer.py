"""What one node can find out about its own children."""

import logging
import signal

import msgspec
import trio

from trio_replica_commands.plumbing import clip

from ..children import ChildRecord, Children
from ..diagnosis.errors import find_error, read_record
from ..diagnosis.facts import NOT_STARTED, Blame, ChildFacts, Quote, Stack
from ..diagnosis.machine import count_oom_kills, stopped_pids
from ..stacks.dumps import shorten
from ..stacks.places import describe_place
from ..stacks.reader import StackReader
from .hangs import HangOptions, ProgressMeter

logger = logging.getLogger("trio_replica.run")

_RECORD_SECONDS = 0.5  # The file may be on a shared file system that has stopped answering.
_FRESH_SECONDS = 30  # A child that lives on for longer after an error has probably handled it.
_FRESH_LINES = 20
_STOP_POLL_SECONDS = 2
_LONGEST_DESCRIPTION = 2000
_KILLED = 128 + signal.SIGKILL
_CRASHES = [128 + signal.Signals[f"SIG{name}"] for name in ("SEGV", "BUS", "ILL", "FPE", "ABRT")]


class Observer:
    def __init__(
        self, options: HangOptions, node: int, children: Children, *, serves: bool
    ) -> None:
        self.progress = ProgressMeter(options, children)
        self._node = node
        self._serves = serves
        self._children = children
        self._stacks = StackReader(None if options.no_stacks else children.scratch)
        self._earlier_oom_kills = count_oom_kills()

    def environ(self, rank: int) -> dict[str, str]:
        """What a child needs in its environment, for us to watch it."""
        return self._stacks.environ(rank) | self.progress.environ(rank)

    async def examine_ended(
        self, child: ChildRecord, exit_code: int, remark: str = ""
    ) -> ChildFacts:
        """`exit_code` is the job's, if it fails for this child, or else 0."""
        if child.may_have_an_error:
            await self._read_record(child)
        quote = child.quote or self._last_complaint(child)
        frames = quote.frames if quote else ()
        if child.exit_code in _CRASHES and not frames:
            frames, child.dump = self._stacks.read_crash(child.rank, child.stderr.lines())
            remark = f" at {describe_place(frames)}{remark}" if frames else remark
        if exit_code:
            remark += self._hint_at_memory(child)
        return ChildFacts(
            rank=child.rank,
            node=self._node,
            description=clip(child.describe() + remark, _LONGEST_DESCRIPTION),
            exit_code=exit_code,
            returncode=child.returncode if child.pid else None,
            lines=tuple(child.last_words()) if exit_code else (),
            error=quote.headline if quote else None,
            blame=quote.blame if quote else Blame.itself,
            stack=Stack(shorten(frames), "" if frames else f"ended with code {child.exit_code}"),
        )

    async def examine(self, child: ChildRecord, *, has_failed: bool) -> ChildFacts:
        """Any child. One that is running is asked for its stacks."""
        if child.pid is None and child.start_errno is None:
            stack = Stack(problem=NOT_STARTED)
            return ChildFacts(
                rank=child.rank, node=self._node, description="", exit_code=None, stack=stack
            )
        await self._read_record(child)
        if child.pid is None or child.returncode is not None:
            return await self.examine_ended(child, child.exit_code)
        # Asking may wake the child or even end it, so all the rest is noted first.
        quote = child.recorded or self._fresh_traceback(child)
        facts = ChildFacts(
            rank=child.rank,
            node=self._node,
            description=clip(child.describe(), _LONGEST_DESCRIPTION),
            exit_code=None,
            lines=quote.lines if quote else (),
            error=quote.headline if quote else None,
            blame=quote.blame if quote else Blame.itself,
            is_stopped=bool(stopped_pids(child.pid)),
            is_overdue=self.progress.is_overdue(child),
        )
        stack, dump = await self._stacks.read(child.rank, child.pid, has_failed=has_failed)
        if has_failed:
            child.dump = dump
        return msgspec.structs.replace(facts, stack=stack)

    async def _read_record(self, child: ChildRecord) -> None:
        if child.output.error_file:
            with trio.move_on_after(_RECORD_SECONDS):
                child.recorded = await trio.to_thread.run_sync(
                    read_record, child.output.error_file, abandon_on_cancel=True
                )

    def _fresh_traceback(self, child: ChildRecord) -> Quote | None:
        """A line that merely says "error" is no evidence against a child that is still running."""
        is_fresh = trio.current_time() - child.output.last_error_output < _FRESH_SECONDS
        quote = child.quote if is_fresh else None
        return quote if quote and quote.frames and quote.lines_since <= _FRESH_LINES else None

    def _last_complaint(self, child: ChildRecord) -> Quote | None:
        """After losing a peer, vLLM exits with 0, and SGLang sends itself SIGKILL."""
        is_fresh = trio.current_time() - child.output.last_error_output < _FRESH_SECONDS
        quote = find_error(child.stderr.lines()) if self._serves and is_fresh else None
        return quote if quote and quote.blame in (Blame.peer, Blame.timeout) else None

    def _saw_an_oom_kill(self) -> bool:
        before, now = self._earlier_oom_kills, count_oom_kills()
        return before is not None and now is not None and now > before

    def _hint_at_memory(self, child: ChildRecord) -> str:
        """The kernel may have chosen one of the child's helpers, so any failure gets the first."""
        if self._saw_an_oom_kill():
            return "; its cgroup shows an out-of-memory kill during this attempt"
        if count_oom_kills() is None and child.exit_code == _KILLED and not child.signals:
            return "; if nobody killed it, look in `dmesg` for an out-of-memory kill"
        return ""

    async def log_stopped_children(self) -> None:
        """A stopped child may be in a debugger's hands, so this alone fails nothing."""
        sightings = dict.fromkeys(range(len(self._children.records)), 0)
        while True:
            await trio.sleep(_STOP_POLL_SECONDS)
            for index, child in enumerate(self._children.launched()):
                is_running = child.pid is not None and child.returncode is None
                pids = stopped_pids(child.pid) if child.pid and is_running else []
                who = f"on node {self._node}, {child.who}"
                # Twice, since Ctrl-Z stops the children a moment before it stops us.
                if pids and sightings[index] == 1:
                    listed = " ".join(map(str, pids))
                    text = f"{who} is stopped by a signal; `kill -CONT {listed}` lets it go on"
                    logger.warning(text, extra={"stopped_pids": pids})
                elif is_running and not pids and sightings[index] > 1:
                    logger.info(f"{who} is running again")
                sightings[index] = sightings[index] + 1 if pids else 0
                await trio.lowlevel.checkpoint()
