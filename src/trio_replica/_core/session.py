"""One block's go-between: it tells the rules what happened, and performs what they answer.

The rules, in `_protocol`, have no sockets and no clock. A `Session` has both.
Everything that they want done passes through `perform`. In particular, a loss anywhere in the
replica arrives there as `CancelBody`.
"""

import errno
import math
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable
from typing import NoReturn

import trio
from trio.lowlevel import ParkingLot

from .. import _errors
from .._config.settings import Settings, interface_for
from .._events import EndingKind, Event, Listening
from .._net.seam import Connection, Listener
from .._net.transport import Transport
from .._protocol import effects
from .._protocol import messages as wire
from .._protocol.effects import Effect, MemberEffect, Peer, Topic
from .._protocol.leader_endpoint import LeaderEndpoint
from .._protocol.limits import MAX_DETAIL_CHARS
from .._protocol.worker_endpoint import WorkerEndpoint
from .._util.text import clip, describe_exception
from .._util.unwinding import Outcome
from .assembly_error import assembly_error
from .log import Log

DialTask = Callable[["Session", Peer, trio.CancelScope], Awaitable[None]]
ListenTask = Callable[["Session", Listener, trio.Nursery], Awaitable[None]]


class Session:
    def __init__(
        self,
        settings: Settings,
        outcome: Outcome,
        assembly: trio.CancelScope,
        nursery: trio.Nursery,
        listen: ListenTask,
        dial: DialTask,
    ) -> None:
        self._assembly = assembly
        self._take_role(settings)
        self.outcome = outcome
        self.body_scope = trio.CancelScope()
        self.answer: wire.Result | wire.CallFailed | None = None
        self.closed = trio.Event()
        # Every socket of the block is held here. A dial's is closed by cancelling its scope.
        self.listener: Listener | None = None
        self.dials: dict[Peer, trio.CancelScope] = {}
        self.transports: dict[Peer, Transport] = {}
        # The scope in which `keep_time` sleeps. Its deadline follows the endpoint's.
        self.alarm: trio.CancelScope | None = None
        self._nursery = nursery
        self._listen = listen
        self._dial = dial
        self._pending: list[Effect] = []
        # Kept apart by what they wait for, so that a busy channel does not wake every task.
        self._waiters = defaultdict[Topic, ParkingLot](ParkingLot)

    def _take_role(self, settings: Settings) -> None:
        """Be the leader or a worker. A process without a rank may change, before assembly."""
        self.settings = settings
        self.endpoint: LeaderEndpoint | WorkerEndpoint
        secret, random_hex = settings.credentials.secret, settings.network.random_hex
        me, now = settings.me, trio.current_time()
        if me.rank == 0:
            seat_timeout, checked = settings.seat_timeout, settings.credentials.checks_diallers
            self.endpoint = LeaderEndpoint(me, secret, random_hex, now, seat_timeout, checked)
        else:
            self.endpoint = WorkerEndpoint(me, secret, random_hex, now, self._assembly.deadline)
        self.member = self.endpoint.member
        self.log = Log(settings)

    # Performing effects

    def perform(self, new: list[Effect]) -> None:
        # An `on_event` callback can cause further effects. They wait for their turn.
        already_performing = bool(self._pending)
        self._pending += new
        if already_performing:
            return
        try:
            for effect in self._pending:
                try:
                    if type(effect) is effects.Send:  # By far the commonest, so it skips the match.
                        self.transports[effect.peer].send(effect.line)
                    else:
                        self._perform_one(effect)
                except BaseException as error:  # Go on, since a later effect may send the verdict.
                    self.abort(error)
        finally:
            self._pending.clear()
        if self.alarm is not None and self.alarm.deadline != (deadline := self.endpoint.deadline):
            self.alarm.deadline = deadline

    def _perform_one(self, effect: Effect) -> None:
        match effect:
            case effects.Wake():
                self._wake(effect.topic)
            case effects.Answer():
                self.answer = effect.message
                self._wake()
            case effects.CancelBody():
                self.body_scope.cancel(effect.reason)  # This is where a loss ends the block.
            case effects.SendEof():
                self.transports[effect.peer].send_eof()
            case effects.Close() if effect.peer in self.dials:
                self.dials.pop(effect.peer).cancel()
            case effects.Close():
                self.transports.pop(effect.peer).close()
            case effects.Dial():
                self.dials[effect.peer] = scope = trio.CancelScope(shield=True)
                self._nursery.start_soon(self._dial, self, effect.peer, scope)
            case effects.WatchHost():
                self.transports[effect.peer].connection.watch_host(effect.seconds)
            case effects.FailAssembly():
                self.abort(assembly_error(self.settings, self.endpoint, effect.message))
            case effects.SuspendDeadline():
                self._assembly.deadline = math.inf
            case effects.RestartDeadline():
                self._assembly.deadline = trio.current_time() + self.settings.restart_timeout
            case effects.StepDown():
                self._step_down()
            case effects.LogStranger():
                self.log.stranger(effect.host, effect.detail)
            case effects.LogNoLeader():
                self.log.no_leader(effect.cause)
            case Event():
                self.settings.network.observe(effect)
                self.log.event(effect)
                if self.settings.on_event is not None:
                    self.settings.on_event(effect)

    def abort(self, error: BaseException) -> None:
        """End the block as if its body had raised `error`. This is for errors of our own rank."""
        self.outcome.keep(error, unless_taken=True)
        self.body_scope.cancel(f"the replica failed with {type(error).__name__}")
        self.act(self.member.leave(self._cause()))
        self._wake()

    # Telling the rules what happened

    def connected(self, peer: Peer, connection: Connection, leader_name: str | None = None) -> None:
        credentials = self.settings.credentials
        tls = credentials.server_tls if leader_name is None else credentials.client_tls
        try:
            self.transports[peer] = Transport(
                connection, self._nursery.start_soon, tls, leader_name
            )
        except BaseException:
            connection.close()
            raise
        self.dials.pop(peer, None)
        ends = connection.peer_host, connection.local_host
        self.perform(self.endpoint.connected(peer, *ends, trio.current_time()))

    def dial_failed(self, peer: Peer, error: OSError) -> None:
        assert isinstance(self.endpoint, WorkerEndpoint)
        del self.dials[peer]
        self.perform(self.endpoint.dial_failed(peer, error, trio.current_time()))

    def accepts_at_once(self) -> int:
        assert isinstance(self.endpoint, LeaderEndpoint)
        return self.endpoint.accepts_at_once

    def accept_failed(self, error: OSError) -> bool:
        """Returns whether a connection could be closed to make room."""
        assert isinstance(self.endpoint, LeaderEndpoint)
        self.log.accept_failed(error)
        self.perform(closing := self.endpoint.make_room(trio.current_time()))
        return bool(closing)

    def read(self, peer: Peer) -> None:
        if transport := self.transports.get(peer):
            # Before assembly, look for the end of the stream too, so as not to count on a worker
            # that has already hung up.
            data, loss = transport.receive(check_for_eof=self.member.assembled is None)
            if data is not None or loss:
                self.perform(self.endpoint.received(peer, data, loss, trio.current_time()))

    def tick(self) -> None:
        now = trio.current_time()
        if now < self.endpoint.deadline or self.closed.is_set():
            return
        # It may be we who were stalled, with the peer's bytes waiting all along. So read first.
        due = self.endpoint.due(now)
        for peer in due:
            self.read(peer)
        unsent = {peer: self.transports[peer].unsent() for peer in due if peer in self.transports}
        self.perform(self.endpoint.tick(now, unsent))

    def read_waiting(self) -> None:
        """Read what has arrived, before acting for a body that may have blocked the loop.

        An unread verdict came before whatever we do now. And if the peer has closed, writing to
        it causes a TCP reset, which can discard that verdict.
        """
        if not self.member.over:
            for peer in list(self.transports):
                self.read(peer)

    def read_waiting_if_one_peer(self) -> None:
        """The same, for a call that is too frequent to read from thousands of workers first."""
        if len(self.transports) == 1:
            self.read_waiting()

    def act(self, member_effects: Iterable[MemberEffect]) -> None:
        """Perform what a method of `member` returned."""
        if self.closed.is_set():  # A `Replica` may be used when there is no clock to ask.
            self._wake()
        else:
            self.perform(self.endpoint.route(member_effects, trio.current_time()))

    # Waiting

    async def wait_until(self, condition: Callable[[], object], topic: Topic = None) -> None:
        """Not a checkpoint if `condition` already holds."""
        while not condition():
            try:
                await self._waiters[topic].park()
            finally:
                if not self._waiters[topic]:
                    del self._waiters[topic]

    def _wake(self, topic: Topic = None) -> None:
        for each in self._waiters if self.member.end else [topic]:  # The end concerns them all.
            if each in self._waiters:
                self._waiters[each].unpark_all()

    async def raise_ended(self) -> NoReturn:
        """End a call that cannot complete, because the replica has ended."""
        await trio.lowlevel.checkpoint()
        # Not cancelled, so the caller is shielded or outside the block. It must not hang.
        if not self.closed.is_set() and (loss := self.member.loss(cut_short=True)):
            raise _errors.rank_lost(loss)
        raise trio.ClosedResourceError("the replica has ended; to form it again, enter a new block")

    # The steps of the block

    def start_listening(self) -> None:
        self._listen_on(self._bind())

    def _bind(self) -> Listener:
        bind, nnodes = self.settings.bind, self.settings.me.nnodes
        try:
            return self.settings.network.listen(interface_for(bind.host), bind.port, nnodes)
        except OSError as error:
            raise _errors.bind_error(bind, error) from error

    def _listen_on(self, listener: Listener) -> None:
        self.listener = listener
        self._nursery.start_soon(self._listen, self, listener, self._nursery)
        self.perform([Listening(listener.host, listener.port)])

    def start_dialling(self) -> None:
        assert isinstance(self.endpoint, WorkerEndpoint)
        self.log.joining()
        self.perform(self.endpoint.dial(trio.current_time()))

    async def wait_for_everybody(self) -> None:
        while True:
            await self.wait_until(lambda: self.endpoint.ready)
            if isinstance(self.endpoint, WorkerEndpoint):
                return
            # If we were stalled, a seated worker may have hung up. Let `watch` read that first.
            await trio.lowlevel.checkpoint()
            self.tick()
            if self.endpoint.ready and not self.body_scope.cancel_called:
                return

    def enter(self) -> None:
        self.perform(self.endpoint.enter(trio.current_time()))

    async def say_goodbye(self, *, timed_out: bool) -> None:
        """Tell the other ranks why this block is ending, and wait until they have heard."""
        endpoint = self.endpoint
        if timed_out:
            self.act(self.member.give_up())
        else:
            self.read_waiting()
            self.act(self.member.leave(self._cause()))
        self._stop_listening()
        self.perform(endpoint.say_goodbye(trio.current_time()))
        while self.transports:
            with trio.CancelScope(shield=not endpoint.goodbye_may_be_long):
                await self._waiters[None].park()

    def _cause(self) -> wire.Leave:
        if self.outcome.error is None:
            return wire.Leave(EndingKind.LEFT, "it ended while others were still working")
        if (error := self.outcome.error_besides_cancellation()) is None:
            return wire.Leave(EndingKind.CANCELLED, "it was stopped from outside")
        detail = clip(describe_exception(error), MAX_DETAIL_CHARS)
        return wire.Leave(EndingKind.RAISED, detail, exception=True)

    def _stop_listening(self) -> None:
        if self.listener is not None:
            self.listener.close()
            self.listener = None

    def close(self) -> None:
        """Close every socket, now. Each task waits on one of them or on `closed`, and so ends."""
        try:
            self.perform(self.endpoint.close(trio.current_time()))
        finally:
            self.closed.set()
            self._stop_listening()
            while self.dials:
                self.dials.popitem()[1].cancel()
            while self.transports:
                self.transports.popitem()[1].close()
            self._wake()

    # Changing role, which only a process without a rank does

    @property
    def may_lead(self) -> bool:
        """Once it has met a leader it may not, or a failure could split the replica in two."""
        return self.settings.may_lead and self.member.leader is None

    def try_to_lead(self) -> bool:
        """Bind the port and become the leader, unless another process has the port."""
        assert isinstance(self.endpoint, WorkerEndpoint)
        try:
            listener = self._bind()
        except _errors.BindError as error:
            if getattr(error.__cause__, "errno", None) != errno.EADDRINUSE:
                raise
            self.endpoint.found_port_taken = True
            return False
        self.perform(self.endpoint.close(trio.current_time()))
        self._take_role(self.settings.as_leader())
        self._listen_on(listener)
        return True

    def _step_down(self) -> None:
        self.log.stepping_down()
        self._stop_listening()
        self.perform(self.endpoint.close(trio.current_time()))
        self._take_role(self.settings.as_worker())
        self.start_dialling()
