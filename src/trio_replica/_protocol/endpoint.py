"""All of one rank's rules behind one interface, which is the same for the leader and a worker.

Whoever drives an endpoint has only three duties:

1. Tell it what the network did, with `connected` and `received`, and what the block did, by
   passing what a method of `member` returns through `route`.
2. When `deadline` has come, read from the peers that are `due`, and then call `tick`.
3. Perform the effects that any of those calls returns, in order.

The driver decides nothing. So `Session`, which drives an endpoint with trio, and the exhaustive
search, which drives one by hand, run the very same rules.
"""

import abc
import math
from collections.abc import Iterable, Mapping

from . import messages as wire
from .effects import Effect, MemberEffect, Peer
from .handshake import RandomHex
from .link import Link
from .losses import PeerLost
from .member import MemberState


class Endpoint(abc.ABC):
    def __init__(self, me: wire.Join, secret: bytes | None, random_hex: RandomHex) -> None:
        self.me = me
        self.member = MemberState(me)
        # IP addresses, once assembled: ours for the other ranks, and the leader's for us.
        self.address = self.leader_host = ""
        self._secret = secret
        self._random_hex = random_hex
        self._silences: list[float] = []  # When each open `allow_silence` runs out.

    # The network

    @property
    @abc.abstractmethod
    def links(self) -> Mapping[Peer, Link]:
        """Every connection that is open."""

    @abc.abstractmethod
    def connected(self, peer: Peer, host: str, local_host: str, now: float) -> list[Effect]:
        """A connection was accepted, or a dial succeeded. The hosts are its ends' IP addresses."""

    @abc.abstractmethod
    def received(
        self, peer: Peer, data: bytes | None, loss: PeerLost | None, now: float
    ) -> list[Effect]:
        """`data` has arrived, and right behind it the connection failed with `loss`.

        Either may be `None`. Empty `data` means that bytes came which TLS cannot decrypt yet.
        """

    # Time

    @property
    @abc.abstractmethod
    def deadline(self) -> float:
        """Nothing is due before this. Any other call may bring it forward."""

    @abc.abstractmethod
    def due(self, now: float) -> list[Peer]:
        """The peers to read from before `tick` judges them or writes to them."""

    @abc.abstractmethod
    def tick(self, now: float, unsent: Mapping[Peer, int]) -> list[Effect]:
        """`unsent` has, for each peer that was due, how many bytes have yet to reach it."""

    # The block

    @abc.abstractmethod
    def route(self, effects: Iterable[MemberEffect], now: float) -> list[Effect]:
        """Pass on to the leader what our member tells it, and return all that follows."""

    @property
    @abc.abstractmethod
    def ready(self) -> bool:
        """Whether everybody is there, so that `enter` may be called."""

    @abc.abstractmethod
    def enter(self, now: float) -> list[Effect]:
        """The body is about to run."""

    @property
    @abc.abstractmethod
    def has_room(self) -> bool:
        """Whether the way to the leader has room for a message on a channel."""

    @property
    @abc.abstractmethod
    def still_delivering(self) -> bool:
        """Whether this rank is done, but has yet to write some messages that were sent in time."""

    @abc.abstractmethod
    def say_goodbye(self, now: float) -> list[Effect]:
        """The body is over, and the member has said why. From now on, `links` only empties."""

    @property
    @abc.abstractmethod
    def goodbye_may_be_long(self) -> bool:
        """Whether the goodbye may have to wait out a silence. Only then may it be cancelled."""

    @abc.abstractmethod
    def close(self, now: float) -> list[Effect]:
        """The block is over, even if the goodbye is not."""

    def begin_silence(self, until: float, now: float) -> list[Effect]:
        self._silences.append(until)
        return self._announce_silence(now)

    def end_silence(self, until: float, now: float) -> list[Effect]:
        self._silences.remove(until)
        return self._announce_silence(now)

    def ready_for_silence(self, peer: Peer) -> bool:
        link = self.links.get(peer)
        return link is None or link.ready_for_silence

    def _announce_silence(self, now: float) -> list[Effect]:
        until = self._silent_until
        return [
            effect for link in self.links.values() for effect in link.announce_silence(until, now)
        ]

    @property
    def _silent_until(self) -> float:
        return max(self._silences, default=-math.inf)
