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
from dataclasses import dataclass
from typing import Annotated

import msgspec

from trio_replica import Replica
from trio_replica._util.address import DEFAULT_PORT, MAX_PORT, Address, is_loopback
from trio_replica._util.logs import log

from .interface import interface_variables
from .job import Job

logger = logging.getLogger("trio_replica.run")

PLACEHOLDER = re.compile(r"\{(node_rank|nnodes|master_addr|master_port|master_endpoint)\}")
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
    restarts_spent: Annotated[int, msgspec.Meta(ge=0)]
    ports: tuple[_Port, _Port] | None  # the leader's: MASTER_PORT, and the children's rendezvous
    run_started: Annotated[int, msgspec.Meta(ge=0, le=2**53)] = 2**53
    local_addr: tuple[_Byte, ...] | None = None  # the leader's --local-addr, byte by byte
    checks: bool = False  # whether it has a --before-attempt command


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

    def fill(self, text: str) -> str:
        return PLACEHOLDER.sub(lambda match: str(getattr(self, match[1])), text)

    @property
    def master_endpoint(self) -> str:
        return str(Address(self.master_addr, self.master_port))

    def argv(self, job: Job, local_rank: int) -> list[str]:
        by_role = job.leader_args if self.node_rank == 0 else job.worker_args
        return [_fill_local_rank(self.fill(word), local_rank) for word in (*job.command, *by_role)]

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
        return lasting_environ(job, local_rank) | {name: str(value) for name, value in ours.items()}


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
    if job.secret is not None:
        ours["TRIO_REPLICA_SECRET"] = job.secret
    return unless_set | dict(os.environ) | {name: str(value) for name, value in ours.items()}


def bind_to_cpus(job: Job, local_rank: int, argv: list[str]) -> list[str]:
    # A program that is missing must fail as itself, since that rules out a restart.
    if job.bound_cpus and shutil.which(argv[0]):
        return ["taskset", "-c", job.bound_cpus[local_rank], *argv]
    return argv


def _fill_local_rank(argument: str, local_rank: int) -> str:
    """torchrun's one macro. A shell script that has a variable of that name keeps it."""
    if _SETS_LOCAL_RANK.search(argument):
        return argument
    return _LOCAL_RANK.sub(str(local_rank), argument)


async def agree_on_placement(
    replica: Replica,
    job: Job,
    restarts_spent: int,
    *,
    listens_everywhere: bool,
    run_started: int | None = None,
) -> Placement:
    """One round with every node. Raises `ValueError` if a peer's part makes no sense."""
    # This may take a lookup, so it comes before the round, after which all start together.
    interfaces = {} if job.local else await interface_variables(replica, job.local_addr)
    ports = _choose_ports(job) if replica.is_leader else None
    offer = _Offer(job.nproc, restarts_spent, ports, run_started or time.time_ns() // 1000)
    offer.checks = job.before_attempt is not None
    if replica.is_leader and job.local_addr:
        offer.local_addr = tuple(ipaddress.ip_address(job.local_addr).packed)
    mine = msgspec.json.decode(msgspec.json.encode(offer))
    try:
        offers = msgspec.convert(await replica.all_gather(mine), list[_Offer])
    except msgspec.ValidationError as error:
        raise ValueError(f"a peer's launcher sent a malformed placement: {error}") from None
    if offers[0].ports is None:
        raise ValueError("the leader's launcher named no ports")
    master_port, inner_port = offers[0].ports
    # Workers may have reached the leader by several addresses, and so will their children.
    inner_host = "" if listens_everywhere else replica.leader_host
    firsts = [0, *itertools.accumulate(offer.nproc for offer in offers)]
    return Placement(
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
        restarts_spent=max(offer.restarts_spent for offer in offers),
        run_started=min(offer.run_started for offer in offers),
        any_node_checks=any(offer.checks for offer in offers),
    )


def _choose_master_addr(replica: Replica, leaders: _Offer) -> str:
    if leaders.local_addr is None:
        return replica.leader_host
    if len(leaders.local_addr) not in (4, 16):
        raise ValueError("the leader's launcher named a malformed address")
    chosen = str(ipaddress.ip_address(bytes(leaders.local_addr)))
    if is_loopback(chosen) and not (replica.is_leader or is_loopback(replica.leader_host)):
        text = f"the leader's --local-addr means {chosen}, which other hosts cannot reach"
        log(logger, logging.WARNING, f"{text}; MASTER_ADDR here is {replica.leader_host}")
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
