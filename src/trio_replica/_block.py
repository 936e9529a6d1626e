"""`open_replica()`, and the tasks that run inside it. Start reading here.

From top to bottom, this file has the block, then its tasks, and then the `Block` that they share.

    listen       the leader's listener, which starts a `serve` for each connection
    serve        owns one of the leader's connections, and runs `watch` on it
    follow       a worker's task: it dials, owns that connection, and runs `watch` on it
    watch        notices a peer's end and its silence
    keep_time    sends the beats of all connections

The tasks wait for bytes or for a time, and tell `block.rules` what they saw. The rules answer with
effects, such as "send this line" or "cancel the body", and `Block.perform` does them. The rules are
the `Leader` or the `Worker` of `_core`. This file names `SeatingLeader` and `SeatingWorker`,
which add only what comes before a seat. They change nothing about the loss of a running rank.

No socket outlives the block. Each is held in a `with closing(...)` by `listen`, `serve` or
`follow`. However the block ends, it cancels those tasks, and its nursery waits until they have
returned. Three details complete that argument:

- A socket is safe on its way to a new task. trio always runs a task up to its first `await`, even a
  cancelled one, and the `with` comes before that.
- A dial that is under way belongs to `dialler.connect`, which closes all but what it returns.
- A `Transport` is a socket with a backlog, so that sending never waits. It starts a task in our
  nursery to write any backlog, and that task ends when the transport is closed.
"""

import math
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import closing, contextmanager, suppress
from typing import Unpack

import trio
from trio.lowlevel import ParkingLot, enable_ki_protection

from ._admission.dialler import Dialler
from ._admission.door import Door, bind
from ._admission.observers import Outlook, Questions
from ._admission.reception import Reception
from ._config.settings import ReplicaOptions, Settings, check_options
from ._core import effects
from ._core.effects import Effect, Topic
from ._core.link import Link
from ._core.member import Phase
from ._errors import rank_lost
from ._events import BlockLeft, EndingKind, Event, Listening
from ._log import Log
from ._net.seam import Connection, Listener
from ._net.transport import Transport
from ._replica.assembly_error import assembly_error
from ._replica.replica import Replica, as_previous, gave_notice_on
from ._seats.absences import describe_other_leaders
from ._seats.leader import SeatingLeader
from ._seats.worker import SeatingWorker
from ._util.groups import leaves
from ._util.text import clip, describe_exception
from ._util.trio_only import trio_context_manager
from ._util.unwinding import HeldError
from ._wire import messages as wire
from ._wire.limits import MAX_DETAIL_CHARS
from ._wire.timers import FIRST_REMINDER_SECONDS, REMINDER_SECONDS

_ID_BYTES = 8
_ON_TIME_SECONDS = 0.01


@trio_context_manager
async def open_replica(
    addr: str | None = None, *, previous: Replica | None = None, **options: Unpack[ReplicaOptions]
) -> AsyncIterator[Replica]:
    """Enter once every rank is here, and be cancelled as soon as one is lost.

    Every process of the replica runs the same block::

        async with open_replica("node0:29600", rank=rank, nnodes=4) as replica:
            await work(replica)
            await replica.finish()

    If any rank dies, falls silent, raises or is cancelled, the body is cancelled on every rank,
    and the other blocks raise `RankLost`. All that can hear the leader name the same first cause.
    To end well, call `finish()` on every rank, or `shutdown()` on one. When the block has been
    left, in whatever way, none of its sockets or tasks remains, so it may be entered again at once.

    If a scope around the block is cancelled, this rank goes on beating while its body unwinds, and
    then tells the others why it left. A peer that is stuck delays that by less than a second. The
    body's own exception comes out as it is, and never in a group. A rank that the network cuts off
    from the leader's last message fails, although the others enter or succeed.

    Before assembly, a loss ends nothing. A worker dials until its `timeout`, and looks the name up
    afresh each time. If two processes claim one rank, the first keeps it if it answers a ping.

    The leader binds an IP address or `localhost` as it is, and all interfaces for any other name.
    Port 0 picks a free port, which `Listening` reports. The leader raises its soft limit on open
    files if `nnodes` needs that. A forked child closes its copies of the sockets, which would
    otherwise hide this rank's death.

    With `rank="auto"`, a process may lead only if `addr` resolves to its own host, and it has not
    been a worker or a spare. So if you give one process rank 0, start no automatic one on its
    host, since that might bind first. Before assembly, an automatic leader gives way to a process
    on its host that was rank 0 before or has `preferred_rank=0`, but it does not wait for one.
    It logs a warning if `addr` seems to name other hosts too. Seats are given in this order:

    1. Fixed ranks. One that arrives to find its seat given to an automatic rank is a spare until
       the next assembly.
    2. Survivors of the last assembly, who keep their ranks.
    3. New processes with a `preferred_rank`. Each counts as the replacement of that rank's last
       holder, so the leader does not wait for that one.
    4. The rest, as seats become free. Each gets a rank that it had earlier, or its
       `preferred_rank`, or else goes in natural order of host name: `gpu2` before `gpu10`.
    5. Processes that came back after `Replica.give_notice`.

    A seat is free at once if its holder gave notice, or is the one that `RankLost` names for any
    reason but `raised`. Otherwise it is free after `seat_timeout`, or shortly before a survivor
    would give up. Where processes disagree about the last assembly, the highest `attempt` is
    believed, even that of a latecomer from an older replica. So a loop of your own should pass
    both `previous` and a rising `attempt`.

    A leader holds up to 256 spares, which have no deadline meanwhile. After a failure, or the loss
    of its leader, a spare dials for `restart_timeout`. If no leader answers, it raises the
    `RankLost` that it heard of, or else `LeaderUnreachable`. Under `run_replica` that differs.

    Args:
        addr: The leader, as `host:port`, `host`, `[v6]:port` or `:port`. `""` means a single node.
            This, `rank`, `nnodes` and `name` default to what the scheduler's variables say.
            Without any, the replica is a single node: it opens no socket, and every method works.
        rank: 0 for the leader, which listens. The others dial it. With `"auto"`, the first
            process to bind `addr` leads, and gives out the other ranks. A process beyond `nnodes`
            is a spare: it waits here for a seat in a later assembly.
        nnodes: How many ranks there are, the leader included.
        timeout: Seconds for assembly, 300 by default. Zero or less means that default too, and
            `math.inf` means no limit. The body has no deadline.
        silence_timeout: Seconds without a byte before this rank counts a peer as lost, 10 by
            default. So the body must not block the event loop for long; see `allow_silence`.
            Each rank may have its own value.
        name: Ranks with another name are refused, so that two jobs do not mix.
        config: A JSON mapping of up to 64 KiB that must be equal on every rank.
        secret: What both sides must prove they know. Defaults to `$TRIO_REPLICA_SECRET`, and
            then to a file of the user's own, which is made on first use. With `False` there is
            none, and whoever reaches the port may join.
        tls: A server's context on the leader, a client's on workers, or both as a pair.
        bind: Where the leader listens, if that differs from `addr`. Without a port, it takes that
            of `addr`.
        on_event: A plain function that is given each `Event`. Its exception counts as the body's.
        attempt: How often this rank has re-formed, 0 by default. See `Replica.attempt`.
        restarts: How many of those times count against a limit of yours. Leave it out if this
            process does not know. See `Replica.restarts`.
        previous: This process's last replica, of the same size, so that survivors keep their ranks.
            After `give_notice()` on it, an automatic process is last in line for a seat instead.
        preferred_rank: With `"auto"`, the rank to take if nobody has a better claim to it.
        seat_timeout: Seconds for which a seat waits for its last holder, before a spare may
            take it. Defaults to half of `timeout`, and at most 60. Only the leader's value counts.
        restart_timeout: Seconds for which a spare dials, after a failure. Defaults to `timeout`.

    Raises:
        TypeError, ValueError: An argument is wrong. Nothing has been opened.
        AssemblyTimeout, BindError, JoinRefused: The body never ran.
        NotNeeded: This process was a spare, and the replica ended well without it.
        RankLost: The replica failed. If the body raised too, its exception comes out instead.
    """
    settings = check_options(
        addr, as_previous(previous), options, gave_notice=gave_notice_on(previous)
    )
    del previous  # Or each block would keep alive all those before it.
    # A nursery wraps any exception in a group. So `held.catch()` keeps the exception from reaching
    # the nursery, and `held.raise_if` raises it again outside.
    held = HeldError()
    try:
        with trio.fail_after(settings.rendezvous.timeout) as assembly:
            async with trio.open_nursery() as nursery:
                block = Block(settings, held, assembly, nursery)
                # However this ends, `block.close` cancels the tasks, and the nursery awaits them.
                with held.catch(), closing(block):
                    # A loss cancels `body_scope`: see `CancelBody` in `Block._perform_one`.
                    # Whatever else ends this part is held, so that we still say goodbye.
                    with held.catch(), block.body_scope:
                        # A caller that is already cancelled opens no socket.
                        await trio.lowlevel.checkpoint_if_cancelled()
                        nursery.start_soon(keep_time, block)
                        if not settings.rendezvous.is_leader:
                            nursery.start_soon(follow, block)
                        elif settings.rendezvous.nnodes > 1:
                            nursery.start_soon(listen, block, bind(settings))
                        await block.wait_for_everybody()

                        # The deadline was for assembly. The body may take as long as it likes.
                        assembly.deadline = math.inf
                        if assembly.cancel_called:  # It passed in this very instant.
                            await trio.lowlevel.checkpoint()  # This raises, so we do not start.
                        block.rules.enter(trio.current_time())  # The leader says `assembled` here.
                        block.perform()
                        # Hold the body's own exception, but let a cancellation reach its scope.
                        with held.catch(cancellation=False):
                            yield Replica(block)

                    await block.say_goodbye(timed_out=assembly.cancel_called)
            # A cancellation is raised again here, for `assembly` or the caller's scope to catch.
            held.raise_if(trio.Cancelled)
    except trio.TooSlowError:
        held.keep(block.assembly_error())
    except BaseExceptionGroup as group:  # A Ctrl-C can land just as the nursery closes.
        held.keep(group.exceptions[0])
    held.raise_if(BaseException)  # Our own error comes before another rank's.
    loss = block.rules.loss(cut_short=block.body_scope.cancelled_caught)
    if loss is not None:
        raise rank_lost(loss) from None  # Not from the body's Cancelled.


@enable_ki_protection
async def listen(block: "Block", listener: Listener) -> None:
    """The leader's listener. It starts a task for each connection."""
    with closing(listener), block.task() as scope:
        block.listen_scope = scope
        leader = block.rules
        assert isinstance(leader, SeatingLeader)
        reception = Reception(leader, block.questions, block.outlook, block.perform)
        door = Door(block.settings, reception, block.log)
        leader.effects.append(Listening(listener.host, listener.port))
        block.perform()
        while True:
            for connection in await door.accept(listener):
                block.nursery.start_soon(serve, block, leader, door, connection)


@enable_ki_protection
async def serve(block: "Block", leader: SeatingLeader, door: Door, connection: Connection) -> None:
    """The leader's task for one connection. Strangers and misfits get no further than `admit`."""
    tls = block.settings.credentials.server_tls
    with closing(Transport(connection, block.nursery.start_soon, tls)) as transport, block.task():
        join = await door.admit(transport)
        if join is not None:
            link = leader.join(transport, join, connection.local_host, trio.current_time())
            block.perform()
            await watch(block, link, transport)


@enable_ki_protection
async def follow(block: "Block") -> None:
    """A worker's task. Before assembly a lost leader is forgiven, so this may go round again."""
    with block.task():
        block.log.joining()
        while isinstance(block.rules, SeatingWorker) and not block.rules.over:
            worker, dialler = block.rules, block.dialler
            with closing(await dialler.connect()) as found:
                if not isinstance(found, Transport):  # With rank="auto", we may get the port.
                    await lead_without_a_rank(block, found)
                    continue
                link = await dialler.join(found, worker)
                block.perform()
                if link is not None:
                    await watch(block, link, found)
                    dialler.failed(worker.why_no_leader)


async def watch(block: "Block", link: Link, transport: Transport) -> None:
    """One peer's liveness, for as long as the link lasts. Either kind of loss goes to `lost`."""
    block.read(link, transport)  # Something may have come right behind the handshake.
    while not link.closed:
        transport.alarm = trio.move_on_at(link.deadline)
        with transport.alarm:
            while not link.closed:
                await transport.wait_readable()
                block.read(link, transport)  # This is what finds the end of the stream.
        # If the alarm has gone off, it may be we who were stalled. So read before blaming.
        block.read(link, transport)
        if not link.closed:
            # A healthy peer has spoken since the alarm was set, which put `link.deadline` off.
            silence = link.check(transport.unsent(), trio.current_time())
            if silence is not None:
                block.rules.lost(link, silence, trio.current_time())  # The peer is frozen or gone.
            block.perform()


@enable_ki_protection
async def keep_time(block: "Block") -> None:
    """Send the beats. One timer serves all connections, since a leader may have thousands."""
    with block.task():
        while True:
            block.tick_scope = trio.move_on_at(block.rules.deadline)  # `perform` may move this.
            with block.tick_scope:
                await trio.sleep_forever()
            block.tick()


async def lead_without_a_rank(block: "Block", listener: Listener) -> None:
    """With `rank="auto"`, whoever binds the port leads, until one with a better claim turns up."""
    block.take_role(block.settings.as_leader())
    leader = block.rules
    assert isinstance(leader, SeatingLeader)
    block.nursery.start_soon(look_for_other_leaders, block, leader)
    await listen(block, listener)
    await trio.lowlevel.checkpoint_if_cancelled()  # The block may have ended instead.
    if leader.has_stepped_down:
        block.log.stepping_down()
        block.take_role(block.settings.as_worker())
        block.log.joining()


@enable_ki_protection
async def look_for_other_leaders(block: "Block", leader: SeatingLeader) -> None:
    """If the address names several hosts, each of them leads and nobody joins. Say so.

    One lookup would not do, since a name gains its hosts as they start. And this only warns: the
    other address may be forwarded to us, or have nobody at it, and then the replica forms.
    """
    name = block.settings.leader.host_to_dial
    with block.task():
        await trio.sleep(FIRST_REMINDER_SECONDS)
        while leader.phase is Phase.SEATED:
            others = []
            with suppress(OSError):
                others = await block.settings.network.other_hosts(name)
            if others and leader.phase is Phase.SEATED:  # The lookup may have been slow.
                why = describe_other_leaders(name, others)
                leader.suspect_other_leaders(why)
                block.log.other_leaders(why)
                return
            await trio.sleep(REMINDER_SECONDS)


class Block:
    """What the tasks and the body share: the rules, and the scopes that their effects act on."""

    def __init__(
        self, settings: Settings, held: HeldError, assembly: trio.CancelScope, nursery: trio.Nursery
    ) -> None:
        self.nursery = nursery
        self.body_scope = trio.CancelScope()
        # `listen` and `keep_time` replace these with the scopes in which they wait.
        self.listen_scope = trio.CancelScope()
        self.tick_scope = trio.CancelScope()
        self.closed = False
        self.forecast: Callable[[], Outlook] | None = None  # `run_replica` sets this.
        self._held = held
        self._assembly = assembly
        self._tasks: dict[trio.CancelScope, None] = {}
        self._is_performing = False
        # Kept apart by what they wait for, so that a busy channel does not wake every task.
        self._waiters = defaultdict[Topic, ParkingLot](ParkingLot)
        self.take_role(settings)

    def take_role(self, settings: Settings) -> None:
        me, now = settings.me, trio.current_time()
        self.settings = settings
        self.rules: SeatingLeader | SeatingWorker
        if me.rank == 0:
            replica_id = settings.network.random_hex(_ID_BYTES)
            self.rules = SeatingLeader(
                me, replica_id, settings.seat_timeout, now, gives_up_at=self._assembly.deadline
            )
            self.log = Log(settings)
            self.questions = Questions(settings.credentials.checks_diallers, self.log)
        else:
            self.rules = SeatingWorker(me, self._assembly.deadline, settings.restart_timeout, now)
            self.dialler = dialler = Dialler(settings, self.nursery.start_soon)
            self.log = Log(settings, lambda: dialler.obstacle)
        self.tick_scope.deadline = self.rules.deadline

    # Performing effects

    def perform(self) -> None:
        """Do what the rules have asked for, in order. Call this after any method of theirs."""
        pending = self.rules.effects
        if self._is_performing:  # An `on_event` callback has added some, which wait their turn.
            return
        if self.closed:
            pending.clear()
            self._wake()
            return
        self._is_performing = True
        try:
            for effect in pending:
                try:
                    if type(effect) is effects.Send:  # By far the commonest, so it skips the match.
                        effect.peer.send(effect.line)
                    else:
                        self._perform_one(effect)
                except BaseException as error:  # Go on, since a later effect may send the verdict.
                    self.abort(error)
        finally:
            pending.clear()
            self._is_performing = False
        if self.tick_scope.deadline != self.rules.deadline:
            self.tick_scope.deadline = self.rules.deadline

    def _perform_one(self, effect: Effect) -> None:
        match effect:
            case effects.Wake(topic):
                self._wake(topic)
            case effects.CancelBody(reason):
                self.body_scope.cancel(reason)  # This is where a loss ends the block.
            case effects.SendEof(transport):
                transport.send_eof()
            case effects.Close(transport):
                transport.send_eof()
                transport.alarm.cancel()  # Its task wakes, returns, and so closes the socket.
            case effects.MoveDeadline(transport, deadline):
                transport.wake_no_later_than(deadline)
            case effects.WatchHost(transport, seconds):
                transport.connection.watch_host(seconds)
            case effects.StopListening():
                self.listen_scope.cancel()
            case effects.MoveAssemblyDeadline(deadline):
                self._assembly.deadline = deadline
            case effects.FailAssembly(message):
                self.abort(self.assembly_error(message))
            case Event():
                self.settings.network.observe(effect)
                self.log.event(effect)
                if self.settings.on_event is not None:
                    self.settings.on_event(effect)

    # Telling the rules what happened

    def read(self, link: Link, transport: Transport) -> None:
        """Pass on what has arrived, and the end of the stream if that has."""
        if not link.closed:
            rules, now = self.rules, trio.current_time()
            # Before assembly, look behind the last line too, so as not to count on a worker that
            # has already hung up.
            data, loss = transport.receive(check_for_eof=rules.assembled is None)
            if data is not None:
                rules.received(link, data, now)
            if loss is not None and not link.closed:
                rules.lost(link, loss, now)  # The peer has died, or the connection broke.
            transport.wake_no_later_than(link.deadline)
        self.perform()

    def read_waiting(self) -> None:
        """Read what has arrived, before acting after a time in which the loop may have stalled.

        An unread verdict came before whatever we do now. And if the peer has closed, writing to
        it causes a TCP reset, which can discard that verdict.
        """
        if not self.rules.over:
            for transport, link in list(self.rules.links.items()):
                self.read(link, transport)

    def tick(self) -> None:
        late_by = trio.current_time() - self.rules.deadline
        if late_by < 0:
            return
        # With one link, reading first is cheap. With thousands, do so only after a stall.
        if late_by >= _ON_TIME_SECONDS or len(self.rules.links) == 1:
            self.read_waiting()
        self.rules.tick(trio.current_time())
        self.perform()

    # Waiting

    async def wait_until(self, condition: Callable[[], object], topic: Topic = None) -> None:
        """Not a checkpoint if `condition` already holds."""
        while not condition():
            try:
                await self._waiters[topic].park()
            finally:
                if topic is not None and not self._waiters[topic]:  # Each `ask` has a new one.
                    del self._waiters[topic]

    def _wake(self, topic: Topic = None) -> None:
        if self.rules.end is not None:  # The end concerns them all.
            for waiters in self._waiters.values():
                waiters.unpark_all()
        elif topic in self._waiters:
            self._waiters[topic].unpark_all()

    async def wait_for_everybody(self) -> None:
        while True:
            await self.wait_until(lambda: self.rules.ready)
            if self.rules.assembled is not None:  # The leader has said so.
                return
            # We are the leader. If we were stalled, a seated worker may have hung up meanwhile.
            # Let its task read that first.
            await trio.lowlevel.checkpoint()
            self.tick()
            if self.rules.ready and not self.body_scope.cancel_called:
                return

    # Ending

    async def say_goodbye(self, *, timed_out: bool) -> None:
        """Tell the other ranks why this block is ending, and wait until they have heard."""
        rules = self.rules
        if timed_out:
            rules.give_up(trio.current_time())
        else:
            self.read_waiting()
            rules.leave(self._cause(), trio.current_time())
        rules.say_goodbye(trio.current_time())
        self.perform()
        while rules.links:  # Each `watch` ends when its peer hangs up, or its goodbye runs out.
            # A cancelled rank still says a short goodbye, but does not sit through a long one.
            with trio.CancelScope(shield=not rules.goodbye_may_be_long):
                await self._waiters[None].park()

    def _cause(self) -> wire.Leave:
        if self._held.error is None:
            return wire.Leave(EndingKind.LEFT, "it ended while others were still working")
        error = self._held.error_besides_cancellation()
        if error is None:
            return wire.Leave(EndingKind.CANCELLED, "it was stopped from outside")
        detail = clip(describe_exception(error), MAX_DETAIL_CHARS)
        return wire.Leave(EndingKind.RAISED, detail, exception=True)

    def assembly_error(self, told: wire.Message | None = None) -> Exception:
        obstacle = self.dialler.obstacle if isinstance(self.rules, SeatingWorker) else ""
        return assembly_error(self.settings, self.rules, obstacle, told)

    def outlook(self) -> Outlook:
        """What observers are told after the verdict, while the body unwinds."""
        return "ended" if self.forecast is None else self.forecast()

    def abort(self, error: BaseException) -> None:
        """End the block as if its body had raised `error`. This is for errors of our own rank."""
        self._held.keep(error, unless_taken=True)
        self.body_scope.cancel(f"the replica failed with {type(error).__name__}")
        self.rules.leave(self._cause(), trio.current_time())
        self.perform()
        self._wake()

    @contextmanager
    def task(self) -> Iterator[trio.CancelScope]:
        """The scope in which each task runs. Only the block cancels it.

        It is shielded so that a rank which is cancelled from outside goes on beating while its body
        unwinds, and can then say why it left. If a task breaks, the block ends with its exception.
        """
        scope = trio.CancelScope(shield=True)
        self._tasks[scope] = None
        if self.closed:
            scope.cancel()
        try:
            with scope:
                yield scope
        except BaseException as error:
            self.abort(leaves(error)[0])
            self.close()  # The goodbye could wait for that task for ever.
        finally:
            del self._tasks[scope]

    def close(self) -> None:
        """Cancel the tasks. This is not async, so no cancellation can stop it half-way."""
        try:
            self.rules.close(trio.current_time())
            self.perform()
        finally:
            self.closed = True
            self.forecast = None  # It holds the `Replica`, which holds us.
            for scope in self._tasks:
                scope.cancel()
            self._wake()
            self.settings.network.observe(BlockLeft())
