"""An attempt at a job: it is done when its children have exited with 0."""

import math
import signal

import trio

from trio_replica_commands.signals import signal_name

from .attempt import Attempt
from .children import ChildRecord
from .diagnosis.facts import Kind
from .job import Job
from .saving import announce_save, keep_track_of_saves, wait_for_saves
from .status import State

_DONE = "done"  # A channel, on which the leader says that its children have exited with 0.


def ends_the_job(job: Job, number: int) -> bool:
    return number in (signal.SIGTERM, signal.SIGINT, *job.signals)


def is_a_warning(job: Job, number: int) -> bool:
    """Schedulers announce a preemption with these. They must not rule out the replacement."""
    may_warn = job.replace_preempted and not job.serve and not ends_the_job(job, number)
    return may_warn and number in (signal.SIGUSR1, signal.SIGUSR2)


class JobAttempt(Attempt):
    # The last signal that was forwarded. A child that exits before `_signal_expiry` ended of it.
    _recent_signal = 0
    _signal_expiry = -math.inf

    async def _work(self) -> None:
        replica = self._replica
        if self._job.worker_port and not replica.is_leader:
            # Such a worker is a server, which would never exit by itself.
            await replica.channel(_DONE).receive()
        else:
            await self._children_done.wait()
        self._probing.cancel()
        if self.was_preempted:
            await trio.sleep_forever()  # They may have saved and exited, with work left to do.
        if not self._inquiry.opened.is_set():
            self._status.state = State.done
            if self._job.worker_port and replica.is_leader:
                await replica.channel(_DONE).send(None)

    async def _judge(self, child: ChildRecord) -> None:
        if self.was_preempted:
            return  # Its siblings may still be saving, along with the other nodes' children.
        remark = ""
        if child.exit_code:
            exit_code = child.exit_code
        elif self._checks and self._checks.awaits_own_port:
            exit_code, remark = 1, " before its --worker-port had accepted"
        elif trio.current_time() <= self._signal_expiry:
            exit_code = 128 + self._recent_signal
        else:
            exit_code = 0
        if exit_code and self._job.replace_preempted:
            deadline = trio.current_time() + self._job.grace
            self._stopped.update(await wait_for_saves(self._replica, deadline))
        await self._report(child, exit_code, remark)

    async def _watch_preemption(self) -> None:
        async with trio.open_nursery() as nursery:
            if self._job.replace_preempted and self._replica.is_leader:
                nursery.start_soon(keep_track_of_saves, self._replica, self._stopped)
            await self._preempted.wait()
            await self._save_and_leave()

    async def _save_and_leave(self) -> None:
        """The replica goes on while our children save, since a save may need every RANK."""
        deadline = trio.current_time() + self._job.grace
        await self._start_has_returned.wait()
        self._probing.cancel()
        if self._status.state == State.done:
            await trio.sleep_until(deadline)  # The job may yet finish, and need no replacement.
        else:
            self._status.state = State.stopping
            self._observer.progress.excuse()
            await announce_save(self._replica)
            self._may_stop.set()
            await self._children.gone.wait()
            self._stopped.update(await wait_for_saves(self._replica, deadline))
        self._end_for_preemption("it was preempted")

    def handle_signal(self, number: int) -> None:
        got = f"the launcher got {signal_name(number)}"
        if not is_a_warning(self._job, number):
            # If this signal ends our child, children on other nodes may fail first. Tell those
            # nodes now that no restart should follow.
            self._request_stop(got)
        if ends_the_job(self._job, number):
            self._inquiry.cut_short()
            late = ", just after a failure on another node" if self._inquiry.opened.is_set() else ""
            self._fail(Kind.signal, got + late, 128 + number)
            self._children.ask_to_stop(number)
        else:
            # These may mean "save" or "reload". The job goes on unless a child ends of them.
            self._recent_signal = number
            self._signal_expiry = trio.current_time() + self._job.grace
            self._children.forward(number)
