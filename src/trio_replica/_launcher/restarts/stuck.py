"""A process that outlives SIGKILL ends the job, and every node says which one and where.

It may still hold its GPUs and ports, so nothing must start beside it. But we find out long after
the attempt's verdict, when the other nodes are already waiting to re-form. If this node just left,
they would wait out their timeout, or restart with a new launcher on the same host. So it joins the
next assembly, only to fail it for good before any child starts.
"""

import logging
import socket
from collections.abc import Awaitable, Callable

import trio

from trio_replica import ChildStuck, Replica
from trio_replica._util.groups import leaves
from trio_replica._util.logs import log

from ..failure import NO_RESTART, Failure, FailureData, on_node
from ..job import Job

logger = logging.getLogger("trio_replica.run")

_TELLING_SECONDS = 30  # The others have long been waiting, unless one of them is lost.


class StuckProcesses:
    """This node's, if it has any."""

    def __init__(self, job: Job) -> None:
        self.failure: Failure | None = None
        self._is_alone = job.local or job.rendezvous.nnodes == 1
        self._details: list[str] = []

    async def guard(self, attempt: Callable[[Replica], Awaitable[None]], replica: Replica) -> None:
        """Run `attempt`, unless a process is stuck. Then end the job, if the replica is live."""
        if self.failure is None:
            try:
                await attempt(replica)
            except* ChildStuck as group:  # `run_replica` would give up without telling anybody.
                self._details = [str(error) for error in leaves(group)]
                host = socket.gethostname()
                message = on_node(replica.rank, host, "\n".join(self._details))
                self.failure = Failure(message, host=host)
        if self.failure and replica.ending is None:
            replica.request_stop(NO_RESTART)
            FailureData(1).end(replica, " ".join(self._details).replace("\n", " "))

    def stay_only_to_tell(self, node_scope: trio.CancelScope) -> None:
        """Call this when the replica is about to re-form."""
        if self._is_alone:
            node_scope.cancel("a process is stuck")
        else:
            text = "a process on this node outlived SIGKILL; telling the other nodes"
            log(logger, logging.ERROR, text)
            node_scope.deadline = trio.current_time() + _TELLING_SECONDS
