"""How many restarts are left, as every rank must count them.

A rank that gave up while the others went on would leave them waiting for their whole timeout.
Counting its own failures is not enough, since a node that replaces a lost one has seen none. But
the ranks already agree on `replica.attempt`. So all that a newcomer needs to learn is the attempt
at which the budget was last full, and any survivor can tell it.
"""

from .._core.replica import Replica

# In `config`, so that a rank with another budget is refused.
MAX_RESTARTS_KEY = "trio_replica.max_restarts"

_FIRST_PAUSE_SECONDS = 0.1
_LONGEST_PAUSE_SECONDS = 5.0


class Budget:
    def __init__(self, max_restarts: int) -> None:
        self.max_restarts = max_restarts
        self.spent = 0
        self._full_at: int | None = None  # `None` until this rank has learnt it.

    @property
    def is_spent(self) -> bool:
        return self.spent >= self.max_restarts

    async def agree(self, replica: Replica) -> None:
        """Learn the count from the other ranks, at the start of an attempt.

        If a loss cuts this short, a newcomer goes on with its own count. That may be too low,
        which is the safer mistake: it comes back, and learns the count at the next attempt.
        """
        said = await replica.all_gather(self._full_at) if replica.attempt else []
        known = [at for at in said if isinstance(at, int) and 0 <= at <= replica.attempt]
        self._full_at = max(known, default=replica.attempt)
        self.spent = replica.attempt - self._full_at

    def restore(self, attempt: int) -> None:
        self._full_at, self.spent = attempt, 0

    def excuse(self) -> float:
        """Restart for free, and return the seconds to pause first."""
        if self._full_at is not None:
            self._full_at += 1
        return _FIRST_PAUSE_SECONDS

    def spend(self) -> float:
        """Take one restart, and return the seconds to pause before it."""
        pause = _FIRST_PAUSE_SECONDS * 2.0 ** min(self.spent, 10)
        self.spent += 1
        return min(pause, _LONGEST_PAUSE_SECONDS)
