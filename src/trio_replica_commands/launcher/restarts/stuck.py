"""A process that outlives SIGKILL ends the job, and every node says which one and where.

It may still hold its GPUs and ports, so nothing must start beside it. But we find out long after
the attempt's verdict, when the other nodes are already waiting to re-form. If this node just left,
they would wait out their timeout, or restart with a new launcher on the same host. So it reports a
final failure, which `run_replica` passes on to them even then.
"""

import socket
from collections.abc import Awaitable, Callable

from trio_replica import ChildStuck, Replica
from trio_replica_commands.plumbing import leaves

from ..failure import Failure, FailureData, on_node


class StuckProcesses:
    """This node's, if it has any."""

    def __init__(self) -> None:
        self.failure: Failure | None = None

    async def guard(self, attempt: Callable[[Replica], Awaitable[None]], replica: Replica) -> None:
        """Run `attempt`, and end the job if it finds a process stuck."""
        try:
            await attempt(replica)
        except* ChildStuck as group:  # `run_replica` would give up without telling anybody.
            details = "\n".join(str(error) for error in leaves(group))
            host = socket.gethostname()
            self.failure = Failure(on_node(replica.rank, host, details), host=host)
            FailureData(1).end(replica, details.replace("\n", " "), final=True)
