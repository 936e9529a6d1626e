"""Rank 0's tasks: the listener, and one for each connection. `LeaderState` decides."""

import contextlib
import itertools
import logging
from collections import deque
from functools import partial

import trio

from .._config.settings import Settings, interface_for
from .._events import Joined, Listening, RefusalReason, Refused
from .._net.seam import Listener
from .._net.tls import Tls
from .._protocol import messages as wire
from .._protocol.codec import ProtocolError, Refusal, encode
from .._protocol.leader import LOCAL, Effect, HangUp, LeaderState, Peer, Phase, Probe, Send
from .._util.address import is_loopback
from . import explain
from .handshake import HANDSHAKE_SECONDS, admit
from .link import GOODBYE_SECONDS, Link, LinkLost
from .liveness import Heartbeat, Lifeline
from .lobby import Lobby
from .role import FIRST_REMINDER_SECONDS, REMINDER_SECONDS, Role
from .status import report_on

_ACCEPTS_PER_TURN = 64
_REPORTS_AT_ONCE = 8


class Leader(Role):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._state = LeaderState(settings.me)
        self._listener: Listener | None = None
        self._links: dict[Peer, Link] = {}
        self._heartbeat = Heartbeat(self.lifelines)
        self._lobby = Lobby()
        self._reporting = trio.CapacityLimiter(_REPORTS_AT_ONCE)
        self._effects: deque[Effect] = deque()
        self.member.receive(self._state.welcome(wire.Seated))

    # Assembly

    async def _gather(self) -> None:
        if self.settings.rendezvous.multi:
            self._bind()
        while True:
            await self.wait_until(lambda: self._state.full)
            # If we were stalled, a seated worker may have left long ago: let its task find out.
            await trio.lowlevel.checkpoint()
            if self._state.full and not self.block.cancel_called:
                return

    def enter(self) -> None:
        ours = [self._links[peer].connection.local_host for peer in list(self._state.members)[1:]]
        self.leader_host = min(ours, key=is_loopback, default=self.leader_host)
        self._apply(self._state.assemble(self.settings.network.random_hex(8)))
        super().enter()

    def _bind(self) -> None:
        bind, credentials = self.settings.bind, self.settings.credentials
        try:
            self._listener = listener = self.settings.network.listen(
                interface_for(bind.host), bind.port, self.settings.me.nnodes
            )
        except OSError as error:
            raise explain.bind_error(bind, error) from error
        listening = Listening(listener.host, listener.port)
        if not (is_loopback(listener.host) or credentials.secret or credentials.tls):
            text = (
                f"anyone who can reach {listening.addr} can join this replica or end it; "
                "set a secret (TRIO_REPLICA_SECRET) or use TLS with client certificates"
            )
            self.log.write(logging.WARNING, "unprotected", text)
        self.spawn(partial(self._listen, listener))
        self.spawn(self._heartbeat.run)
        self.spawn(self._call_the_roll)
        self.emit(listening)

    async def _call_the_roll(self) -> None:
        await trio.sleep(FIRST_REMINDER_SECONDS)
        while self._state.phase is Phase.ASSEMBLING:
            if not self._state.full:
                self._apply(self._state.roll_call())
            await trio.sleep(REMINDER_SECONDS)

    # Connections

    async def _listen(self, listener: Listener) -> None:
        peers = itertools.count(LOCAL + 1)
        with contextlib.suppress(trio.ClosedResourceError):
            while True:
                await listener.wait_acceptable()
                try:
                    for _ in range(_ACCEPTS_PER_TURN):
                        if self._listener is None or not self._accept(listener, next(peers)):
                            break
                except OSError as error:
                    # Out of descriptors, most likely. That must not end a healthy replica.
                    text = f"cannot accept a connection: {error}"
                    self.log.write_rarely(logging.WARNING, "accept", "accept_failed", text)
                    if not self._lobby.evict():
                        await trio.sleep(0.1)

    def _accept(self, listener: Listener, peer: Peer) -> bool:
        if (connection := listener.accept_nowait()) is None:
            return False
        context = self.settings.credentials.tls
        tls = Tls(context, None) if context else None
        self._links[peer] = link = Link(connection, self.spawn, tls, to_leader=False)
        self._lobby.add(link, empty_seats=self.settings.me.nnodes - len(self._state.seats))
        self.spawn(partial(self._serve, peer, link))
        return True

    async def _serve(self, peer: Peer, link: Link) -> None:
        try:
            request = await admit(link, self.settings.network, self.settings.credentials.secret)
            if isinstance(request, wire.Join):
                await self._watch(peer, link, request)
            else:
                await self._report(link)
        except Refusal as refusal:
            await self._turn_away(link, refusal.message)
        except (LinkLost, ProtocolError, trio.TooSlowError) as error:
            text = f"ignored {link.connection.peer_host}: {str(error) or 'it said too little'}"
            self.log.write_rarely(logging.DEBUG, "stranger", "stranger", text)
        finally:
            link.close()
            self._lobby.discard(link)
            del self._links[peer]

    async def _watch(self, peer: Peer, link: Link, join: wire.Join) -> None:
        """A worker's liveness task, from its handshake to its loss."""
        ours, theirs = self.settings.me.silence_timeout, join.silence_timeout
        lifeline = Lifeline(link, own_timeout=ours, peer_timeout=theirs)
        self._heartbeat.add(peer, lifeline)
        try:
            self._apply(self._state.join(peer, join))
            await lifeline.listen(lambda message: self._apply(self._state.receive(peer, message)))
        except LinkLost as lost:
            self._apply(self._state.lost(peer, lost.reason, lost.detail))
        finally:
            del self.lifelines[peer]
            if not self.lifelines:
                self.changed()

    async def _probe(self, claimant: Peer, holder: Peer) -> None:
        answered = holder in self.lifelines and await self.lifelines[holder].answers_ping()
        self._apply(self._state.probed(claimant, holder, answered))

    async def _turn_away(self, link: Link, refused: wire.Refused) -> None:
        link.send(refused)
        reason = RefusalReason(refused.reason)
        event = Refused(None, link.connection.peer_host, reason, refused.detail)
        self._apply(self._state.turned_away(event))
        with trio.move_on_after(GOODBYE_SECONDS):
            await link.linger()

    async def _report(self, link: Link) -> None:
        with trio.move_on_after(HANDSHAKE_SECONDS):
            async with self._reporting:
                link.send(report_on(self._state, self.lifelines))
                await link.flushed()
            await link.linger()

    # Carrying out decisions

    def tell_leader(self, message: wire.Message) -> None:
        self._apply(self._state.receive(LOCAL, message))

    def _apply(self, effects: list[Effect]) -> None:
        # An `on_event` callback may cause further effects. They wait their turn.
        reentered = bool(self._effects)
        self._effects += effects
        while self._effects and not reentered:
            try:
                self._perform(self._effects[0])
            finally:
                self._effects.popleft()

    def _perform(self, effect: Effect) -> None:
        match effect:
            case Send(peers, message):
                line = encode(message)
                for peer in peers:
                    if peer == LOCAL:
                        self.deliver(message)
                    elif lifeline := self.lifelines.get(peer):
                        lifeline.send(message, line)
            case HangUp(peers):
                for peer in peers:
                    if lifeline := self.lifelines.get(peer):
                        lifeline.hang_up()
            case Probe(claimant, holder):
                self.spawn(partial(self._probe, claimant, holder))
            case Joined(rank):
                self._lobby.discard(self._links[self._state.seats[rank]])
                self.emit(effect)
                if self._state.full:
                    self.changed()
            case _:
                self.emit(effect)

    # Leaving

    async def _say_goodbye(self) -> None:
        self._stop_listening()
        await self.wait_until(lambda: not self.lifelines)

    def _stop_listening(self) -> None:
        if self._listener is not None:
            self._listener.close()
            self._listener = None

    def _close(self) -> None:
        self._stop_listening()
        for link in self._links.values():
            link.close()
