"""The handshake, from both ends.

With a secret, each side proves itself before anything is said about the replica. The dialler
goes first, so that reaching the port yields nothing to guess the secret from.
"""

import trio

from .._config.settings import Credentials
from .._events import RefusalReason
from .._net.seam import Network
from .._net.tls import Tls
from .._protocol import messages as wire
from .._protocol.codec import ProtocolError, Refusal, decode_handshake
from .._protocol.proof import NONCE_BYTES, prove, proves
from .._util.address import Address
from .link import Link, Spawn

HANDSHAKE_SECONDS = 5.0


async def _receive(link: Link, deadline: float) -> wire.Message:
    message = decode_handshake(await link.receive_line(deadline), from_leader=link.to_leader)
    if link.to_leader and isinstance(message, wire.Refused):
        raise Refusal(message.reason, message.detail)
    return message


async def dial(network: Network, leader: Address, credentials: Credentials, spawn: Spawn) -> Link:
    host = leader.host or "127.0.0.1"
    tls = Tls(credentials.tls, host) if credentials.tls else None
    return Link(await network.dial(host, leader.port), spawn, tls, to_leader=True)


async def introduce(
    link: Link,
    network: Network,
    secret: bytes | None,
    request: wire.Join | wire.Query,
    deadline: float,
) -> wire.Message:
    """Make `request` of the leader, and return its answer."""
    if secret is not None:
        rank = request.rank if isinstance(request, wire.Join) else None
        hello = wire.Hello(wire.VERSION, network.random_hex(NONCE_BYTES), rank)
        link.send(hello)
        challenge = await _receive(link, deadline)
        if not isinstance(challenge, wire.Challenge):
            raise Refusal(RefusalReason.SECRET, "the leader did not ask for the secret")
        link.send(prove(secret, "dialler", hello, challenge))
        if not proves(await _receive(link, deadline), secret, "leader", hello, challenge):
            raise Refusal(RefusalReason.SECRET, "the leader does not know the secret")
    link.send(request)
    return await _receive(link, deadline)


async def admit(link: Link, network: Network, secret: bytes | None) -> wire.Join | wire.Query:
    """Return the request of whoever dialled."""
    deadline = trio.current_time() + HANDSHAKE_SECONDS
    request = await _receive(link, deadline)
    if isinstance(hello := request, wire.Hello):
        if secret is None:
            raise Refusal(RefusalReason.SECRET, "the worker has a secret and the leader none")
        challenge = wire.Challenge(wire.VERSION, network.random_hex(NONCE_BYTES))
        link.send(challenge)
        if not proves(await _receive(link, deadline), secret, "dialler", hello, challenge):
            raise Refusal(RefusalReason.SECRET, "the worker's secret is not the leader's")
        link.send(prove(secret, "leader", hello, challenge))
        request = await _receive(link, deadline)
        if (request.rank if isinstance(request, wire.Join) else None) != hello.rank:
            raise Refusal(RefusalReason.SECRET, "the secret was proved for another rank")
    elif secret is not None and isinstance(request, wire.Join | wire.Query):
        raise Refusal(RefusalReason.SECRET, "the leader has a secret and the worker none")
    if not isinstance(request, wire.Join | wire.Query):
        raise ProtocolError(f"an unexpected {wire.tag(request)!r} in the handshake")
    return request
