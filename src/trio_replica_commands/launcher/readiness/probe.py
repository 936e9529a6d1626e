"""Repeat a check: first until it passes, and then for as long as it keeps passing.

A first pass proves little by itself. The last job's engine may still hold the port, and answer
for ours while ours loads its model. So a pass counts at once only if Linux shows that this
attempt's own process listens there. That cannot be demanded, since an engine may be in a container
or behind a proxy. To tell those from a leftover, we run the check once before the children start:
a container is not listening yet, and a proxy fails until it has an engine of ours to pass on to.
"""

import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress

import trio

from trio_replica import Replica, printable
from trio_replica.launching import Address

from ...wording import name_nodes
from ..children import Children
from ..placement import CannotStart, Placement
from . import ReadinessOptions
from .checks import Check, CheckFailed, CommandCheck, PortCheck
from .owners import Owners, find_owners
from .tally import GaveUp, Reason

logger = logging.getLogger("trio_replica.run")

_FIRST_PAUSE, _LONGEST_STARTUP_PAUSE = 0.05, 1
# An engine that knows it is broken says so at once. One that is busy answers late or not at all,
# and its late answer may be an error: vLLM and SGLang say 503 when their own 20 s have run out.
_LATE_SECONDS = 1
_LISTENING = "listening"  # A channel, on which a worker says that its ports accept.
_REACH_SECONDS = 30  # for the leader to reach a port that is known to be open

# A function that is called after each check, with what is wrong or with `None`.
Tell = Callable[[Reason | None], None]
FindOwners = Callable[[Address], Awaitable[Owners]]


class Probe:
    def __init__(
        self, check: Check, options: ReadinessOptions, find_owners: FindOwners | None
    ) -> None:
        """Without `find_owners`, every pass counts."""
        self._check = check
        self._options = options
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
        name, options = self._check.name, self._options
        problem = Reason.in_our_words("no answer yet")
        tell(self._named(problem))
        with trio.move_on_at(deadline):
            pause = _FIRST_PAUSE
            while latest := await self._run_check() or await self._doubt_the_pass():
                problem = latest
                tell(self._named(problem))
                await trio.sleep(min(pause, options.probe_interval))
                pause = min(2 * pause, _LONGEST_STARTUP_PAUSE)
            return
        raise GaveUp(f"{name} was not ready within {limit}: {problem.full}")

    async def watch(self, tell: Tell) -> None:
        """Call this after a pass. It ends only by raising `GaveUp`.

        One slow check is only logged. Taking a busy replica out of service would send its
        requests to the others, and make them slow in turn.
        """
        name, options = self._check.name, self._options
        tell(None)
        failures = 0
        while True:
            await trio.sleep(options.probe_interval)
            began = trio.current_time()
            problem = await self._run_check()
            if problem is None:
                failures = 0
                tell(None)
                continue
            failures += 1
            is_last = failures >= options.probe_failures
            was_slow = trio.current_time() >= began + min(_LATE_SECONDS, options.probe_timeout)
            text = f"probe {failures} of {options.probe_failures} failed: {name}: {problem.full}"
            if was_slow and failures == 1 and not is_last:
                logger.warning(f"{text}; it may only be busy, so this node stays ready for now")
                continue
            tell(self._named(problem))
            logger.warning(text)
            if is_last:
                last = problem.full
                raise GaveUp(f"{failures} probes of {name} failed in a row; the last: {last}")

    def _named(self, problem: Reason) -> Reason:
        check = self._check
        return Reason(f"{check.name}: {problem.full}", f"{check.public_name}: {problem.public}")

    async def _run_check(self) -> Reason | None:
        """Return what is wrong, if anything."""
        with trio.move_on_after(self._options.probe_timeout):
            try:
                await self._check.run()
            except CheckFailed as failure:
                # A timeout changes neither, since a server that is slow is still there.
                self._passes_without_us = False
                self._listens_without_us &= self._check.peer is not None
                return failure.reason.map(printable)
            return None
        return Reason.in_our_words(f"no answer within {self._options.probe_timeout:g} s")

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


class NodeChecks:
    """One node's checks in one attempt: the workers' ports first, and then the user's probe.

    Its methods raise `GaveUp` when a check has failed for too long.
    """

    def __init__(
        self,
        options: ReadinessOptions,
        replica: Replica,
        placement: Placement,
        children: Children,
        tell: Tell,
    ) -> None:
        self._options = options
        self._replica = replica
        self._placement = placement
        self._children = children
        self._tell = tell
        self._ports = [
            self._probe_of_our_child(PortCheck(address, is_here=True))
            for address in placement.endpoints_of(replica.rank)
        ]
        self._probe: Probe | None = None
        if options.any_probe and (replica.is_leader or options.probe_on == "all"):
            self._probe = self._probe_of_our_child(self._users_check())
        self.awaits_own_port = bool(self._ports)

    async def before_the_start(self) -> None:
        """Return when this node's children may start."""
        if self._replica.is_leader and self._options.worker_port:
            await self._wait_for_workers()
        self._tell(Reason.in_our_words("checking that no other server answers for its child"))
        for probe in *self._ports, self._probe:
            if probe:
                await probe.look_before_the_start()

    async def after_the_start(self, seconds: float) -> None:
        """`seconds` is the --startup-timeout."""
        deadline, limit = trio.current_time() + seconds, f"--startup-timeout {seconds:g}"
        if self._ports:
            for port in self._ports:
                await port.wait_for_a_pass(self._tell, deadline, limit)
            self.awaits_own_port = False
            with suppress(trio.ClosedResourceError):  # A drain has just finished.
                await self._replica.channel(_LISTENING).send(None, to=0)
        # A port is not checked again. A worker that is serving its leader may accept nobody else.
        if self._probe:
            await self._probe.wait_for_a_pass(self._tell, deadline, limit)
            await self._probe.watch(self._tell)
        self._tell(None)

    async def _wait_for_workers(self) -> None:
        """An engine that cannot reach a worker as it starts may serve without that worker."""
        channel = self._replica.channel(_LISTENING)
        # Each worker limits its own wait, and knows best why its port is shut.
        workers = set(range(1, self._replica.nnodes))
        while workers:
            text = f"its child waits for the --worker-port of {name_nodes(workers)}"
            self._tell(Reason.in_our_words(text))
            workers.discard((await channel.receive()).sender)
        for node in range(1, self._replica.nnodes):
            for address in self._placement.endpoints_of(node):
                probe = Probe(PortCheck(address, is_here=False), self._options, None)
                deadline = trio.current_time() + _REACH_SECONDS
                await probe.wait_for_a_pass(self._tell, deadline, f"{_REACH_SECONDS} s")

    def _users_check(self) -> Check:
        options, placement = self._options, self._placement
        if options.probe is None:
            return CommandCheck(placement.fill(options.any_probe), placement.node_environ())
        from .http_check import HttpCheck  # Only this needs h11.

        url = placement.fill_url(options.probe)
        try:
            return HttpCheck(options, url)
        except ValueError as error:
            raise CannotStart(f"--probe {options.probe} comes to {url}: {error}") from None

    def _probe_of_our_child(self, check: Check) -> Probe:
        """One that does not believe a server which is not ours, unless the user says to."""
        find = None if self._options.probe_any_server else self._find_owners
        return Probe(check, self._options, find)

    async def _find_owners(self, address: Address) -> Owners:
        running = [child for child in self._children.launched() if child.returncode is None]
        pids = [child.pid for child in running if child.pid]
        return await find_owners(address, pids, self._replica.id)
