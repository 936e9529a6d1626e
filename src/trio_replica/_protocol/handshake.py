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
stranger nor a false leader learns its name or its configuration.

Both classes have a `receive` that returns the reply to send. It returns `None` for the message
that the handshake was for: the request, or the answer to it.
"""

import hmac
from collections.abc import Callable
from typing import Literal

from .._events import RefusalReason
from . import messages as wire
from .losses import ProtocolError, Refusal

NONCE_BYTES = 16

Side = Literal["dialler", "leader"]
# Given a number of bytes, returns unguessable text. Like the time, it comes from outside.
RandomHex = Callable[[int], str]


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
    return request.rank if isinstance(request, wire.Join) else None


class DiallerHandshake:
    def __init__(
        self, request: wire.Join | wire.Query, secret: bytes | None, random_hex: RandomHex
    ) -> None:
        self._request = request
        self._secret = secret
        self._expected_proof: wire.Proof | None = None
        # The message that awaits its answer. At first it is the one to open with.
        self.last_sent: wire.Message = request
        if secret is not None:
            self.last_sent = wire.Hello(wire.VERSION, random_hex(NONCE_BYTES), _rank_in(request))

    def receive(self, message: wire.Message) -> wire.Message | None:
        if isinstance(message, wire.Refused):
            raise Refusal(message.reason, message.detail)
        match self.last_sent:
            case wire.Hello() as hello:
                assert self._secret is not None
                if not isinstance(message, wire.Challenge):
                    raise Refusal(RefusalReason.SECRET, "the leader did not ask for the secret")
                self._expected_proof = prove(self._secret, "leader", hello, message)
                self.last_sent = prove(self._secret, "dialler", hello, message)
            case wire.Proof():
                assert self._expected_proof is not None
                if not _matches(message, self._expected_proof):
                    raise Refusal(RefusalReason.SECRET, "the leader does not know the secret")
                self.last_sent = self._request
            case _:
                return None
        return self.last_sent


class LeaderHandshake:
    def __init__(self, secret: bytes | None, random_hex: RandomHex) -> None:
        self._secret = secret
        self._random_hex = random_hex
        self._nonces: tuple[wire.Hello, wire.Challenge] | None = None
        self._proved = False
        self._has_request = False

    def receive(self, message: wire.Message) -> wire.Message | None:
        if self._has_request:
            raise ProtocolError(f"a {wire.tag(message)!r} before its request was answered")
        is_request = isinstance(message, wire.Join | wire.Query)
        if self._secret is None:
            if isinstance(message, wire.Hello):
                raise Refusal(RefusalReason.SECRET, "the worker has a secret and the leader none")
        elif self._nonces is None:
            if isinstance(message, wire.Hello):
                challenge = wire.Challenge(wire.VERSION, self._random_hex(NONCE_BYTES))
                self._nonces = (message, challenge)
                return challenge
            if is_request:
                raise Refusal(RefusalReason.SECRET, "the leader has a secret and the worker none")
        elif not self._proved:
            if not _matches(message, prove(self._secret, "dialler", *self._nonces)):
                raise Refusal(RefusalReason.SECRET, "the worker's secret is not the leader's")
            self._proved = True
            return prove(self._secret, "leader", *self._nonces)
        elif _rank_in(message) != self._nonces[0].rank:
            raise Refusal(RefusalReason.SECRET, "the secret was proved for another rank")
        if not is_request:
            raise ProtocolError(f"an unexpected {wire.tag(message)!r} in the handshake")
        self._has_request = True
        return None
