"""The ways in which one rank can be told to go wrong."""

import logging
import math
import os
import threading
from dataclasses import dataclass
from pathlib import Path

import trio

logger = logging.getLogger("trio_replica.engine")


@dataclass(frozen=True)
class Faults:
    rank: int
    never_join: bool = False
    crash_after: float = math.inf
    crash_after_requests: float = math.inf
    crash_code: int = 1
    freeze_after: float = math.inf
    freeze_after_requests: float = math.inf
    hang_on_loss: bool = False
    once: Path | None = None  # a directory that remembers which faults have fired

    def keeps_from_joining(self) -> bool:
        return self.never_join and self._fires("never-join")

    def hangs(self) -> bool:
        return self.hang_on_loss and self._fires("hang-on-loss")

    async def fire_on_time(self) -> None:
        began = trio.current_time()
        timed = [(self.crash_after, self._crash), (self.freeze_after, self._freeze)]
        for seconds, fire in sorted(timed, key=lambda pair: pair[0]):
            await trio.sleep_until(began + seconds)
            fire()

    def fire_on_requests(self, before: int, now: int) -> None:
        """The number of requests answered has gone from `before` to `now`."""
        if before < self.crash_after_requests <= now:
            self._crash()
        if before < self.freeze_after_requests <= now:
            self._freeze()

    # Neither signals itself: a container's first process is immune to its own SIGKILL and SIGSTOP.

    def _crash(self) -> None:
        if self._fires("crash"):
            os._exit(self.crash_code)

    def _freeze(self) -> None:
        if self._fires("freeze"):
            threading.Event().wait()  # blocks the event loop: no heartbeat, HTTP or SIGTERM

    def _fires(self, fault: str) -> bool:
        if self.once is not None:
            marker = self.once / f"rank-{self.rank}-{fault}"
            try:
                marker.touch(exist_ok=False)
            except FileExistsError:
                logger.info(f"rank {self.rank}: the simulated {fault} has fired before")
                return False
        logger.warning(f"rank {self.rank}: simulated {fault}", extra={"fault": fault})
        return True
