"""What ranks do on channels, in tasks beside their bodies. The promises are in `ledger.py`.

All ranks of an assembly share a `Plan`: who talks to whom, and who does not read. A flood that
came at any time would mostly meet nothing, so it waits for a cue, such as a fault or a silence.
"""

import contextlib
import random
from typing import NamedTuple

import trio

from tests.programs.faults.ledger import REPLIES, Ledger
from tests.programs.promises import require

CHANNELS = ("a", "b")
SMALL = (0, 0, 100, 3000, 7000, 12_000)
# Each is more than an addressee has room for: how many messages, and of what size.
FLOODS = ((45, 7000), (15, 30_000), (15, 30_000), (6, 100_000))
LARGE = (100_000, 300_000, 300_000, 1_000_000)
CUES = ("entry", "fault", "fault", "step", "step", "end")


class Talk(NamedTuple):
    """The work of one task."""

    sender: int
    channel: str
    to: int | list[int] | None
    sizes: list[int]
    asks: float = 0  # the share of its messages that are asks
    impatience: float = 0  # the share of its calls that have a short deadline
    pause: float = 0  # the longest, between messages
    on_cue: bool = False


class Plan:
    def __init__(self, replica_id, nnodes, members, *, large_values):
        self.ledger = Ledger(members)
        self._rng = rng = random.Random(f"channels {replica_id}")
        self._ranks = range(nnodes)
        self._cue, self.cued = rng.choice(CUES), trio.Event()
        self.deaf = set()  # Ranks and channels, which they read only once the replica has finished.
        self.talks = [self._small_talk() for _ in range(rng.randint(1, 3))]
        # This one is sent by the body itself, just before a collective or its return.
        sender, addressee = self._pair()
        self.parcel = Talk(sender, "b", addressee, [rng.choice((100, 60_000, 60_000))])
        if rng.random() < 0.5:
            self._flood()
        if large_values and rng.random() < 0.25:
            sender, addressee = self._pair()
            sizes = [100, rng.choice(LARGE), 100]
            self.talks.append(Talk(sender, "b", addressee, sizes, on_cue=True))

    def cue(self, moment):
        """Returns whether this begins the talks that wait for it."""
        begins = moment in (self._cue, "end") and not self.cued.is_set()
        if begins:
            self.cued.set()
        return begins

    def addressees(self, talk):
        if talk.to is None:
            return [rank for rank in self._ranks if rank != talk.sender]
        return [talk.to] if isinstance(talk.to, int) else sorted(talk.to)

    def is_heard(self, talk):
        """A send that waits for one addressee keeps its place in line for the others too."""
        held_up = {rank for rank, channel in self.deaf if channel == talk.channel}
        rivals = [t for t in self.talks if (t.sender, t.channel) == (talk.sender, talk.channel)]
        for _ in rivals:
            for rival in rivals:
                if held_up.intersection(self.addressees(rival)):
                    held_up.update(self.addressees(rival))
        return held_up.isdisjoint(self.addressees(talk))

    def _pair(self):
        return [self._rng.choice((0, self._rng.choice(self._ranks))) for _ in range(2)]

    def _small_talk(self):
        rng = self._rng
        sender, addressee = self._pair()
        return Talk(
            sender,
            rng.choice(CHANNELS),
            rng.choice((addressee, rng.sample(self._ranks, 2), None)),
            rng.choices(SMALL, k=rng.randint(1, 4)),
            asks=rng.choice((0, 0.5, 1)),
            impatience=rng.choice((0, 0.5)),
            pause=rng.choice((0, 0, 0.1, 0.5)),
            on_cue=rng.random() < 0.3,
        )

    def _flood(self):
        rng = self._rng
        sender, victim = rng.sample(self._ranks, 2)
        if victim and rng.random() < 0.5:
            sender = 0  # The leader has no connection to slow it down.
        count, size = rng.choice(FLOODS)
        to = rng.choice((victim, victim, victim, [victim, sender]))
        impatience = rng.choice((0, 0.3))
        self.talks.append(Talk(sender, "a", to, [size] * count, 0, impatience, on_cue=True))
        if rng.random() < 0.4:
            # The victim does not read. It must still get its replies, and its other channel.
            self.deaf.add((victim, "a"))
            self.talks.append(Talk(victim, "a", sender, [0, 0], asks=1, pause=0.5, on_cue=True))
            self.talks.append(Talk(sender, "b", victim, [0, 0], pause=0.5, on_cue=True))


class Chatter:
    """One rank's part in a plan."""

    def __init__(self, world, stay, replica, plan):
        self.world = world
        self.stay = stay
        self.replica = replica
        self.plan = plan
        self.ledger = plan.ledger
        self.rng = random.Random(f"channels {replica.id} {replica.rank}")
        self._talked = []
        self._readers = {}

    @contextlib.asynccontextmanager
    async def running(self):
        plan, rank = self.plan, self.replica.rank
        try:
            async with trio.open_nursery() as self._nursery:
                for talk in *plan.talks, plan.parcel:
                    if talk.sender == rank and talk is not plan.parcel:
                        self._nursery.start_soon(self._talk, talk, done := trio.Event())
                        if plan.is_heard(talk):
                            self._talked.append(done)
                    if rank in plan.addressees(talk) and (rank, talk.channel) not in plan.deaf:
                        self._start_reading(talk.channel)
                if self.rng.random() < 0.1:
                    self._nursery.start_soon(self._list_members)
                plan.cue("entry")
                yield
                self._nursery.cancel_scope.cancel()
        except BaseExceptionGroup as group:  # The body's callers expect bare exceptions.
            raise (group.split(trio.Cancelled)[1] or group).exceptions[0] from None

    async def cue(self, moment):
        """Something is about to happen. Give a flood that begins with it a start."""
        if self.plan.cue(moment):
            await trio.sleep(self.rng.uniform(0.001, 4 * self.world.history.latency + 0.002))

    async def send_parcel(self):
        if self.replica.rank == self.plan.parcel.sender:
            await self._talk(self.plan.parcel, trio.Event())

    async def settle(self):
        """Wait for each of this rank's talks whose addressees read."""
        self.stay.settling = True
        for done in self._talked:
            await done.wait()
        self.stay.settling = False

    async def read_the_rest(self):
        """The replica has finished, so even a rank that did not read finds all that is due."""
        for name in CHANNELS:
            await self._start_reading(name).wait()
        with contextlib.suppress(trio.ClosedResourceError):
            await self.replica.channel("a").send(None)
            require(False, "a finished replica takes no message", f"{self.stay} sent one")

    def _deadline(self, impatience):
        """Now and then a call is cancelled: after a few hops, or a few turns of the scheduler."""
        scope = trio.CancelScope()
        if self.rng.random() < impatience:
            if hops := self.rng.choice((0, 0, 1, 3, 10)):
                scope.relative_deadline = hops * self.world.history.latency
            else:
                self._nursery.start_soon(self._cancel_soon, scope, self.rng.randrange(2))
        return scope

    async def _cancel_soon(self, scope, turns):
        for _ in range(turns):
            await trio.lowlevel.checkpoint()
        scope.cancel()

    @contextlib.contextmanager
    def _until_finished(self):
        try:
            yield
        except trio.ClosedResourceError:
            ending = self.replica.ending
            finished = ending and ending.kind == "finished"
            require(finished, "channels work until the replica ends", f"{self.stay}")

    async def _talk(self, talk, done):
        channel, to = self.replica.channel(talk.channel), self.plan.addressees(talk)
        if talk.on_cue:
            await self.plan.cued.wait()
        with self._until_finished():
            for size in talk.sizes:
                if talk.pause:
                    await trio.sleep(self.rng.uniform(0, talk.pause))
                asks = self.rng.random() < talk.asks
                with (
                    self._deadline(talk.impatience),
                    self.ledger.sending(self.stay, talk.channel, to, size, asks=asks) as letter,
                ):
                    if asks:
                        replies = await channel.ask(letter.value(), to=talk.to)
                        self.ledger.answered(letter, replies)
                    else:
                        await channel.send(letter.value(), to=talk.to)
        done.set()

    def _start_reading(self, name):
        if name not in self._readers:
            self._readers[name] = trio.Event()
            self._nursery.start_soon(self._read, name)
        return self._readers[name]

    async def _read(self, name):
        await trio.sleep(self.rng.choice((0, 0, 0, 0.4)))
        channel, impatient = self.replica.channel(name), self.rng.random() < 0.3
        while True:
            since, message = trio.current_time(), None
            try:
                if impatient:
                    with self._deadline(0.7):
                        message = await channel.receive()
                message = message or await channel.receive()
            except trio.EndOfChannel:
                break
            letter = self.ledger.received(self.stay, name, message, since)
            if letter.asks:
                await self._reply(message, letter)
        self.ledger.read_all(self.stay, name)
        self._readers[name].set()

    async def _reply(self, message, question):
        size, to = self.rng.choice(SMALL), [message.sender]
        with self._until_finished():
            for impatience in 0.2, 0:  # A reply that was cancelled can be made again.
                with (
                    self._deadline(impatience),
                    self.ledger.sending(self.stay, REPLIES, to, size, answers=question) as letter,
                ):
                    return await message.reply(letter.value())

    async def _list_members(self):
        await trio.sleep(self.rng.uniform(0, 0.3))
        with self._until_finished():
            self.stay.listed = await self.replica.members()
