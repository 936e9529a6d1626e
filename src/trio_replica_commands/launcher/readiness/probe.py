"""Repeat a check: first until it passes, and then for as long as it keeps passing.

A first pass proves little by itself. The last job's engine may still hold the port, and answer
for ours while ours loads its model. So a pass counts at once only if Linux shows that this
attempt's own process listens there. That cannot be demanded, since an engine may be in a container
or behind a proxy. To tell those from a leftover, we run the check once before the children start:
a container is not listening yet, and a proxy fails until it has an engine of ours to pass on to.
"""

import logging
from collections.abc import Awaitable, Callable

import trio

from trio_replica import printable
from trio_replica.launching import Address

from ..job import ProbeTiming
from .check import Check, CheckFailed, GaveUp
from .owners import Owners
from .reason import Reason

logger = logging.getLogger("trio_replica.run")

_FIRST_PAUSE, _LONGEST_STARTUP_PAUSE = 0.05, 1

# A function that is called after each check, with what is wrong or with `None`.
Tell = Callable[[Reason | None], None]
FindOwners = Callable[[Address], Awaitable[Owners]]


class Probe:
    def __init__(self, check: Check, timing: ProbeTiming, find_owners: FindOwners | None) -> None:
        """Without `find_owners`, every pass counts."""
        self._check = check
        self._timing = timing
        self._find_owners = find_owners
        # What we saw before the start, for as long as no later check has shown otherwise.
        self._passes_without_us = False
        self._listens_without_us = False

    async def look_before_the_start(self) -> None:
        if self._find_owners:
            self._passes_without_us = self._listens_without_us = True
            if await self._run_check() and self._check.peer is None:
                self._passes_without_us = self._listens_without_us = False

    async def wait_for_a_pass(self, tell: Tell, deadline: float, limit: str) -> None:
        """`limit` names the deadline in the message."""
        name, timing = self._check.name, self._timing
        problem = Reason.in_our_words("no answer yet")
        tell(self._named(problem))
        with trio.move_on_at(deadline):
            pause = _FIRST_PAUSE
            while latest := await self._run_check() or await self._doubt_the_pass():
                problem = latest
                tell(self._named(problem))
                await trio.sleep(min(pause, timing.interval))
                pause = min(2 * pause, _LONGEST_STARTUP_PAUSE)
            return
        raise GaveUp(f"{name} was not ready within {limit}: {problem.full}")

    async def watch(self, tell: Tell) -> None:
        """Call this after a pass. It ends only by raising `GaveUp`."""
        name, timing = self._check.name, self._timing
        tell(None)
        failures = 0
        while True:
            await trio.sleep(timing.interval)
            problem = await self._run_check()
            if problem is None:
                failures = 0
                tell(None)
                continue
            failures += 1
            tell(self._named(problem))
            logger.warning(f"probe {failures} of {timing.failures} failed: {name}: {problem.full}")
            if failures >= timing.failures:
                last = problem.full
                raise GaveUp(f"{failures} probes of {name} failed in a row; the last: {last}")

    def _named(self, problem: Reason) -> Reason:
        check = self._check
        return Reason(f"{check.name}: {problem.full}", f"{check.public_name}: {problem.public}")

    async def _run_check(self) -> Reason | None:
        """Return what is wrong, if anything."""
        with trio.move_on_after(self._timing.timeout):
            try:
                await self._check.run()
            except CheckFailed as failure:
                # A timeout changes neither, since a server that is slow is still there.
                self._passes_without_us = False
                self._listens_without_us &= self._check.peer is not None
                return failure.reason.map(printable)
            return None
        return Reason.in_our_words(f"no answer within {self._timing.timeout:g} s")

    async def _doubt_the_pass(self) -> Reason | None:
        """Return why the answer may not have been our engine's, if there is a reason."""
        peer, find_owners = self._check.peer, self._find_owners
        owners = await find_owners(peer) if peer and find_owners else Owners()
        outsider = printable(owners.outsider or "")
        # A process chooses its own name, so the health port shows only its pid.
        unnamed = f"a process (pid {owners.outsider_pid})" if owners.outsider_pid else "a server"
        suspect = Reason(outsider or "a server", unnamed)
        advice = "stop it or use another port, or give --probe-any-server to believe it"
        if owners.has_ours and not outsider:
            return None
        if owners.has_ours:
            # With SO_REUSEPORT, which vLLM sets, both listen and either may get a request.
            return suspect.map(lambda who: f"{who} listens at that port too; {advice}")
        if owners.is_another_attempts:
            doubt = "which another launcher started"
            return suspect.map(lambda who: f"the answer is from {who}, {doubt}; {advice}")
        if self._passes_without_us and peer is None:
            return Reason.in_our_words(
                "it passed before our child had started, and has not failed since; remove any "
                "state of an earlier attempt's with --before-attempt, or give --probe-any-server"
            )
        is_no_proxy = self._listens_without_us and outsider and not owners.ours_listen_elsewhere
        if self._passes_without_us or is_no_proxy:
            doubt = "which was there before our child started"
            return suspect.map(lambda who: f"the answer is from {who}, {doubt}; {advice}")
        if outsider:
            text = f"{self._check.name} is answered by {outsider}, which is not our child"
            logger.warning(f"{text}; taking it for the engine's container or proxy")
        return None
