"""The handshake, from both ends: what comes before a dialler's request is taken seriously.

Anything can dial a port: a health probe, another job, or somebody who wants to end this one.
So a connection counts for nothing until it has sent a request, which is `join` from a worker or
`query` from an observer. Without a secret, the request is the whole handshake. With one, each
side first proves that it knows the secret:

    dialler                          leader
       hello (a nonce, the rank)  ->
                                  <-  challenge (a nonce)
       proof                      ->
                                  <-  proof
       join or query              ->

The dialler proves itself first. If the leader did, anyone who reached the port would get a proof
to test guesses against. And nothing about the replica is said before both proofs, so neither a
stranger nor a false leader learns its name or its configuration. Until then the leader
tells only its version, that a secret is needed, and what is malformed in the dialler's own line.

The leader waits 5 s for the first line, and `silence_timeout`, but at least 5 s, for each later
one. A wait starts again while TLS or a long line is arriving, so the whole handshake has a limit
too: the first wait, plus four of the later ones.
"""

import hmac
import math
from typing import Literal

import trio

from .._config.settings import Credentials
from .._core.link import Goodbye, Progress
from .._events import RefusalReason
from .._net.seam import Network
from .._net.transport import Transport
from .._wire import messages as wire
from .._wire.codec import LineBuffer, decode_handshake, encode
from .._wire.limits import MAX_HANDSHAKE_LINE, PROGRESS_BYTES
from .._wire.losses import PeerLost, ProtocolError, Refusal, Silent

NONCE_BYTES = 16
_ROUND_TRIPS = 4  # After the first line: two for TLS, and two for the secret.

Side = Literal["dialler", "leader"]
Request = wire.Join | wire.CallOff | wire.Query


class TooSlow(Silent):
    """The peer is connected, but has not said its next line in time."""


class Conversation:
    """A connection before the core has it: one whole message at a time, each with a deadline.

    The peer has `first` seconds for its first line, and `later` for each that follows. A line that
    is coming in slowly renews that, but only up to a limit.
    """

    def __init__(
        self, transport: Transport, side: Side, first: float = math.inf, later: float = math.inf
    ) -> None:
        self.transport = transport
        self.lines = LineBuffer(MAX_HANDSHAKE_LINE)
        self.loss: PeerLost | None = None  # How the stream ended, behind what is in `lines`.
        self.deadline = trio.current_time() + first
        self._side = side
        self._later = later
        self._latest = self.deadline + _ROUND_TRIPS * later

    def send(self, message: wire.Message) -> None:
        self.transport.send(encode(message))

    def reply(self, message: wire.Message) -> None:
        self.send(message)
        self._renew()

    def _renew(self) -> None:
        self.deadline = min(trio.current_time() + self._later, self._latest)

    async def receive(self) -> wire.Message:
        """Raises `PeerLost`."""
        # Read before looking at the clock, since it may be we who were slow.
        while (line := self.lines.next_line() or self._read_a_line()) is None:
            if self.loss is not None:
                raise self.loss
            if trio.current_time() >= self.deadline:
                raise TooSlow("it said too little")
            with trio.move_on_at(self.deadline):
                await self.transport.wait_readable()
        return decode_handshake(line, from_leader=self._side == "dialler")

    def _read_a_line(self) -> bytearray | None:
        if self.loss is None:
            data, self.loss = self.transport.receive(check_for_eof=True)
            if data is not None:
                self.lines.feed(data)
                if not data or len(self.lines.data) > PROGRESS_BYTES:  # TLS, or a long line.
                    self._renew()
        return self.lines.next_line()

    def hand_over(self) -> None:
        """Leave whatever came behind the last message for the next reader of the transport."""
        self.transport.put_back(bytes(self.lines.data), self.loss)

    async def say_goodbye(self, patience: float, longest: float) -> None:
        """Hang up, and wait for the peer to, so that our last line is not lost. See `Goodbye`."""
        transport = self.transport
        transport.send_eof()
        goodbye = Goodbye(trio.current_time() + patience, longest, Progress())
        while self.loss is None and not goodbye.is_overdue(transport.unsent(), trio.current_time()):
            with trio.move_on_at(goodbye.deadline):
                await transport.wait_readable()
            _, self.loss = transport.receive(check_for_eof=True)


async def make_request(
    leader: Conversation, request: Request, credentials: Credentials, network: Network
) -> wire.Message:
    """The dialler's side. Returns the leader's answer. Raises `Refusal` or another `PeerLost`."""

    async def answer() -> wire.Message:
        message = await leader.receive()
        if isinstance(message, wire.Refused):
            raise Refusal(message.reason, message.detail, message.cause)
        return message

    secret = credentials.secret
    if secret is not None:
        hello = wire.Hello(wire.VERSION, network.random_hex(NONCE_BYTES), _rank_in(request))
        leader.send(hello)
        challenge = await answer()
        if not isinstance(challenge, wire.Challenge):
            raise Refusal(RefusalReason.SECRET, "the leader did not ask for the secret")
        leader.reply(prove(secret, "dialler", hello, challenge))
        if not _matches(await answer(), prove(secret, "leader", hello, challenge)):
            raise Refusal(RefusalReason.SECRET, "the leader does not know the secret")
    leader.reply(request)
    return await answer()


async def take_request(dialler: Conversation, secret: bytes | None, network: Network) -> Request:
    """The leader's side. Raises `Refusal` or another `PeerLost`."""
    message = await dialler.receive()
    if secret is None:
        if isinstance(message, wire.Hello):
            raise Refusal(RefusalReason.SECRET, "the worker has a secret and the leader none")
    elif isinstance(message, wire.Hello):
        hello, challenge = message, wire.Challenge(wire.VERSION, network.random_hex(NONCE_BYTES))
        dialler.reply(challenge)
        if not _matches(await dialler.receive(), prove(secret, "dialler", hello, challenge)):
            raise Refusal(RefusalReason.SECRET, "the worker's secret is not the leader's")
        dialler.reply(prove(secret, "leader", hello, challenge))
        message = await dialler.receive()
        if _rank_in(message) != hello.rank:
            raise Refusal(RefusalReason.SECRET, "the secret was proved for another rank")
    elif isinstance(message, Request):
        raise Refusal(RefusalReason.SECRET, "the leader has a secret and the worker none")
    if not isinstance(message, Request):
        raise ProtocolError(f"an unexpected {wire.tag(message)!r} in the handshake")
    return message


def prove(secret: bytes, side: Side, hello: wire.Hello, challenge: wire.Challenge) -> wire.Proof:
    """Show that `side` knows the secret, without sending it.

    The nonces make an old proof worthless. The side keeps a proof from being sent back to its
    author, and the claim keeps it from being used for another rank.
    """
    claim = "observer" if hello.rank is None else hello.rank
    text = f"trio-replica {wire.VERSION} {side} {claim} {hello.nonce} {challenge.nonce}"
    return wire.Proof(hmac.digest(secret, text.encode(), "sha256").hex())


def _matches(message: wire.Message, expected: wire.Proof) -> bool:
    return isinstance(message, wire.Proof) and hmac.compare_digest(message.mac, expected.mac)


def _rank_in(request: wire.Message) -> int | None:
    return request.rank if isinstance(request, wire.Join | wire.CallOff) else None
