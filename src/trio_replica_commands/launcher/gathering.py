"""Every node tells the leader that it has reached some point.

A barrier would do that too. But it would hold up the workers, which need not wait for each other.
"""

import logging

import trio

from trio_replica import Replica
from trio_replica_commands.wording import name_nodes

logger = logging.getLogger("trio_replica.run")

_REMINDER_SECONDS = 60


async def gather_reports(replica: Replica, word: str, reached: trio.Event) -> None:
    """Report that this node is `word`, such as "draining", once `reached` is set.

    The leader returns only when every node has reported. Meanwhile, it logs who has not.
    """
    channel = replica.channel(word)
    if not replica.is_leader:
        await reached.wait()
        await channel.send(None, to=0)
        return
    workers = set(range(1, replica.nnodes))
    while True:
        with trio.move_on_after(_REMINDER_SECONDS):
            while workers:
                workers.discard((await channel.receive()).sender)
            await reached.wait()
            return
        if missing := sorted(workers if reached.is_set() else {0, *workers}):
            text = f"waiting for {name_nodes(missing)} to be {word}"
            logger.info(text, extra={"missing": missing})
