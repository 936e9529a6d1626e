"""Continuous batching on the leader: every running sequence gains one token in each step.

The loop never waits for a client. It leaves text in a `Generation`, which can hold no more than
the request asked for, and the request's own task sends it on.
"""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple, NoReturn

import trio

from ..http import HTTPError
from .dialects import EngineFailed
from .metrics import Load, Metrics
from .model import FinishReason, Sequence, Shard

MAX_WAITING = 4096
_DELTAS_AT_ONCE = 1024  # Rendering more would keep other tasks waiting.


class Delta(NamedTuple):
    choice: int
    text: str
    tokens: int  # so far
    finish_reason: FinishReason | None


class Generation:
    """The sequences of one request, and the text that its client has yet to be sent."""

    def __init__(self, sequences: list[Sequence], streaming: bool) -> None:
        self.streaming = streaming
        self.arrived = trio.current_time()
        self._choices = {sequence: choice for choice, sequence in enumerate(sequences)}
        self._unfinished = len(sequences)
        self._deltas: deque[Delta] = deque()
        self._failure: str | None = None
        self._changed = trio.lowlevel.ParkingLot()

    def add(self, sequence: Sequence, text: str) -> None:
        if sequence.finish_reason:
            self._unfinished -= 1
        if text or sequence.finish_reason:
            choice = self._choices[sequence]
            self._deltas.append(Delta(choice, text, sequence.tokens, sequence.finish_reason))
            self._changed.unpark_all()

    def fail(self, reason: str) -> None:
        self._failure = reason
        self._changed.unpark_all()

    def __aiter__(self) -> "Generation":
        return self

    async def __anext__(self) -> list[Delta]:
        """What is new, so that a client that fell behind catches up in few writes."""
        if self._deltas:
            await trio.lowlevel.checkpoint()
        while not self._deltas:
            if not self._unfinished:
                raise StopAsyncIteration
            if self._failure is not None:
                raise EngineFailed(self._failure)
            await self._changed.park()
        return [self._deltas.popleft() for _ in range(min(len(self._deltas), _DELTAS_AT_ONCE))]


class Scheduler:
    def __init__(self, metrics: Metrics, *, max_num_seqs: int) -> None:
        self._metrics = metrics
        self._max_num_seqs = max_num_seqs
        self._waiting: dict[Sequence, Generation] = {}
        self._running: dict[Sequence, Generation] = {}
        self._expected = 0
        self._open_requests = 0
        self._answered = 0
        self._steps_begun = self._steps_done = 0
        self._step_wanted = trio.Event()
        self._changed = trio.lowlevel.ParkingLot()
        self._failure: str | None = None

        metrics.watch(self._load)

    def _load(self) -> Load:
        tokens = sum(sequence.prompt_tokens + sequence.tokens for sequence in self._running)
        return Load(len(self._running), len(self._waiting), tokens)

    @property
    def unfinished(self) -> int:
        return len(self._running) + len(self._waiting) + self._expected

    @contextmanager
    def expect_request(self) -> Iterator[None]:
        """A request has arrived and is waiting to be parsed. A drain waits for it too."""
        self._expected += 1
        try:
            yield
        finally:
            self._expected -= 1
            self._changed.unpark_all()

    @contextmanager
    def generate(
        self, sequences: list[Sequence], *, streaming: bool = False
    ) -> Iterator[Generation]:
        """Queue a request. Leaving the block frees its slots; leaving normally counts it."""
        if self._failure is not None:
            raise EngineFailed(self._failure)
        if len(self._waiting) + len(sequences) > MAX_WAITING:
            raise HTTPError(503, f"the queue is full ({MAX_WAITING} sequences); try again later")
        generation = Generation(sequences, streaming)
        self._waiting.update(dict.fromkeys(sequences, generation))
        self._open_requests += 1
        self._step_wanted.set()
        try:
            yield generation
            self._answered += 1
            self._step_wanted.set()  # the ranks count requests for their faults
        finally:
            for sequence in sequences:
                if self._waiting.pop(sequence, None) or self._running.pop(sequence, None):
                    self._metrics.aborted()
            self._open_requests -= 1
            self._changed.unpark_all()

    async def run(self, shard: Shard) -> NoReturn:
        slots = min(self._max_num_seqs, shard.max_batch)
        while True:
            if not (self._running or self._waiting):
                await self._step_wanted.wait()
            self._step_wanted = trio.Event()
            while self._waiting and len(self._running) < slots:
                oldest = next(iter(self._waiting))
                self._running[oldest] = self._waiting.pop(oldest)

            batch = list(self._running)
            self._steps_begun += 1
            results = await shard.lead([sequence.state for sequence in batch], self._answered)
            self._steps_done += 1
            # A client may have left during the step.
            kept = [pair for pair in zip(batch, results, strict=True) if pair[0] in self._running]
            for sequence, shares in kept:
                self._advance(sequence, shares)
            if kept:
                self._metrics.stepped(len(kept))
            self._changed.unpark_all()

    def _advance(self, sequence: Sequence, shares: tuple[int, ...]) -> None:
        generation = self._running[sequence]
        generation.add(sequence, sequence.advance(shares))
        elapsed = trio.current_time() - generation.arrived
        if sequence.tokens == 1:
            self._metrics.began(sequence, elapsed, generation.streaming)
        if sequence.finish_reason:
            del self._running[sequence]
            self._metrics.finished(sequence, elapsed, generation.streaming)

    def fail(self, reason: str) -> None:
        """End every unfinished request with an error, and refuse any more."""
        self._failure = reason
        for generation in (*self._running.values(), *self._waiting.values()):
            generation.fail(reason)
        self._running.clear()
        self._waiting.clear()
        self._changed.unpark_all()

    async def wait_for_step(self) -> None:
        """Return once a fresh step, an empty one if need be, has passed through every rank."""
        begun = self._steps_begun
        self._step_wanted.set()
        while self._steps_done <= begun:
            if self._failure is not None:
                raise EngineFailed(self._failure)
            await self._changed.park()

    async def wait_until_a_step_is_due(self) -> None:
        """Return once a step is under way or wanted, even if `run` has been cancelled."""
        if not (self._running or self._waiting or self._steps_done < self._steps_begun):
            await self._step_wanted.wait()

    async def wait_until_idle(self, patience: float) -> None:
        """Wait until all is generated, and sent to every client that takes under `patience`."""
        while True:
            while self.unfinished:
                await self._changed.park()
            with trio.move_on_after(patience):
                await self.wait_until_sent()
            if not self.unfinished:  # or else another request has come meanwhile
                return

    async def wait_until_sent(self) -> None:
        while self._open_requests:
            await self._changed.park()
