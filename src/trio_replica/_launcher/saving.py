"""An attempt goes on while a preempted node's children are saving.

Once it has ended, a spare takes that node's seat at once, and the next attempt could read a
checkpoint that is half written. So with `--replace-preempted`, a node asks the leader before it
ends the attempt, whether its own children have saved or one of them has failed.

The leader answers only if nobody is saving, and never comes back to a question. The last node to
finish its save will ask too, and that node then ends the attempt for all.
"""

from contextlib import suppress

import trio

from trio_replica import Replica

_CHANNEL = "saving"


async def announce_save(replica: Replica) -> None:
    with suppress(trio.ClosedResourceError):  # The job has just finished.
        await replica.channel(_CHANNEL).send(None, to=0)


async def wait_for_saves(replica: Replica, deadline: float) -> None:
    """Say that this node is not saving, and return when it may end the attempt."""
    with trio.move_on_at(deadline), suppress(trio.ClosedResourceError):
        await replica.channel(_CHANNEL).ask(None, to=0)


async def keep_track_of_saves(replica: Replica) -> None:
    """The leader's part."""
    saving: set[int] = set()
    with suppress(trio.ClosedResourceError):
        async for message in replica.channel(_CHANNEL):
            if not message.wants_reply:
                saving.add(message.sender)
                continue
            saving.discard(message.sender)
            if not saving:
                await message.reply(None)
