"""What is kept of a simulation to tell about it, and the report that a failure carries."""

import contextlib
import dataclasses
import shlex
import sys
from collections import deque
from collections.abc import Collection, Iterator
from contextvars import ContextVar

from ..._events import Arrived, Joined, Listening, Waiting
from ..._util.text import printable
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
        self.culprits: Collection[int] = ()  # the pids of the processes whose exceptions failed it
        self._note: str | None = None
        if (latest := _latest.get()) is not None:
            latest.append(self)
        # The plugin is loaded for every test, so it must not import this package to ask.
        if plugin := sys.modules.get("_trio_replica_pytest.failures"):
            plugin.simulation_opened(self)

    def mark_end(self, census: str) -> None:
        self.end = End(self.recorder.next_number(), self.recorder.elapsed(), census)

    def before_end(self, records: list[Record]) -> list[Record]:
        end = self.end
        return [record for record in records if record.number < end.number] if end else records

    def cause(self) -> Record | None:
        landmarks = self.before_end(self.recorder.landmarks())
        for index, record in enumerate(landmarks):
            if record.actor in self.culprits and is_symptom(record) and _is_own_exit(record):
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
