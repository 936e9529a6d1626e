"""Announcing that this rank will be silent: what lies behind `allow_silence`.

Some work blocks the event loop for minutes, such as loading a model. A silence timeout long
enough for that would be too long for everything else. So a rank that is about to block sends
`hush`, and its peer excuses it for that long.

Its death must still be noticed meanwhile. If its process dies, its kernel closes the connection
as always. If its host dies, the peer's kernel can tell, because a blocked process's kernel still
answers TCP keepalives. But a receive buffer that stays full is reported in the same way as a dead
host. So an excused rank must be sent very little:

- Users' values are held back from it, beyond the little that it has room for. See `pacing.py`.
- While bulk that was sent may still be unread, its host is not watched.
- The `hush` messages to it are limited in number, as beats are. See `hush.py`.

For the same reason, a rank does not begin to block until the peer has answered the `ping` behind
its `hush`. Otherwise bulk could already be on its way.
"""

import math

from .._core.link import Link
from .._core.member import Member
from .pacing import pacer_of


class Silence:
    def __init__(self) -> None:
        self._ends: list[float] = []  # When each open `allow_silence` runs out.

    def begin(self, member: Member, until: float, now: float) -> None:
        self._ends.append(until)
        for link in member.links.values():
            self._announce(member, link, now)

    def end(self, member: Member, until: float, now: float) -> None:
        self._ends.remove(until)
        for link in member.links.values():
            self._announce(member, link, now)

    def tell_newcomer(self, member: Member, link: Link, now: float) -> None:
        if self._ends:
            self._announce(member, link, now)

    def _announce(self, member: Member, link: Link, now: float) -> None:
        if link.hung_up:
            return
        until, pacer = max(self._ends, default=-math.inf), pacer_of(member, link)
        pacer.due_before_silence = len(pacer.waiting)
        if until > now:  # Whatever is kept back now would stay unsent while we block.
            link.resume_sending(now)
        pacer.hushes.announce(link, until, now)

    def peer_is_ready(self, member: Member, link: Link) -> bool:
        """Whether the peer knows that we will block, and has what we had for it."""
        # A frozen spare must delay nothing. One that misses the announcement only dials again.
        has_no_seat = member.me.rank == 0 and link.rank is None
        if link.hung_up or has_no_seat:
            return True
        pacer = pacer_of(member, link)
        all_sent = not pacer.due_before_silence or link.excused_until is not None
        return pacer.hushes.peer_knows(link) and all_sent
