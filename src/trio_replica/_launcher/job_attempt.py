"""An attempt at a job: it is done when its children have exited with 0."""

import math
import signal

import trio

from trio_replica._util.signals import signal_name

from .attempt import Attempt
from .children import ChildRecord
from .status import State


class JobAttempt(Attempt):
    # The last signal that was forwarded. A child that exits before `_signal_expiry` ended of it.
    _recent_signal = 0
    _signal_expiry = -math.inf

    async def _work(self) -> None:
        await self._children_done.wait()
        self._probing.cancel()
        self._status.state = State.done

    async def _judge(self, child: ChildRecord) -> None:
        if child.exit_code:
            self._fail_for(child, child.exit_code)
        elif trio.current_time() <= self._signal_expiry:
            self._fail_for(child, 128 + self._recent_signal)

    def handle_signal(self, number: int) -> None:
        got = f"the launcher got {signal_name(number)}"
        # If this signal ends our child, children on other nodes may fail first. Tell those nodes
        # now that no restart should follow.
        self._request_stop(got)
        if number in (signal.SIGTERM, signal.SIGINT):
            self._fail(got, 128 + number)
            self._children.ask_to_stop(number)
        else:
            # These may mean "save" or "reload". The job goes on unless a child ends of them.
            self._recent_signal = number
            self._signal_expiry = trio.current_time() + self._job.grace
            self._children.forward(number)
