"""`--hang-timeout`: noticing that the whole job has stopped making progress.

Progress is output from any child on any node, since often only RANK 0 prints. So no node can judge
alone. The leader asks all of them how long they have been quiet, a few times in each timeout.

A child that has touched its progress file has promised to go on doing so. From then on its own
silence is a hang, whatever anybody prints.

Nodes exchange ages and never times, since their clocks differ.
"""

import math
import os
import time
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated

import msgspec
import trio

from trio_replica import Replica

from ..options import flag, seconds_or_inf, switch
from .children import ChildRecord, Children

JOBS_STARTUP_SECONDS = (
    1800  # A job that hangs before its first word must not hold its GPUs for ever.
)

_CHANNEL = "progress"
_LONGEST_PAUSE = 5  # It bounds how far `/status` can lag behind another node's progress.
_SECOND_OPINION_SECONDS = 0.1

_Age = Annotated[float, msgspec.Meta(ge=0)] | None  # Seconds since something. `None` is never.


@dataclass(frozen=True, kw_only=True)
class HangOptions:
    hang_timeout: float | None = flag(
        None,
        seconds_or_inf,
        "SECONDS",
        "Fail when no child has written anything for this long, and show their stacks.",
    )
    startup_timeout: float = flag(
        math.inf,
        seconds_or_inf,
        "SECONDS",
        "Time for the first progress, or for the probe or --worker-port to pass. In a job with "
        f"--hang-timeout, the default is {JOBS_STARTUP_SECONDS}, or that timeout if it is longer.",
    )
    no_stacks: bool = switch(
        "Put no hook for errors and stacks into Python children. --warm still adds a folder to "
        "PYTHONPATH."
    )


class Quiet(msgspec.Struct, frozen=True):
    """One node's answer."""

    since_progress: _Age = None
    since_excused: _Age = None  # 0 while its children save, drain, or wait for our reader.
    # Of its running children that use their progress file, the one that has been quiet longest.
    since_touch: _Age = None
    rank: int = 0


class ProgressMeter:
    """One node's view of the progress, in one attempt."""

    def __init__(self, options: HangOptions, children: Children) -> None:
        self._timeout = options.hang_timeout
        self._grace = children.grace
        self._children = children
        self._is_excused = False
        self._heard_of = -math.inf  # The latest progress on any node, as the leader has told us.
        self._touches: dict[int, tuple[int, float]] = {}  # by RANK: the file's mtime, and when
        self._last_look = trio.current_time()

    def environ(self, rank: int) -> dict[str, str]:
        # The file is named even when nobody watches it, so that a script need not check.
        return {"TRIO_REPLICA_PROGRESS_FILE": self._file(rank)}

    def _file(self, rank: int) -> str:
        folder = self._children.scratch
        return str(folder / f"progress_{rank}") if folder else os.devnull

    def excuse(self) -> None:
        """The children are saving or draining until the attempt ends. Other timers bound that."""
        self._is_excused = True

    def seconds_since_progress(self) -> float | None:
        """Of the whole job, as far as this node knows."""
        return None if self._timeout is None else _age(max(self._latest(), self._heard_of))

    def is_overdue(self, child: ChildRecord) -> bool:
        """Half the timeout will do, since RANKs that got stuck together are a step apart."""
        if self._timeout is None or child.rank not in self._touches:
            return False
        self._look_at_files()
        return trio.current_time() - self._touches[child.rank][1] > self._timeout / 2

    def answer(self, job_has_been_quiet: float | None) -> Quiet:
        if job_has_been_quiet is not None:
            self._heard_of = max(self._heard_of, trio.current_time() - job_has_been_quiet)
        latest = self._latest()
        touches = [
            (self._touches[child.rank][1], child.rank)
            for child in self._children.launched()
            if child.returncode is None and child.rank in self._touches
        ]
        touched, rank = min(touches, default=(-math.inf, 0))
        # A signal that we passed on may have begun a save, and we cannot tell when that ends.
        saving_until = self._children.last_forwarded + self._grace
        held_up = [child.output.last_held_up for child in self._children.launched()]
        excused_until = math.inf if self._is_excused else max([saving_until, *held_up])
        return Quiet(_age(latest), _age(excused_until), _age(touched), rank)

    def _latest(self) -> float:
        self._look_at_files()
        outputs = [child.output.last_progress for child in self._children.launched()]
        return max([-math.inf, *outputs, *(when for _, when in self._touches.values())])

    def _look_at_files(self) -> None:
        now = trio.current_time()
        for child in self._children.launched() if self._children.scratch else ():
            try:
                mtime = os.stat(self._file(child.rank)).st_mtime_ns
            except OSError:
                continue
            if child.rank not in self._touches or self._touches[child.rank][0] != mtime:
                # The time of day can jump, but this touch did come after our last look.
                age = min(max(time.time() - mtime / 1e9, 0), now - self._last_look)
                self._touches[child.rank] = mtime, now - age
        self._last_look = now


def _age(when: float) -> float | None:
    return None if when == -math.inf else max(trio.current_time() - when, 0)


async def answer_the_leader(replica: Replica, meter: ProgressMeter) -> None:
    async for question in replica.channel(_CHANNEL):
        if question.wants_reply:
            quiet = question.value if isinstance(question.value, float) else None
            with suppress(trio.ClosedResourceError):  # The job has just finished.
                await question.reply(msgspec.to_builtins(meter.answer(quiet)))


async def wait_for_a_hang(
    replica: Replica, options: HangOptions, meter: ProgressMeter
) -> str | None:
    """The leader's part. It returns a sentence about the hang, or `None` if the job finishes."""
    assert options.hang_timeout is not None
    started = trio.current_time()
    pause = min(options.hang_timeout / 4, options.startup_timeout / 4, _LONGEST_PAUSE)
    was_overdue = False
    while True:
        known = meter.seconds_since_progress()
        try:
            replies = await replica.channel(_CHANNEL).ask(known, to=range(replica.nnodes))
        except trio.ClosedResourceError:
            return None
        answers = [_read_answer(reply) for reply in replies.values()]
        meter.answer(_least(answer.since_progress for answer in answers))
        seconds_left, detail = time_left(answers, trio.current_time() - started, options)
        if seconds_left <= 0 and was_overdue:
            return detail
        # A launcher that was itself held up may answer before it has read its children's output.
        was_overdue = seconds_left <= 0
        await trio.sleep(_SECOND_OPINION_SECONDS if was_overdue else min(seconds_left, pause))


def _read_answer(reply: object) -> Quiet:
    try:
        return msgspec.convert(reply, Quiet)
    except msgspec.ValidationError:
        return Quiet()


def time_left(
    answers: Collection[Quiet], since_start: float, options: HangOptions
) -> tuple[float, str]:
    """Seconds until this is a hang if nothing more happens, and what to say of it then."""
    assert options.hang_timeout is not None
    limit, flag = options.hang_timeout, f"--hang-timeout {options.hang_timeout:g}"
    quiet = _least(answer.since_progress for answer in answers)
    quietest = max(answers, key=lambda answer: answer.since_touch or 0)
    if quiet is None:
        limit, quiet = options.startup_timeout, since_start
        detail = f"no child has made any progress within --startup-timeout {limit:g}"
    elif quietest.since_touch is not None and quietest.since_touch > quiet + limit / 2:
        quiet = quietest.since_touch
        detail = f"RANK {quietest.rank} has not touched its progress file within {flag}"
    else:  # All fell quiet together, so naming the first would point at it for no reason.
        quiet = max(quiet, quietest.since_touch or 0)
        detail = f"no progress within {flag}"
    excused = _least(answer.since_excused for answer in answers)
    return limit - (quiet if excused is None else min(quiet, excused)), detail


def _least(ages: Iterable[float | None]) -> float | None:
    return min((age for age in ages if age is not None), default=None)
