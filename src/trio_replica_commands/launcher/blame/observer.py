"""What one node can find out about its own children.

A child's error comes from the hook, or else from the file of PyTorch's `@record`, or else from its
standard error. An exception that was caught counts only if the process exited soon after and
entered no further collective, and a caught `ImportError` never does. If a subprocess died of an
exception shortly before, its error is quoted before its parent's, though the two may be unrelated.

Two endings are a victim's although no exception says so. One is the script's own watchdog: a
SIGALRM, or an exit by another thread while the main one is in a collective. The other is a server
that writes a victim's line and then exits with 0 or kills itself, as vLLM and SGLang do.
"""

import logging
import signal
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import trio
from msgspec.structs import replace

from ...plumbing import clip
from ..cgroups import count_oom_kills
from ..children import ChildRecord, Children
from ..processes import count_activity, stopped_pids
from . import errors, stacks
from .collectives import read_record
from .facts import CRASHES, Blame, ChildFacts, Error, Evidence, Frames, Record, State, is_a_signals
from .hooked import HookedChild, Process, Reported

logger = logging.getLogger("trio_replica.run")

NO_HOOK = "no stack: no Python process has our hook"
TURNED_OFF = "no stack: they are turned off"
_HAS_NOT_EXITED = "has not exited, but an exception has ended its main thread"

_FILE_SECONDS = 0.5  # An error file may be on a shared file system that has stopped answering.
_FRESH_SECONDS = 60  # A child that lives on for longer after an error has probably handled it.
_WRAPPER_SECONDS = 5  # A script that exits this soon after its Python has ended because of it.
_POLL_SECONDS = 2
_LONGEST_DESCRIPTION = 2000
_KILLED = 128 + signal.SIGKILL
# These strike without warning, so any error in the child's output is an older matter. SIGABRT is
# not among them, since that is how C++ code ends after it has printed its error.
_SUDDEN = [_KILLED, *(128 + number for number in (signal.SIGSEGV, signal.SIGBUS, signal.SIGILL))]


@dataclass(frozen=True)
class Look:
    """How to look at a child that still runs."""

    has_failed: bool = False  # whether the attempt has, so that the look may disturb the child
    most_arrivals: int = 0  # for `slowness`


class Observer:
    def __init__(
        self,
        node: int,
        children: Children,
        is_overdue: Callable[[ChildRecord], bool],
        *,
        uses_the_hook: bool,
        serves: bool,
    ) -> None:
        self._node = node
        self._children = children
        self._is_overdue = is_overdue
        self._folder = children.scratch if uses_the_hook else None
        self._serves = serves
        self._recorded: dict[int, Error | None] = {}  # By RANK, what torch's `@record` wrote.
        self._earlier_oom_kills = count_oom_kills()

    def environ(self, rank: int) -> dict[str, str]:
        """What a child needs in its environment, for us to watch it."""
        return self._hooked(rank).environ() if self._folder else {}

    def _hooked(self, rank: int) -> HookedChild:
        return HookedChild(self._folder / f"evidence_{rank}" if self._folder else None)

    # A child that has ended

    async def examine_ended(
        self, child: ChildRecord, exit_code: int, remark: str = ""
    ) -> ChildFacts:
        """`exit_code` is the job's, if it fails for this child, or else 0."""
        if child.exit_code not in (0, *_SUDDEN):
            await self._read_error_file(child)
        now, hooked = time.time(), self._hooked(child.rank)
        records = _read_records(hooked.final_records(), now)
        error, raised_at = self._fatal_error(child, records, now) if exit_code else (None, None)
        frames = error.frames if error else ()
        if child.exit_code in CRASHES and not frames:
            frames, child.dump = hooked.read_crash(child.stderr.lines())
            remark = f" at {stacks.describe_place(frames)}{remark}" if frames else remark
        if exit_code:
            remark += self._hint_at_memory(child)
        place = f"ended with code {child.exit_code}"
        lines = error.lines if error else tuple(child.stderr.last_lines())
        return ChildFacts(
            rank=child.rank,
            node=self._node,
            state=State.ended,
            description=clip(child.describe() + remark, _LONGEST_DESCRIPTION),
            exit_code=exit_code,
            returncode=child.returncode if child.pid else None,
            error=error and replace(error, lines=(), frames=()),
            lines=lines if exit_code else (),
            age=now - (raised_at or child.ended_at or now),
            place=f"{place} at {stacks.describe_place(frames)}" if frames else place,
            frames=stacks.shorten(frames),
            records=records,
        )

    def note_last_words(self) -> None:
        """Call this once the children have gone. The log and the report show what each said."""
        now = time.time()
        for child in self._children.launched():
            if child.returncode:
                error, _ = self._fatal_error(child, (), now)
                child.error = error.headline if error else None
                child.last_words = list(error.lines) if error else child.stderr.last_lines()

    def _fatal_error(
        self, child: ChildRecord, records: Iterable[Record], now: float
    ) -> tuple[Error | None, float | None]:
        """The error that ended it, and when that was raised, if we know."""
        ended_at, worked_at = child.ended_at or now, _last_work(records, now)
        stderr = child.stderr.lines(since=max(worked_at, child.stderr.last_write - _FRESH_SECONDS))
        reported = self._hooked(child.rank).errors()
        main = self._find_fatal_exception(child, reported, ended_at, worked_at)
        written = self._error_in_text(child, stderr, ended_at)
        is_a_victim = written is not None and written.blame.is_a_victims
        if main is None:
            return written if is_a_victim else self._own_timeout(child, stderr) or written, None
        if is_a_victim and main.pid != child.pid and is_a_signals(child.exit_code):
            return written, None  # NCCL has aborted it, whatever became of some subprocess.
        helpers = [
            each
            for each in reported
            if each.was_fatal() and each.started_at > main.started_at
            if max(worked_at, main.raised_at - _FRESH_SECONDS) < each.raised_at <= main.raised_at
        ]
        causes = [each.as_error(stderr) for each in helpers]
        return errors.with_a_helpers(main.as_error(stderr), causes), [*helpers, main][0].raised_at

    def _find_fatal_exception(
        self, child: ChildRecord, reported: list[Reported], ended_at: float, worked_at: float
    ) -> Reported | None:
        """That of the child itself, or else of the process that a wrapper has just ended for."""
        # SGLang sends itself SIGKILL when a worker has failed.
        killed_itself = self._serves and child.exit_code == _KILLED
        was_killed = is_a_signals(child.exit_code) and not killed_itself
        found = None
        for each in reported:
            last_seen = each.exited_at or each.raised_at
            if not each.uncaught:
                went_on = each.raised_at < worked_at and not each.exited_with_it
                if went_on or was_killed or each.raised_at < last_seen - _FRESH_SECONDS:
                    continue
            if each.pid != child.pid:
                if each.was_fatal() and last_seen > ended_at - _WRAPPER_SECONDS:
                    found = each
            elif each.uncaught or (each.exited_at and (child.exit_code or each.was_fatal())):
                return each
        return found

    def _own_timeout(self, child: ChildRecord, stderr: list[str]) -> Error | None:
        """A script's own watchdog ends the RANKs that wait, as well as the one that is stuck."""
        if child.exit_code == 128 + signal.SIGALRM and signal.SIGALRM not in child.signals:
            return Error("its own alarm went off", (), Blame.timeout, evidence=Evidence.exit)
        threads = stacks.parse_threads(self._hooked(child.rank).watchdogs_dump(stderr))
        if not threads or child.exit_code in (0, *_SUDDEN):
            return None
        frames = stacks.choose_thread(threads)
        blame = Blame.timeout if stacks.is_in_a_collective(frames) else Blame.unclear
        headline = f"its own watchdog ended it at {stacks.describe_place(frames)}"
        return Error(headline, (*child.stderr.last_lines(), headline), blame, frames, Evidence.exit)

    def _error_in_text(
        self, child: ChildRecord, stderr: list[str], ended_at: float
    ) -> Error | None:
        is_fresh = child.stderr.last_write > ended_at - _FRESH_SECONDS
        if child.exit_code in (0, *_SUDDEN):
            # After losing a peer, vLLM exits with 0, and SGLang sends itself SIGKILL.
            error = errors.from_text(stderr) if self._serves and is_fresh else None
            return error if error and error.blame.is_a_victims else None
        if recorded := self._recorded.get(child.rank):
            return recorded
        error = errors.from_text(stderr, was_killed=is_a_signals(child.exit_code))
        # A victim may take minutes to give up, and must not pass for a cause.
        return error if error and (is_fresh or error.blame.is_a_victims) else None

    async def _read_error_file(self, child: ChildRecord) -> None:
        if child.output.error_file:
            with trio.move_on_after(_FILE_SECONDS):
                self._recorded[child.rank] = await trio.to_thread.run_sync(
                    errors.from_error_file, child.output.error_file, abandon_on_cancel=True
                )

    def _hint_at_memory(self, child: ChildRecord) -> str:
        """The kernel may have chosen one of the child's helpers, so any failure gets the first."""
        before, now = self._earlier_oom_kills, count_oom_kills()
        if before is not None and now is not None and now > before:
            return "; its cgroup shows an out-of-memory kill during this attempt"
        if now is None and child.exit_code == _KILLED and not child.signals:
            return "; if nobody killed it, look in `dmesg` for an out-of-memory kill"
        return ""

    # A child that runs

    async def examine(self, child: ChildRecord, look: Look) -> ChildFacts:
        """Any child."""
        facts = ChildFacts(rank=child.rank, node=self._node, state=State.running)
        if child.pid is None and child.start_errno is None:
            return replace(facts, state=State.not_started, place="not started")
        if child.returncode is None:  # `examine_ended` reads it for any other.
            await self._read_error_file(child)
        if child.pid is None or child.returncode is not None:
            return await self.examine_ended(child, child.exit_code)

        is_stopped, activity = bool(stopped_pids(child.pid)), count_activity(child.pid)
        hooked = self._hooked(child.rank)
        # A process that is nearly gone can no longer answer, but has left its record. One that it
        # leaves after a hard look is no evidence, since our signal may have let it run on.
        final_records = hooked.final_records()
        processes = await hooked.look(child.pid, has_failed=look.has_failed)
        if child.returncode is not None and not look.has_failed:
            return await self.examine_ended(child, child.exit_code)
        if look.has_failed:
            dumps = [f"Process {each.pid or each.own_pid}\n{each.dump}" for each in processes]
            child.dump = "\n".join(dumps) if any(each.dump for each in processes) else ""

        seen_at, now = trio.current_time(), time.time()
        facts = self._with_places(replace(facts, seen_at=seen_at), processes, look, now)
        facts = replace(facts, records=facts.records or _read_records(final_records, now))
        if is_stopped:
            facts = replace(facts, state=State.stopped, place="stopped by a signal", frames=())
        facts = replace(facts, activity=activity, is_overdue=self._is_overdue(child))
        return self._with_error(facts, child, now)

    def _with_places(
        self, facts: ChildFacts, processes: list[Process], look: Look, now: float
    ) -> ChildFacts:
        most_arrivals = look.most_arrivals // max(sum(bool(each.record) for each in processes), 1)
        records, everybody, waiting, working = [], [], list[Frames](), list[Frames]()
        for process in processes:
            frames = stacks.choose_thread(process.threads) if process.threads else ()
            everybody.append(frames)
            if record := read_record(process.record, now, most_arrivals):
                is_waiting = record.is_waiting or stacks.is_in_a_collective(frames)
                records.append(replace(record, is_waiting=is_waiting))
                (waiting if is_waiting else working).append(frames)
        facts = replace(facts, records=tuple(records))
        if not processes:
            return replace(facts, place=NO_HOOK if self._folder else TURNED_OFF)
        # Of several workers, one that waits for nobody is the likeliest to hold up the rest.
        place, frames = stacks.describe_tree(everybody, working or waiting)
        is_in_a_collective = stacks.is_in_a_collective(frames)
        return replace(
            facts, place=place, frames=stacks.shorten(frames), is_in_a_collective=is_in_a_collective
        )

    def _with_error(self, facts: ChildFacts, child: ChildRecord, now: float) -> ChildFacts:
        """Only an error that it has not gone on from."""
        hooked = self._hooked(child.rank)
        living, main_pid = hooked.living(), hooked.main_pid(child.pid or 0)
        worked_at = _last_work(facts.records, now) or now - _FRESH_SECONDS
        stderr = child.stderr.lines(since=now - _FRESH_SECONDS)
        error, helpers = self._recorded.get(child.rank), []
        description, exit_code, age = child.describe(), 0, 0.0
        for each in hooked.errors():
            if each.pid == main_pid and (each.uncaught or each.raised_at > worked_at):
                error, age = each.as_error(stderr), now - each.raised_at
                if each.uncaught:
                    description, exit_code = f"{child.who} {_HAS_NOT_EXITED}", 1
            elif each.pid != main_pid and each.was_fatal(living) and each.raised_at > worked_at:
                helpers.append(each.as_error(stderr))
        error = errors.with_a_helpers(error, helpers)
        return replace(
            facts,
            description=clip(description, _LONGEST_DESCRIPTION),
            exit_code=exit_code,
            error=error and replace(error, lines=(), frames=()),
            lines=error.lines if error else (),
            age=age,
        )

    # Watching

    async def wait_for_a_dead_main(self) -> ChildFacts:
        """Return a child whose main thread has died, and which has used up its grace for exiting.

        Meanwhile, log those that are stopped. One may be in a debugger, so that fails nothing.
        """
        sightings = dict.fromkeys(range(len(self._children.records)), 0)
        while True:
            await trio.sleep(_POLL_SECONDS)
            for index, child in enumerate(self._children.launched()):
                if child.pid is None or child.returncode is not None:
                    continue
                sightings[index] = self._log_if_stopped(child, child.pid, sightings[index])
                hooked, now = self._hooked(child.rank), time.time()
                hooked.tidy()
                if any(each.uncaught for each in hooked.errors()):
                    facts = ChildFacts(rank=child.rank, node=self._node, state=State.running)
                    facts = self._with_error(facts, child, now)
                    if facts.exit_code and facts.age > self._children.grace:
                        return facts
                await trio.lowlevel.checkpoint()

    def _log_if_stopped(self, child: ChildRecord, pid: int, sightings: int) -> int:
        """Return how often in a row it has now been seen stopped."""
        pids, who = stopped_pids(pid), f"on node {self._node}, {child.who}"
        # Twice, since Ctrl-Z stops the children a moment before it stops us.
        if pids and sightings == 1:
            listed = " ".join(map(str, pids))
            text = f"{who} is stopped by a signal; `kill -CONT {listed}` lets it go on"
            logger.warning(text, extra={"stopped_pids": pids})
        elif not pids and sightings > 1:
            logger.info(f"{who} is running again")
        return sightings + 1 if pids else 0


def _read_records(files: Iterable[bytes], now: float) -> tuple[Record, ...]:
    return tuple(filter(None, (read_record(data, now) for data in files)))


def _last_work(records: Iterable[Record], now: float) -> float:
    """When the child last entered a collective, or 0. It has gone on from any earlier error."""
    return max((now - record.last.age for record in records if record.last), default=0)
