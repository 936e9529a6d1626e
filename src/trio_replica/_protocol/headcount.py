"""Making sure that the seated workers are still there, before a slow leader assembles.

While the leader is stalled, workers tire of waiting and hang up. If it woke and assembled the
replica with them, their hang-ups would end it at once. So once all seats are taken, a leader that
has stalled pings every worker, and assembles only when they have answered.
"""

from collections.abc import Mapping

from .effects import Effect, Peer
from .leader import LeaderState
from .link import Link, SentPing

# Without a limit, a leader that keeps stalling would keep pinging and never assemble.
_MOST_ROUNDS = 2


class Headcount:
    def __init__(self, timeout: float) -> None:
        self.leader_was_stalled = False
        self.rounds = 0
        self.deadline = 0.0
        self.unanswered: list[SentPing] = []
        self._timeout = timeout

    def reset(self) -> None:
        """A seat is empty, so there is nothing to count yet."""
        self.rounds, self.deadline, self.unanswered = 0, 0.0, []

    def advance(self, state: LeaderState, links: Mapping[Peer, Link], now: float) -> list[Effect]:
        """All seats are taken. Start a round if one is due, and tick off the answers."""
        effects: list[Effect] = []
        if self.leader_was_stalled and self.rounds < _MOST_ROUNDS:
            self.rounds, self.deadline = self.rounds + 1, now + self._timeout
            self.unanswered = [links[peer].ping(now, effects) for peer in state.connected()]
        self.leader_was_stalled = False
        if now >= self.deadline:  # A worker's beats are then accepted in place of its pong.
            self.unanswered.clear()
        while self.unanswered:
            ping = self.unanswered[-1]
            if ping.is_awaited(links) and state.would_start(ping.peer):  # Never wait for a spare.
                break
            self.unanswered.pop()
        return effects
