"""What is kept of a simulation to tell about it, and what it says if it fails.

That is which exception comes out, and the report that it carries.
"""

import contextlib
import dataclasses
import shlex
import sys
import traceback
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from contextvars import ContextVar

from trio.lowlevel import Task

from ..._events import Arrived, Joined, Listening, Waiting
from ..._util.groups import leaves
from ..._util.text import describe_exception, printable
from .._errors import SimulationError
from .._node import Node
from .._runner import _Runner
from .._tasks import family, waiting_at
from .._trace import Record, Recorder, TraceEntry, entries, fold, shorten
from .meaning import first_cause, headline, is_symptom

_HEAD_LINES, _TAIL_LINES, _CENSUS_LINES = 10, 15, 40
_TAIL_RECORDS = 50_000
_MOST_STORIES = 4  # A test may open thousands of simulations, and each keeps its whole trace.

_latest: ContextVar[deque["Story"] | None] = ContextVar("latest_stories", default=None)


@dataclasses.dataclass(frozen=True)
class End:
    """The moment at which the simulation failed or its block ended, before any teardown."""

    number: int
    time: float
    census: str


class Story:
    def __init__(self, seed: int, nnodes: int, recorder: Recorder, hosts: Collection[str]) -> None:
        self.seed = seed
        self.nnodes = nnodes
        self.recorder = recorder
        self.hosts = hosts
        self.test: str | None = None  # pytest's name for it
        self.end: End | None = None
        self.failure: str | None = None
        self._culprits: Collection[int] = ()  # the pids of those whose exceptions failed it
        self._note: str | None = None
        if (latest := _latest.get()) is not None:
            latest.append(self)
        # The plugin is loaded for every test, so it must not import this package to ask.
        if plugin := sys.modules.get("_trio_replica_pytest.failures"):
            plugin.simulation_opened(self)

    def mark_end(self, nodes: Sequence[_Runner], test: Task | None = None) -> End:
        """Note who waits for what, before the teardown changes it. The first call counts."""
        if self.end is None:
            waits = census(nodes, self.nnodes, test)
            self.end = End(self.recorder.next_number(), self.recorder.elapsed(), waits)
        return self.end

    def conclude(
        self,
        error: BaseException | None,
        nodes: Sequence[_Runner],
        overtime: SimulationError | None,
    ) -> BaseException | None:
        """What the simulation raises, if anything, with the report as its first note."""
        failure = _choose(error, nodes, overtime)
        if failure is not None:
            raised = set(map(id, leaves(failure)))
            self.failure = describe_exception(failure)
            self._culprits = {
                node.pid
                for node in nodes
                if node._error and (node._unseen_error() or id(leaves(node._error)[0]) in raised)
            }
            # The error for `max_time` says who waits for what in its own message.
            assert self.end is not None
            self.attach(failure, census=overtime is None or self.end.census not in str(overtime))
        return failure

    def before_end(self, records: list[Record]) -> list[Record]:
        end = self.end
        return [record for record in records if record.number < end.number] if end else records

    def cause(self) -> Record | None:
        landmarks = self.before_end(self.recorder.landmarks())
        for index, record in enumerate(landmarks):
            if record.actor in self._culprits and is_symptom(record) and _is_own_exit(record):
                del landmarks[index + 1 :]  # What came after the exception cannot explain it.
                break
        return first_cause(landmarks, self.nnodes)

    @property
    def replay(self) -> str:
        test = f" {shlex.quote(self.test)}" if self.test else ""
        return f"pytest --replica-seed {self.seed}{test}"

    def report(self, *, census: bool = True) -> str:
        lines = [
            f"Simulation seed {self.seed}",
            f"Replay it with seed={self.seed}, or: {self.replay}",
        ]
        if cause := self.cause():
            lines.append(f"First cause, at {cause.time:.3f} s: {printable(headline(cause))}")
        else:
            lines.append("First cause: no fault, verdict or exception of a node came before")
        if self.end and census:
            waits = self.end.census.splitlines()
            lines += [f"Who waited for what, at {self.end.time:.3f} s:", *waits[:_CENSUS_LINES]]
            if len(waits) > _CENSUS_LINES:
                lines.append(f"  and {len(waits) - _CENSUS_LINES} more")
        return "\n".join([*lines, *self._excerpt(cause)])

    def attach(self, error: BaseException, *, census: bool = True) -> None:
        """Make the report the first of the error's notes."""
        self._note = self.report(census=census)
        error.add_note(self._note)
        error.__notes__.insert(0, error.__notes__.pop())

    def is_attached(self, error: BaseException) -> bool:
        """Whether the traceback of `error` shows the report."""
        notes = (getattr(each, "__notes__", ()) for each in _shown_with(error))
        return any(note is self._note for some in notes for note in some)

    def _excerpt(self, cause: Record | None) -> Iterator[str]:
        records = self.before_end(self.recorder.latest(_TAIL_RECORDS))
        tail = deque(fold(entries(records)), maxlen=_TAIL_LINES)
        marked = next(entries([cause])) if cause else None
        if cause and marked not in tail:
            since = [
                record
                for record in self.before_end(self.recorder.landmarks())
                if record.number >= cause.number
                and not isinstance(record.what, Arrived | Joined | Listening | Waiting)
            ]
            yield "The trace from the first cause on, without messages:"
            head = entries(since[:_HEAD_LINES])
            yield from (_line(entry, marked) for entry in head if entry not in tail)
        if tail:
            yield "The trace ends:"
            yield from (_line(entry, marked) for entry in tail)


@contextlib.contextmanager
def reporting() -> Iterator[None]:
    """Give an exception the reports of the simulations that it followed, unless it has one."""
    stories: deque[Story] = deque(maxlen=_MOST_STORIES)
    token = _latest.set(stories)
    try:
        yield
    except BaseException as error:
        if not any(story.is_attached(error) for story in stories):
            for story in reversed(stories):
                story.attach(error)
        raise
    finally:
        _latest.reset(token)


def census(nodes: Sequence[_Runner], nnodes: int, test: Task | None = None) -> str:
    lines = []
    if test is not None and (wait := waiting_at(test)):
        lines.append(f"the test: {wait}")
    for node in nodes:
        if node._task is not None:
            tasks = (task for task in family(node._task) if task is not node._freezer.blocker)
            waits = sorted(filter(None, map(waiting_at, tasks)))
            waits = node._blocking_calls() + waits
            state = " is frozen" if node._frozen else ""
            if not state and isinstance(node, Node) and node._is_spare and node.rank is not None:
                state = " is a spare"  # Its seat was given away before it came.
            lines.append(f"{node}{state}: {'; '.join(dict.fromkeys(waits)) or 'in library code'}")
        elif node._frozen:
            lines.append(f"{node} is frozen, and has yet to run")
        elif isinstance(node, Node) and not node._replaced:
            lines.append(f"{node} {printable(node._outcome())}")
    lines += _never_started([node for node in nodes if isinstance(node, Node)], nnodes)
    return "\n".join(f"  {line}" for line in lines)


def _never_started(nodes: Sequence[Node[object]], nnodes: int) -> list[str]:
    fixed = {node.rank for node in nodes if not node._automatic}
    if not (automatic := sum(node._automatic for node in nodes)):
        return [f"rank {rank} was never started" for rank in range(nnodes) if rank not in fixed]
    started = len(fixed) + automatic
    return [f"only {started} of {nnodes} nodes were started"] if started < nnodes else []


def _choose(
    failure: BaseException | None, nodes: Sequence[_Runner], overtime: SimulationError | None
) -> BaseException | None:
    """Choose the exception nearest to the cause, and note the others on it.

    That is `failure` if there is one, then the nodes' own exceptions, and last `overtime`.
    """
    unseen = {error: node for node in nodes if (error := node._unseen_error())}
    if failure is None and len(unseen) > 1:
        failure = BaseExceptionGroup("exceptions in nodes that nobody waited for", list(unseen))
        for error, node in unseen.items():
            error.add_note(f"Raised in {node}.")
        unseen = {}
    failure = failure or next(iter(unseen), overtime)
    if failure is None:
        return None
    for error, node in unseen.items():
        if error is failure:
            failure.add_note(f"Raised in {node}.")
        else:
            story = "".join(traceback.format_exception(error))
            failure.add_note(f"Nobody waited for {node}, which raised:\n{story}")
    if overtime not in (None, failure):
        failure.add_note(f"Also, {overtime}")
    return failure


def _line(entry: TraceEntry, marked: TraceEntry | None) -> str:
    return shorten(f"{'>' if entry == marked else ' '}{entry}")


def _is_own_exit(record: Record) -> bool:
    return record.kind == "exit" or getattr(record.what, "pid", None) == record.actor


def _shown_with(error: BaseException) -> Iterator[BaseException]:
    """The error, and all others that its traceback shows."""
    unvisited, visited = [error], set()
    while unvisited:
        if id(error := unvisited.pop()) not in visited:
            visited.add(id(error))
            yield error
            if isinstance(error, BaseExceptionGroup):
                unvisited += error.exceptions
            if earlier := error.__cause__ if error.__suppress_context__ else error.__context__:
                unvisited.append(earlier)
