"""Where each child stands in the job, and the command line and variables that tell it so."""

import ipaddress
import itertools
import logging
import os
import re
import shutil
import socket
import time
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Annotated

import msgspec

from trio_replica import Replica
from trio_replica._util.address import DEFAULT_PORT
from trio_replica.launching import Address, is_loopback
from trio_replica_commands.plumbing import MAX_PORT, quoted

from .interface import interface_variables
from .job import CannotStart, HttpProbe, Job

logger = logging.getLogger("trio_replica.run")

# With a `$` before it, a name in braces is a shell's variable and no placeholder.
_ADDRESSES = "node_addr|node_addrs|worker_endpoints"  # These need the list of members.
_AN_ADDRESS = re.compile(rf"(?<!\$)\{{(?:{_ADDRESSES})\}}")
PLACEHOLDER = re.compile(
    rf"(?<!\$)\{{(?:node_rank|nnodes|master_addr|master_port|master_endpoint|{_ADDRESSES})\}}"
)
SECRET_VARIABLES = ("TRIO_REPLICA_SECRET", "TRIO_REPLICA_NO_SECRET")
MAX_NPROC = 1024
USUAL_MASTER_PORT = 29500

_LOCAL_RANK = re.compile(r"(?<!\$)\$(?:\{local_rank\}|local_rank\b)")
_SETS_LOCAL_RANK = re.compile(
    r"(?:^|[\s;&|(])(?:local_rank=(?!\$\{?local_rank)|(?:for|read) local_rank\b)"
)

_Byte = Annotated[int, msgspec.Meta(ge=0, le=255)]
_Port = Annotated[int, msgspec.Meta(ge=1, le=MAX_PORT)]


class _Offer(msgspec.Struct, array_like=True):
    """What a node tells the others. Only numbers, so that no peer's text reaches a command."""

    nproc: Annotated[int, msgspec.Meta(ge=1, le=MAX_NPROC)]
    ports: tuple[_Port, _Port] | None  # the leader's: MASTER_PORT, and the children's rendezvous
    run_started: Annotated[int, msgspec.Meta(ge=0, le=2**53)] = 2**53
    local_addr: tuple[_Byte, ...] | None = None  # the leader's --local-addr, byte by byte
    checks: bool = False  # whether it has a --before-attempt command
    # The leader's, under TLS alone: a secret for the children, who have no certificates.
    secret: Annotated[int, msgspec.Meta(ge=0)] | None = None


@dataclass(frozen=True, kw_only=True)
class Placement:
    node_rank: int
    nnodes: int
    first_rank: int
    world_size: int
    ranks_by_node: tuple[range, ...]
    master_addr: str
    master_port: int
    inner_addr: str  # for children that call `open_replica()`
    interfaces: dict[str, str]  # Variables that keep the children's traffic off loopback.
    name: str
    replica_id: str
    attempt: int
    restarts_spent: int
    run_started: int  # Microseconds since 1970. It is the same on all nodes, in all attempts.
    any_node_checks: bool  # with --before-attempt
    addresses: tuple[str, ...] = ()  # Each node's. They are fetched only if the job uses them.
    worker_port: str | None = None
    leaders_secret: str | None = field(default=None, repr=False)

    def fill(self, text: str) -> str:
        return PLACEHOLDER.sub(lambda match: str(getattr(self, match[0][1:-1])), text)

    def fill_url(self, url: str) -> str:
        """An IPv6 address needs brackets there."""
        host = re.search(r"(?<=://)\{(master|node)_addr\}", url)
        if host and ":" in self.fill(host[0]):
            url = url.replace(host[0], f"[{host[0]}]", 1)
        return self.fill(url)

    @property
    def master_endpoint(self) -> str:
        return str(Address(self.master_addr, self.master_port))

    @property
    def node_addr(self) -> str:
        return self.addresses[self.node_rank]

    @property
    def node_addrs(self) -> str:
        return ",".join(self.addresses)

    @property
    def worker_endpoints(self) -> str:
        return ",".join(str(at) for node in range(self.nnodes) for at in self.endpoints_of(node))

    def endpoints_of(self, node: int) -> list[Address]:
        """Where a worker's children are to listen. They may share a port, or have one each."""
        if node == 0 or self.worker_port is None:
            return []
        text = replace(self, node_rank=node).fill(self.worker_port)
        ports = [_fill_local_rank(text, n) for n in range(len(self.ranks_by_node[node]))]
        try:
            return [Address(self.addresses[node], _parse_port(p)) for p in dict.fromkeys(ports)]
        except ValueError as error:
            raise CannotStart(f"--worker-port {self.worker_port} on node {node}: {error}") from None

    def argv(self, job: Job, local_rank: int) -> list[str]:
        return [_fill_local_rank(self.fill(w), local_rank) for w in _words(job, self.node_rank)]

    def node_environ(self, job: Job) -> dict[str, str]:
        """For a command that checks the whole node. A child may see only its own GPU."""
        environ = self.environ(job, 0)
        if job.visible_devices:
            environ["CUDA_VISIBLE_DEVICES"] = ",".join(job.visible_devices)
        return environ

    def environ(self, job: Job, local_rank: int) -> dict[str, str]:
        rank = self.first_rank + local_rank
        ours = {
            "RANK": rank,
            "GROUP_RANK": self.node_rank,
            "ROLE_RANK": rank,
            "WORLD_SIZE": self.world_size,
            "ROLE_WORLD_SIZE": self.world_size,
            "MASTER_ADDR": self.master_addr,
            "MASTER_PORT": self.master_port,
            "TORCHELASTIC_RESTART_COUNT": self.attempt,
            "TORCHELASTIC_RUN_ID": self.name or "none",
            "TRIO_REPLICA_ADDR": self.inner_addr,
            "TRIO_REPLICA_RANK": rank,
            "TRIO_REPLICA_NNODES": self.world_size,
            "TRIO_REPLICA_NAME": f"run-{self.replica_id}",
        }
        ours |= self.interfaces
        environ = lasting_environ(job, local_rank) | {name: str(v) for name, v in ours.items()}
        return _with_secret(environ, self.leaders_secret) if job.has_tls_alone else environ


def lasting_environ(job: Job, local_rank: int) -> dict[str, str]:
    """The part of a child's environment that is known before any assembly."""
    unless_set = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1"}
    if job.nproc > 1:
        unless_set["OMP_NUM_THREADS"] = "1"
    ours = {
        "LOCAL_RANK": local_rank,
        "ROLE_NAME": job.role,
        "LOCAL_WORLD_SIZE": job.nproc,
        "GROUP_WORLD_SIZE": job.rendezvous.nnodes,
        "TORCHELASTIC_MAX_RESTARTS": job.max_restarts,
        "TORCHELASTIC_USE_AGENT_STORE": False,  # Rank 0 hosts the store, since we do not.
    }
    if job.visible_devices:
        ours |= {"LOCAL_RANK": 0, "CUDA_VISIBLE_DEVICES": job.visible_devices[local_rank]}
    environ = unless_set | dict(os.environ) | {name: str(value) for name, value in ours.items()}
    if job.secret is None:  # The children find the user's own file, as we did.
        return environ
    return _with_secret(environ, os.fsdecode(job.secret) if job.secret else None)


def _with_secret(environ: dict[str, str], secret: str | None) -> dict[str, str]:
    """For a replica of the children's own. To have both of these variables is an error."""
    others = {name: value for name, value in environ.items() if name not in SECRET_VARIABLES}
    if secret is None:
        return others | {"TRIO_REPLICA_NO_SECRET": "1"}
    return others | {"TRIO_REPLICA_SECRET": secret}


def bind_to_cpus(job: Job, local_rank: int, argv: list[str]) -> list[str]:
    # A program that is missing must fail as itself, since that rules out a restart.
    if job.bound_cpus and shutil.which(argv[0]):
        return ["taskset", "-c", job.bound_cpus[local_rank], *argv]
    return argv


def check_worker_port(text: str) -> None:
    """Raise `ValueError` unless this would be a port on the first worker."""
    _parse_port(_fill_local_rank(re.sub(r"\{(node_rank|nnodes|master_port)\}", "1", text), 0))


def _parse_port(text: str) -> int:
    if text.isdecimal() and 1 <= int(text) <= MAX_PORT:
        return int(text)
    raise ValueError(f"a port is a number from 1 to {MAX_PORT}, not {quoted(text)}")


def _words(job: Job, node_rank: int) -> list[str]:
    by_role = job.leader_args if node_rank == 0 else job.worker_args
    return [*job.program(node_rank).command, *by_role]


def _fill_local_rank(argument: str, local_rank: int) -> str:
    """torchrun's one macro. A shell script that has a variable of that name keeps it."""
    if _SETS_LOCAL_RANK.search(argument):
        return argument
    return _LOCAL_RANK.sub(str(local_rank), argument)


async def agree_on_placement(
    replica: Replica,
    job: Job,
    *,
    listens_everywhere: bool,
    run_started: int | None = None,
) -> Placement:
    """One round with every node. Raises `CannotStart` if a peer's part makes no sense."""
    # This may take a lookup, so it comes before the round, after which all start together.
    interfaces = {} if job.local else await interface_variables(replica, job.local_addr)
    ports = _choose_ports(job) if replica.is_leader else None
    offer = _Offer(job.nproc, ports, run_started or time.time_ns() // 1000)
    offer.checks = job.before_attempt is not None
    if replica.is_leader and job.local_addr:
        offer.local_addr = tuple(ipaddress.ip_address(job.local_addr).packed)
    if replica.is_leader and job.has_tls_alone and job.secret is None:
        offer.secret = int.from_bytes(os.urandom(32))
    mine = msgspec.json.decode(msgspec.json.encode(offer))
    try:
        offers = msgspec.convert(await replica.all_gather(mine), list[_Offer])
    except msgspec.ValidationError as error:
        raise CannotStart(f"a peer's launcher sent a malformed placement: {error}") from None
    if offers[0].ports is None:
        raise CannotStart("the leader's launcher named no ports")
    master_port, inner_port = offers[0].ports
    # Workers may have reached the leader by several addresses, and so will their children.
    inner_host = "" if listens_everywhere else replica.leader_host
    firsts = [0, *itertools.accumulate(offer.nproc for offer in offers)]
    members = await replica.members() if _uses_addresses(job, replica.rank) else ()
    placement = Placement(
        node_rank=replica.rank,
        nnodes=replica.nnodes,
        first_rank=firsts[replica.rank],
        world_size=firsts[-1],
        ranks_by_node=tuple(range(*pair) for pair in itertools.pairwise(firsts)),
        master_addr=_choose_master_addr(replica, offers[0]),
        master_port=master_port,
        inner_addr=str(Address(inner_host, inner_port)),
        interfaces=interfaces,
        name=replica.name,
        replica_id=replica.id,
        attempt=replica.attempt,
        restarts_spent=replica.restarts,
        run_started=min(offer.run_started for offer in offers),
        any_node_checks=any(offer.checks for offer in offers),
        addresses=tuple(member.address for member in members),
        worker_port=job.worker_port,
        leaders_secret=None if offers[0].secret is None else f"{offers[0].secret:064x}",
    )
    if job.worker_port:
        _check_endpoints(placement)
    return placement


def _uses_addresses(job: Job, node_rank: int) -> bool:
    """If every node of a large job fetched the list, that would be a large part of its start."""
    probe = job.probe.url if isinstance(job.probe, HttpProbe) else job.probe or ""
    texts = [*_words(job, node_rank), probe]
    return bool(job.worker_port) or any(map(_AN_ADDRESS.search, texts))


def _check_endpoints(placement: Placement) -> None:
    """Otherwise one worker's port would pass for another's."""
    users: dict[Address, int] = {}
    for node in range(placement.nnodes):
        for address in placement.endpoints_of(node):
            if (other := users.setdefault(address, node)) != node:
                raise CannotStart(
                    f"nodes {other} and {node} would both listen at {address}; for workers that "
                    "share a host, put {node_rank} in --worker-port and in their command"
                )


def _choose_master_addr(replica: Replica, leaders: _Offer) -> str:
    if leaders.local_addr is None:
        return replica.leader_host
    if len(leaders.local_addr) not in (4, 16):
        raise CannotStart("the leader's launcher named a malformed address")
    chosen = str(ipaddress.ip_address(bytes(leaders.local_addr)))
    if is_loopback(chosen) and not (replica.is_leader or is_loopback(replica.leader_host)):
        text = f"the leader's --local-addr means {chosen}, which other hosts cannot reach"
        logger.warning(f"{text}; MASTER_ADDR here is {replica.leader_host}")
        return replica.leader_host
    return chosen


def _choose_ports(job: Job) -> tuple[int, int]:
    # Whoever uses the usual rendezvous port may have opened a firewall for the usual store.
    usual = job.rendezvous.multi and job.rendezvous.port == DEFAULT_PORT
    master, inner = _free_ports([USUAL_MASTER_PORT if usual else 0, 0])
    return job.master_port or master, inner


def _free_ports(preferred: Iterable[int]) -> list[int]:
    """Distinct ports that are free now. We cannot hold them: the children bind them."""
    ports = []
    with ExitStack() as stack:
        for port in preferred:
            holder = stack.enter_context(socket.socket())
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, bool(port))
            try:
                holder.bind(("", port))
            except OSError:
                holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, False)
                holder.bind(("", 0))
            ports.append(holder.getsockname()[1])
    return ports
