"""An attempt goes on while a preempted node's children are saving.

The save may need every RANK. And once the attempt has ended, nobody can learn when the save is
over, so the next would have to wait out the whole grace. So with `--replace-preempted`, a node asks
the leader before it ends the attempt, whether its own children have saved or one has failed.

The leader answers only if nobody is saving, and never comes back to a question. The last node to
finish its save will ask too, and that node then ends the attempt for all.
"""

from contextlib import suppress

import msgspec
import trio

from trio_replica import Replica

_CHANNEL = "saving"


async def announce_save(replica: Replica) -> None:
    with suppress(trio.ClosedResourceError):  # The job has just finished.
        await replica.channel(_CHANNEL).send(None, to=0)


async def wait_for_saves(replica: Replica, deadline: float) -> set[int]:
    """Say that this node is not saving, and wait until it may end the attempt.

    Return the nodes that are known to have finished a save.
    """
    with trio.move_on_at(deadline), suppress(trio.ClosedResourceError, msgspec.ValidationError):
        replies = await replica.channel(_CHANNEL).ask(None, to=0)
        return msgspec.convert(replies[0], set[int])
    return set()


async def keep_track_of_saves(replica: Replica, saved: set[int]) -> None:
    """The leader's part. It adds each node that finishes its save to `saved`."""
    saving: set[int] = set()
    with suppress(trio.ClosedResourceError):
        async for message in replica.channel(_CHANNEL):
            if not message.wants_reply:
                saving.add(message.sender)
                continue
            if message.sender in saving:
                saving.remove(message.sender)
                saved.add(message.sender)
            if not saving:
                await message.reply(sorted(saved))
