"""Where each child stands in the job, and the command line and variables that tell it so."""

import ipaddress
import itertools
import logging
import os
import re
import socket
import time
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Annotated, TypeVar

import msgspec

from trio_replica import Replica
from trio_replica.launching import Address, is_loopback

from ..options import whole_number
from ..plumbing import MAX_PORT, quoted
from .command import Command, with_secret
from .devices import MAX_NPROC
from .meeting import USUAL_MASTER_PORT, Meeting
from .network import interface_variables

logger = logging.getLogger("trio_replica.run")

S = TypeVar("S", bound=msgspec.Struct)

# With a `$` before it, a name in braces is a shell's variable and no placeholder.
_ADDRESSES = "node_addr|node_addrs|worker_endpoints"  # These need the list of members.
_AN_ADDRESS = re.compile(rf"(?<!\$)\{{(?:{_ADDRESSES})\}}")
PLACEHOLDER = re.compile(
    rf"(?<!\$)\{{(?:node_rank|nnodes|master_addr|master_port|master_endpoint|{_ADDRESSES})\}}"
)
# A warm start must do without these of a child's variables, until its attempt has come.
NEW_IN_EACH_ATTEMPT = (
    *("MASTER_PORT", "TORCHELASTIC_ERROR_FILE", "TORCHELASTIC_RESTART_COUNT"),
    *(f"TRIO_REPLICA_{name}" for name in ("ADDR", "NAME", "PROGRESS_FILE", "EVIDENCE_FOLDER")),
)
SETTLED_BY_AN_ASSEMBLY = (
    *("RANK", "GROUP_RANK", "ROLE_RANK", "WORLD_SIZE", "ROLE_WORLD_SIZE", "MASTER_ADDR"),
    *("TORCHELASTIC_RUN_ID", "TRIO_REPLICA_RANK", "TRIO_REPLICA_NNODES"),
    *("CROSS_RANK", "TORCHELASTIC_USE_AGENT_STORE"),
)

_USUAL_RENDEZVOUS_PORT = 29600

_LOCAL_RANK = re.compile(r"(?<!\$)\$(?:\{local_rank\}|local_rank\b)")
_SETS_LOCAL_RANK = re.compile(
    r"(?:^|[\s;&|(])(?:local_rank=(?!\$\{?local_rank)|(?:for|read) local_rank\b)"
)

_Byte = Annotated[int, msgspec.Meta(ge=0, le=255)]
_Port = Annotated[int, msgspec.Meta(ge=1, le=MAX_PORT)]


_parse_port = whole_number(1, MAX_PORT)


class CannotStart(ValueError):
    """The job makes no sense on the nodes that have assembled. It is no bug of ours."""


async def gather_from_all(replica: Replica, ours: S) -> list[S]:
    """One round with every node. Raises `CannotStart` if a peer's part makes no sense."""
    theirs = await replica.all_gather(msgspec.to_builtins(ours))
    try:
        return [msgspec.convert(each, type(ours)) for each in theirs]
    except msgspec.ValidationError as error:
        raise CannotStart(f"a peer's launcher sent a malformed message: {error}") from None


class _Offer(msgspec.Struct, array_like=True):
    """What a node tells the others. Only numbers, so that no peer's text reaches a command."""

    nproc: Annotated[int, msgspec.Meta(ge=1, le=MAX_NPROC)]
    ports: tuple[_Port, _Port] | None  # the leader's: MASTER_PORT, and the children's rendezvous
    run_started: Annotated[int, msgspec.Meta(ge=0, le=2**53)] = 2**53
    local_addr: tuple[_Byte, ...] | None = None  # the leader's --local-addr, byte by byte
    checks: bool = False  # whether it has a --before-attempt command
    # The leader's, under TLS alone: a secret for the children, who have no certificates.
    secret: Annotated[int, msgspec.Meta(ge=0)] | None = None
    hosts_the_store: bool = False  # the leader's


@dataclass(frozen=True, kw_only=True)
class Placement:
    command: Command
    node_rank: int
    nnodes: int
    first_rank: int
    world_size: int
    ranks_by_node: tuple[range, ...]
    master_addr: str
    master_port: int
    has_a_store: bool  # whether the leader's launcher hosts one there
    inner_addr: str  # for children that call `open_replica()`
    interfaces: dict[str, str]  # Variables that keep the children's traffic off loopback.
    name: str
    replica_id: str
    attempt: int
    restarts_spent: int
    run_started: int  # Microseconds since 1970. It is the same on all nodes, in all attempts.
    any_node_has_before_attempt: bool  # with --before-attempt
    addresses: tuple[str, ...] = ()  # Each node's. They are fetched only if the job uses them.
    worker_port: str | None = None
    has_tls_alone: bool = False  # If so, the children get `leaders_secret`, or else no secret.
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

    def argv(self, local_rank: int) -> list[str]:
        words = self.command.program(self.node_rank).words
        return [_fill_local_rank(self.fill(word), local_rank) for word in words]

    def node_environ(self) -> dict[str, str]:
        """For a command that checks the whole node. A child may see only its own GPU."""
        environ = self.environ(0)
        if self.command.visible_devices:
            environ["CUDA_VISIBLE_DEVICES"] = ",".join(self.command.visible_devices)
        return environ

    def environ(self, local_rank: int) -> dict[str, str]:
        rank = self.first_rank + local_rank
        ours = {
            "RANK": rank,
            "GROUP_RANK": self.node_rank,
            "CROSS_RANK": self.node_rank,  # DeepSpeed's name for that
            "ROLE_RANK": rank,
            "WORLD_SIZE": self.world_size,
            "ROLE_WORLD_SIZE": self.world_size,
            "MASTER_ADDR": self.master_addr,
            "MASTER_PORT": self.master_port,
            "TORCHELASTIC_USE_AGENT_STORE": self.has_a_store,  # If not, RANK 0 hosts it.
            "TORCHELASTIC_RESTART_COUNT": self.attempt,
            "TORCHELASTIC_RUN_ID": self.name or "none",
            "TRIO_REPLICA_ADDR": self.inner_addr,
            "TRIO_REPLICA_RANK": rank,
            "TRIO_REPLICA_NNODES": self.world_size,
            "TRIO_REPLICA_NAME": f"run-{self.replica_id}",
        }
        ours |= self.interfaces
        environ = self.command.lasting_environ(local_rank)
        environ |= {name: str(value) for name, value in ours.items()}
        return with_secret(environ, self.leaders_secret) if self.has_tls_alone else environ


def parse_worker_port(text: str) -> str:
    """Raise `ValueError` unless this would be a port on the first worker."""
    example = re.sub(r"\{(node_rank|nnodes|master_port)\}", "1", text)
    try:
        _parse_port(_fill_local_rank(example, 0))
    except ValueError:
        raise ValueError(
            f"give a port, such as 50052 or '5005{{node_rank}}', not {quoted(text)}. It may use "
            "{node_rank}, {nnodes}, {master_port} and ${local_rank}"
        ) from None
    return text.strip()


def _fill_local_rank(argument: str, local_rank: int) -> str:
    """torchrun's one macro. A shell script that has a variable of that name keeps it."""
    if _SETS_LOCAL_RANK.search(argument):
        return argument
    return _LOCAL_RANK.sub(str(local_rank), argument)


@dataclass(frozen=True, kw_only=True)
class Needs:
    """What this node's other features ask of the placement."""

    hosts_the_store: bool
    has_a_check: bool  # whether it has a --before-attempt command
    has_tls_alone: bool
    makes_a_secret: bool  # for the children, if it leads
    worker_port: str | None
    probe: str  # It may hold placeholders.


async def agree_on_placement(
    replica: Replica,
    meeting: Meeting,
    command: Command,
    needs: Needs,
    *,
    listens_everywhere: bool,
    run_started: int | None,
) -> Placement:
    """One round with every node. Raises `CannotStart` if a peer's part makes no sense."""
    # This may take a lookup, so it comes before the round, after which all start together.
    interfaces = {} if meeting.local else await interface_variables(replica, meeting.local_addr)
    offer = _Offer(command.nproc, None, run_started or time.time_ns() // 1000)
    offer.checks = needs.has_a_check
    if replica.is_leader:
        offer.ports = _choose_ports(meeting)
        offer.hosts_the_store = needs.hosts_the_store
        if meeting.local_addr:
            offer.local_addr = tuple(ipaddress.ip_address(meeting.local_addr).packed)
        if needs.makes_a_secret:
            offer.secret = int.from_bytes(os.urandom(32))
    offers = await gather_from_all(replica, offer)
    if offers[0].ports is None:
        raise CannotStart("the leader's launcher named no ports")
    master_port, inner_port = offers[0].ports
    # Workers may have reached the leader by several addresses, and so will their children.
    inner_host = "" if listens_everywhere else replica.leader_host
    firsts = [0, *itertools.accumulate(offer.nproc for offer in offers)]
    # If every node of a large job fetched the members, that would be a large part of its start.
    texts = [*command.program(replica.rank).words, needs.probe]
    uses_addresses = needs.worker_port or any(map(_AN_ADDRESS.search, texts))
    members = await replica.members() if uses_addresses else ()
    placement = Placement(
        command=command,
        node_rank=replica.rank,
        nnodes=replica.nnodes,
        first_rank=firsts[replica.rank],
        world_size=firsts[-1],
        ranks_by_node=tuple(range(*pair) for pair in itertools.pairwise(firsts)),
        master_addr=_choose_master_addr(replica, offers[0]),
        master_port=master_port,
        has_a_store=offers[0].hosts_the_store,
        inner_addr=str(Address(inner_host, inner_port)),
        interfaces=interfaces,
        name=replica.name,
        replica_id=replica.id,
        attempt=replica.attempt,
        restarts_spent=replica.restarts,
        run_started=min(offer.run_started for offer in offers),
        any_node_has_before_attempt=any(offer.checks for offer in offers),
        addresses=tuple(member.address for member in members),
        worker_port=needs.worker_port,
        has_tls_alone=needs.has_tls_alone,
        leaders_secret=None if offers[0].secret is None else f"{offers[0].secret:064x}",
    )
    if needs.worker_port:
        _check_endpoints(placement)
    return placement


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


def _choose_ports(meeting: Meeting) -> tuple[int, int]:
    # Whoever uses the usual rendezvous port may have opened a firewall for the usual store.
    usual = meeting.rendezvous.multi and meeting.rendezvous.port == _USUAL_RENDEZVOUS_PORT
    master, inner = _free_ports([USUAL_MASTER_PORT if usual else 0, 0])
    return meeting.master_port or master, inner


def _free_ports(preferred: Iterable[int]) -> list[int]:
    """Distinct ports that are free now. We cannot hold them: children may bind them."""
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
