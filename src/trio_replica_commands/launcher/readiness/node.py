"""One node's checks in one attempt: the workers' ports first, and then the user's probe."""

from contextlib import suppress

import trio

from trio_replica import Replica
from trio_replica.launching import Address
from trio_replica_commands.wording import name_nodes

from ..children import Children
from ..job import CannotStart, HttpProbe, Job
from ..placement import Placement
from .check import Check
from .command_check import CommandCheck
from .owners import Owners, find_owners
from .port_check import PortCheck
from .probe import Probe, Tell
from .reason import Reason

_LISTENING = "listening"  # A channel, on which a worker says that its ports accept.
_REACH_SECONDS = 30  # for the leader to reach a port that is known to be open


class NodeChecks:
    """Its methods raise `GaveUp` when a check has failed for too long."""

    def __init__(
        self, job: Job, replica: Replica, placement: Placement, children: Children, tell: Tell
    ) -> None:
        self._job = job
        self._replica = replica
        self._placement = placement
        self._children = children
        self._tell = tell
        self._ports = [
            self._probe_of_our_child(PortCheck(address, is_here=True))
            for address in placement.endpoints_of(replica.rank)
        ]
        self._probe: Probe | None = None
        if job.probe is not None and (replica.is_leader or job.probe_on_workers):
            self._probe = self._probe_of_our_child(self._users_check())
        self.awaits_own_port = bool(self._ports)

    async def before_the_start(self) -> None:
        """Return when this node's children may start."""
        if self._replica.is_leader and self._job.worker_port:
            await self._wait_for_workers()
        self._tell(Reason.in_our_words("checking that no other server answers for its child"))
        for probe in *self._ports, self._probe:
            if probe:
                await probe.look_before_the_start()

    async def after_the_start(self) -> None:
        seconds = self._job.probe_timing.startup_timeout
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
        timing, channel = self._job.probe_timing, self._replica.channel(_LISTENING)
        # Each worker limits its own wait, and knows best why its port is shut.
        workers = set(range(1, self._replica.nnodes))
        while workers:
            text = f"its child waits for the --worker-port of {name_nodes(workers)}"
            self._tell(Reason.in_our_words(text))
            workers.discard((await channel.receive()).sender)
        for node in range(1, self._replica.nnodes):
            for address in self._placement.endpoints_of(node):
                probe = Probe(PortCheck(address, is_here=False), timing, None)
                deadline = trio.current_time() + _REACH_SECONDS
                await probe.wait_for_a_pass(self._tell, deadline, f"{_REACH_SECONDS} s")

    def _users_check(self) -> Check:
        job, placement = self._job, self._placement
        if isinstance(job.probe, HttpProbe):
            from .http_check import HttpCheck  # Only this needs h11.

            url = placement.fill_url(job.probe.url)
            try:
                return HttpCheck(job.probe, url)
            except ValueError as error:
                raise CannotStart(f"--probe {job.probe.url} comes to {url}: {error}") from None
        assert job.probe is not None
        return CommandCheck(placement.fill(job.probe), placement.node_environ(job))

    def _probe_of_our_child(self, check: Check) -> Probe:
        """One that does not believe a server which is not ours, unless the user says to."""
        find = None if self._job.probe_any_server else self._find_owners
        return Probe(check, self._job.probe_timing, find)

    async def _find_owners(self, address: Address) -> Owners:
        running = [child for child in self._children.launched() if child.returncode is None]
        pids = [child.pid for child in running if child.pid]
        return await find_owners(address, pids, self._replica.id)
