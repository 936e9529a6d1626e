"""A job is done when its children have exited with 0. A signal ends it, or is passed on."""

import math
from contextlib import suppress

import msgspec
import trio

from trio_replica import Replica

from ..signals import signal_name
from .attempt import Attempt, Judgement, Policy, Step
from .blame.failure import Kind
from .children import ChildRecord
from .job import Job

_DONE = "done"  # A channel, on which the leader says that its children have exited with 0.
_SAVING = "saving"  # A channel; see `_keep_track_of_saves`.


class JobPolicy(Policy):
    def __init__(self, attempt: Attempt, job: Job) -> None:
        super().__init__(attempt)
        self._job = job
        self._is_done = False
        # The last signal that was forwarded. A child that exits before its expiry ended of it.
        self._last_signal = 0
        self._signal_expiry = -math.inf

    async def during_before_attempt(self) -> None:
        """A signal fails a job at any time, so there is nothing more to watch for."""

    async def work(self) -> None:
        attempt, replica = self.attempt, self.attempt.replica
        has_servers = self._job.readiness.worker_port is not None
        if has_servers and not replica.is_leader:
            await replica.channel(_DONE).receive()  # Our children would never exit by themselves.
        else:
            await attempt.children_done.wait()
        attempt.probing.cancel()
        if attempt.preempted.is_set():
            await trio.sleep_forever()  # They may have saved and exited, with work left to do.
        if not attempt.inquiry.opened.is_set():
            self._is_done = True
            attempt.announce(Step.done)
            if has_servers and replica.is_leader:
                await replica.channel(_DONE).send(None)

    async def judge(self, child: ChildRecord) -> Judgement | None:
        attempt = self.attempt
        if attempt.preempted.is_set():
            return None  # Its siblings may still be saving, along with the other nodes' children.
        if child.exit_code:
            judgement = Judgement(child.exit_code)
        elif attempt.readiness_checks and attempt.readiness_checks.awaits_own_port:
            judgement = Judgement(1, " before its --worker-port had accepted")
        elif trio.current_time() <= self._signal_expiry:
            judgement = Judgement(128 + self._last_signal)
        else:
            return Judgement(0)
        attempt.rule_out_restarts_if_signalled()  # After the wait, the signal may not be recent.
        if attempt.restarts.replace_preempted:
            await self._wait_for_saves(trio.current_time() + self._job.stopping.grace)
        return judgement

    def _obey(self, number: int) -> None:
        attempt, got = self.attempt, f"the launcher got {signal_name(number)}"
        if self._job.stopping.ends_the_job(number):
            attempt.request_stop(got)  # Another node's failure may reach the leader before ours.
            attempt.inquiry.cut_short()
            if attempt.inquiry.opened.is_set():
                got += ", just after a failure on another node"
            attempt.fail(Kind.signal, got, 128 + number)
            attempt.children.ask_to_stop(number)
        elif attempt.children.forward(number):
            # These may mean "save" or "reload". The job goes on unless a child ends of them.
            self._last_signal = number
            self._signal_expiry = trio.current_time() + self._job.stopping.grace
            if not self._job.is_a_preemption_warning(number):
                attempt.recent_signal.note(number, self._job.stopping.grace)

    # Preemption

    async def watch_preemption(self) -> None:
        attempt = self.attempt
        async with trio.open_nursery() as nursery:
            if attempt.restarts.replace_preempted and attempt.replica.is_leader:
                nursery.start_soon(_keep_track_of_saves, attempt.replica, attempt.stopped)
            await attempt.preempted.wait()
            await self._save_and_leave()

    async def _save_and_leave(self) -> None:
        """The replica goes on while our children save, since a save may need every RANK."""
        attempt = self.attempt
        deadline = trio.current_time() + self._job.stopping.grace
        await attempt.start_has_returned.wait()
        attempt.probing.cancel()
        if self._is_done and not attempt.inquiry.opened.is_set():
            await trio.sleep_until(deadline)  # The job may yet finish, and need no replacement.
        else:
            attempt.announce(Step.stopping)
            attempt.progress.excuse()
            with suppress(trio.ClosedResourceError):  # The job has just finished.
                await attempt.replica.channel(_SAVING).send("began", to=0)
            attempt.children.begin_stop.set()
            await attempt.children.gone.wait()
            await self._wait_for_saves(deadline)
        attempt.end_for_preemption("it was preempted")

    async def _wait_for_saves(self, deadline: float) -> None:
        """Tell the leader that this node is not saving, and wait until it may end the attempt."""
        with trio.move_on_at(deadline), suppress(trio.ClosedResourceError, msgspec.ValidationError):
            replies = await self.attempt.replica.channel(_SAVING).ask("may we end it?", to=0)
            self.attempt.stopped.update(msgspec.convert(replies[0], set[int]))


async def _keep_track_of_saves(replica: Replica, stopped: set[int]) -> None:
    """The leader keeps an attempt going while a preempted node's children are saving.

    Once the attempt has ended, nobody can learn when the save is over, so the next would have to
    wait out the whole grace. So a node says when its save begins, and asks before it ends the
    attempt, whether its own children have saved or one has failed. The answer names the nodes that
    have saved and `stopped`.

    The leader answers only if nobody is saving, and never comes back to a question. The last node
    to finish its save will ask too, and that node then ends the attempt for all.
    """
    saving: set[int] = set()
    with suppress(trio.ClosedResourceError):
        async for message in replica.channel(_SAVING):
            if not message.wants_reply:
                saving.add(message.sender)
                continue
            if message.sender in saving:
                saving.remove(message.sender)
                stopped.add(message.sender)
            if not saving:
                await message.reply(sorted(stopped))
