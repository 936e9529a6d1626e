"""Showing that one knows the secret, without sending it."""

import hmac
from typing import Literal

from .messages import VERSION, Challenge, Hello, Message, Proof

NONCE_BYTES = 16

Side = Literal["dialler", "leader"]


def prove(secret: bytes, side: Side, hello: Hello, challenge: Challenge) -> Proof:
    """The nonces defeat replay, the side reflection, and the claim a change of rank."""
    claim = "observer" if hello.rank is None else hello.rank
    text = f"trio-replica {VERSION} {side} {claim} {hello.nonce} {challenge.nonce}"
    return Proof(hmac.digest(secret, text.encode(), "sha256").hex())


def proves(message: Message, secret: bytes, side: Side, hello: Hello, challenge: Challenge) -> bool:
    expected = prove(secret, side, hello, challenge)
    return isinstance(message, Proof) and hmac.compare_digest(message.mac, expected.mac)
