"""Where the nodes meet, how many they are, and which of them this one is.

Each comes from a flag, or else from a variable, or else from the scheduler, or it is an error. A
line that was written for torchrun also gets torchrun's defaults: it is one node unless something
says otherwise, it meets on loopback, and under c10d the ranks are given out at assembly.
"""

import logging
import os
import re
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, NoReturn, Self

from trio_replica import Rendezvous
from trio_replica.launching import Address, Scheduler, find_scheduler, is_loopback

from ..options import (
    Given,
    UsageError,
    flag,
    rank_or_auto,
    seconds,
    seconds_or_inf,
    switch,
    whole_number,
)
from ..plumbing import MAX_PORT, quoted
from . import network
from .torchrun import parse_rdzv_conf

logger = logging.getLogger("trio_replica.run")

Rank = int | Literal["auto"]

USUAL_MASTER_PORT = 29500
_C10D_MASTER_PORT = 29400
_PORT_OFFSET = 100  # from the children's store to our rendezvous, as in the library
_NO_PORT = -1  # in an endpoint that names none
_OUTER_LAUNCHER = "the launcher that started this one"


def _parse_address(text: str) -> str:
    Address.parse(text)
    return text


def _parse_nnodes(text: str) -> int:
    match = re.fullmatch(r"\s*([0-9]{1,9})(?::([0-9]{1,9}))?\s*", text)
    if not match:
        raise ValueError(f"give a whole number, not {quoted(text)}")
    least, most = int(match[1]), int(match[2] or match[1])
    if least != most:
        problem = (
            f"a range of sizes ({least}:{most}) is not supported, since a replica has a fixed "
            f"size; use --nnodes {most}, with --max-restarts to let a lost node be replaced"
        )
        if least > 1:  # A job of one node has no spares.
            problem += (
                f". Or use --nnodes {least}: under --rdzv-backend c10d or --rank auto, further "
                "nodes wait as spares"
            )
        raise ValueError(problem)
    if least == 0:
        raise ValueError("it counts the leader, so it is at least 1")
    return least


def _parse_backend(text: str) -> str:
    if text not in ("static", "c10d"):
        raise ValueError(
            f"it cannot be {quoted(text)}, since the leader is the rendezvous; use --rdzv-backend "
            "c10d, with the leader's host as --rdzv-endpoint (or --master-addr)"
        )
    return text


@dataclass(frozen=True, kw_only=True)
class AddressOptions:
    """Where the leader is. `status` takes these too."""

    addr: str | None = flag(
        None, _parse_address, "HOST:PORT", "The leader's address. [default port: 29600]"
    )
    master_addr: str | None = flag(
        None, network.parse_host, "HOST", "The leader's host, in place of --addr."
    )
    master_port: int | None = flag(
        None,
        whole_number(0, MAX_PORT),
        "PORT",
        "The children's MASTER_PORT. The rendezvous is 100 above, unless --addr says. With no "
        "port here or in $MASTER_PORT, c10d takes 29400. Other jobs take 29500 if it is free and "
        "they meet on 29600, or else a free port for each attempt.",
    )
    rdzv_endpoint: Address | None = flag(
        None,
        lambda text: Address.parse(text, default_port=_NO_PORT),
        "HOST[:PORT]",
        "Both of the above in one, and it wins over them. Port 0 means a single node.",
    )
    rdzv_backend: str | None = flag(
        None,
        _parse_backend,
        "static|c10d",
        "With c10d, ranks are automatic and further nodes are spares. With static, a node that "
        "has no rank asks for rank 0, and takes a free one if another leads.",
    )

    @property
    def is_c10d(self) -> bool:
        return self.rdzv_backend == "c10d"

    # torchrun's flags name the children's store. As there, an endpoint wins over --master-addr.

    @property
    def store_host(self) -> str | None:
        return self.rdzv_endpoint.host if self.rdzv_endpoint else self.master_addr

    def store_port(self, *, alone: bool = False) -> int | None:
        """`None` lets the leader pick one. A node that is `alone` need not be guessable."""
        if self.rdzv_endpoint and self.rdzv_endpoint.port != _NO_PORT:
            return self.rdzv_endpoint.port or None
        if self.master_port:
            return self.master_port
        if self.is_c10d and self.store_host is not None and not alone:
            return _C10D_MASTER_PORT
        return None

    def on_loopback(self) -> Self:
        """torchrun's default. c10d's own port is only for an endpoint that was named."""
        return replace(self, master_addr="127.0.0.1", rdzv_backend=None)

    def leader_address(self) -> str | None:
        """Where the launchers meet, if these options say."""
        host = self.store_host
        if self.addr or host is None:
            return self.addr
        port = self.store_port() or USUAL_MASTER_PORT
        offset = _PORT_OFFSET if port + _PORT_OFFSET <= MAX_PORT else -_PORT_OFFSET
        return str(Address(host, port + offset))


@dataclass(frozen=True, kw_only=True)
class MeetingOptions(AddressOptions):
    nnodes: int | None = flag(
        None, _parse_nnodes, "N", "How many nodes there are, counting the leader. N:N means N."
    )
    rank: Rank | None = flag(
        None,
        rank_or_auto,
        "N|auto",
        "This node's rank; 0 leads. With auto, further nodes are spares.",
        aliases=["--node-rank"],
    )
    local: bool = switch("Run all --nnodes here, with output prefixed by RANK.")
    standalone: bool = switch("Be a single node, whatever the scheduler says.")
    timeout: float | None = flag(
        None, seconds_or_inf, "SECONDS", "Time for assembly; inf waits forever. [default: 300]"
    )
    silence_timeout: float = flag(
        60,
        seconds,
        "SECONDS",
        "Time without a word before a node is lost. With --serve, --max-restarts or "
        "--replace-preempted, the default is 10.",
    )
    name: str | None = flag(
        None,
        str,
        "NAME",
        "Refuse nodes with another name. torchrun calls it --rdzv-id. [default: the job's id]",
    )
    bind: str | None = flag(
        None, _parse_address, "HOST:PORT", "Where the leader listens, if not at --addr."
    )
    rdzv_conf: dict[str, float] | None = flag(
        None,
        parse_rdzv_conf,
        "KEY=VALUE,...",
        "timeout and join_timeout set --timeout, unless that is given; of the two, c10d prefers "
        "join_timeout and static prefers timeout. Under c10d, is_host says whether a node with no "
        "rank above 0 asks to lead.",
    )
    local_addr: str | None = flag(
        None,
        network.parse_host,
        "HOST",
        "Under c10d or on a single node, the leader's value is every child's MASTER_ADDR, as an IP "
        "address. A name must resolve within 20 s. Other hosts ignore a loopback address.",
    )

    @property
    def is_private(self) -> bool:
        """Whether the endpoint's port is 0, so that no other node could know it."""
        return self.rdzv_endpoint is not None and self.rdzv_endpoint.port == 0

    @property
    def is_host(self) -> bool | None:
        value = (self.rdzv_conf or {}).get("is_host") if self.is_c10d else None
        return None if value is None else bool(value)

    @property
    def assembly_seconds(self) -> float:
        # Each backend reads one of two keys. People mix them up, so the other counts if alone.
        conf = self.rdzv_conf or {}
        own, other = ("join_timeout", "timeout") if self.is_c10d else ("timeout", "join_timeout")
        return self.timeout or conf.get(own) or conf.get(other) or 300


@dataclass(frozen=True, kw_only=True)
class Meeting:
    """What the options and the variables come to."""

    rendezvous: Rendezvous
    preferred_rank: int | None  # With an automatic rank, the one to take if it is free.
    local: bool  # This process is every node.
    name: str | None
    bind: str | None
    silence_timeout: float
    master_port: int | None  # `None` lets the leader pick one for each attempt.
    local_addr: str | None  # The IP address that is every child's MASTER_ADDR if this node leads.

    def logs_for_all(self, rank: Rank) -> bool:
        """Whether this rank logs what all ranks know. Local nodes share a log, so one will do."""
        return rank == 0 or not self.local


def find_meeting(given: Given, *, may_be_torchruns: bool) -> Meeting:
    """`may_be_torchruns` says whether the rest of the line could have been written for torchrun."""
    resolver = _Resolver(given, may_be_torchruns)
    options, preferred, bind = resolver.options, None, resolver.options.bind
    if options.local or options.standalone:
        rendezvous = resolver.local_rendezvous()
    elif resolver.choose_size() == 1:
        rendezvous = resolver.single_node_rendezvous()
    else:
        rank, preferred = resolver.choose_rank()
        where = resolver.choose_address()
        rendezvous = resolver.multi_node_rendezvous(where, rank)
        bind = resolver.choose_bind(where, rendezvous)

    if rendezvous.multi and not options.local:
        master_port = options.store_port()
    else:
        master_port = resolver.port_on_this_machine()
    return Meeting(
        rendezvous=rendezvous,
        preferred_rank=preferred,
        local=options.local,
        name=options.name,
        bind=bind,
        silence_timeout=options.silence_timeout,
        master_port=master_port,
        local_addr=resolver.local_addr(rendezvous),
    )


def find_leader(given: Given) -> str | None:
    """The address at which a job with these flags meets, if they or the variables say."""
    given.fall_back_on_variable("--rdzv-backend", "PET_RDZV_BACKEND")
    given.fall_back_on_variable("--master-port", "PET_MASTER_PORT")
    _take_variables(given, _find_outer_job())
    options = given.read(AddressOptions)
    if given.is_typed("--master-port"):
        return options.leader_address() or options.on_loopback().leader_address()
    return options.leader_address()


def _find_outer_job() -> Scheduler:
    """What started this launcher. Its label is empty if we can read nothing of that."""
    scheduler = find_scheduler() or Scheduler(label="")
    if scheduler.label == "torchrun" and os.environ.get("TRIO_REPLICA_NAME", "").startswith("run-"):
        # Our own variables then hold our place in the outer job, and are no choice of the user's.
        return replace(scheduler, label=_OUTER_LAUNCHER)
    if scheduler.advice and scheduler.rank is None and not scheduler.malformed:
        return replace(scheduler, label="")
    return scheduler


def _take_variables(given: Given, outer: Scheduler) -> None:
    """Our own variables come before torchrun's."""
    given.fall_back_on_variable("--master-port", "MASTER_PORT")
    if outer.label == _OUTER_LAUNCHER:
        return
    switches = given.text("--local"), given.text("--standalone")
    is_local, is_standalone = (text not in (None, "0") for text in switches)
    if is_local or not is_standalone:
        given.fall_back_on_variable("--nnodes", "TRIO_REPLICA_NNODES")
        given.fall_back_on_variable("--nnodes", "PET_NNODES")
    if is_local or is_standalone:
        return
    given.fall_back_on_variable("--rank", "TRIO_REPLICA_RANK")
    given.fall_back_on_variable("--rank", "PET_NODE_RANK")
    if "--master-addr" not in given and "--rdzv-endpoint" not in given:
        given.fall_back_on_variable("--addr", "TRIO_REPLICA_ADDR")
        if given.source("--addr") != "TRIO_REPLICA_ADDR":
            given.fall_back_on_variable("--rdzv-endpoint", "PET_RDZV_ENDPOINT")
            given.fall_back_on_variable("--master-addr", "PET_MASTER_ADDR")


class _RankChoice(NamedTuple):
    rank: Rank | None  # `None` leaves it to the scheduler.
    preferred: int | None = None  # With "auto", the rank to take if it is free.


class _Resolver:
    """The steps of `find_meeting`, in its order. Each may raise `UsageError`."""

    def __init__(self, given: Given, may_be_torchruns: bool) -> None:
        self._given = given
        self._outer = _find_outer_job()
        # torchrun has no --addr.
        self._is_torchruns = may_be_torchruns and "--addr" not in given
        _take_variables(given, self._outer)
        self.options = options = given.read(MeetingOptions)
        self._nnodes = options.nnodes
        if options.is_private and given.source("--nnodes") == "PET_NNODES":
            self._nnodes = None  # An operator sets that for its pods, whatever line they run.
        self._rank_source = given.source("--rank") if "--rank" in given else None
        # An operator sets PET_NODE_RANK, as a scheduler would.
        self._chose_the_rank = self._rank_source in ("--rank", "TRIO_REPLICA_RANK")
        # Under c10d, a rank is only a wish.
        self._has_a_workers_rank = not options.is_c10d and options.rank not in (None, 0, "auto")
        if "is_host" in (options.rdzv_conf or {}) and not options.is_c10d:
            logger.warning(
                "ignoring is_host in --rdzv-conf: it needs --rdzv-backend c10d; without that, "
                "--node-rank 0 leads"
            )

    def local_rendezvous(self) -> Rendezvous:
        options = self.options
        if options.local and options.rank is not None:
            raise UsageError("--local runs every rank; leave out --rank")
        if options.local and options.nnodes is None:
            raise UsageError("--local needs --nnodes, as in --local --nnodes 4")
        if not options.local and options.nnodes not in (None, 1):
            raise UsageError(
                "--standalone is a single node; for several on this machine, use --local"
            )
        return self._rendezvous(options.addr or "127.0.0.1:0", 0, options.nnodes or 1)

    # The size

    def choose_size(self) -> int:
        """Without --nnodes, torchrun runs one node. But a scheduler may have started several.

        The same line on every node needs the scheduler's size, and we cannot see whether the other
        nodes run it. So that size is taken, unless the nodes could not meet anyway.
        """
        options, outer = self.options, self._outer
        if self._nnodes is not None:
            return self._nnodes
        if outer.advice and not (outer.label or options.is_private):
            raise UsageError(_explain_undetected(outer))
        if outer.nnodes == 1:
            return 1
        needs_peers = self._has_a_workers_rank and self._rank_source == "--rank"
        if not needs_peers and options.addr is None and self._defaults_to_one_node():
            return 1
        if outer.nnodes is None:
            is_told_to_lead = options.rank == 0 and self._rank_source == "--rank"
            if is_told_to_lead and options.store_host is not None and not outer.malformed:
                return 1
            self._refuse_incomplete()
        if self._is_torchruns and not needs_peers:
            logger.info(
                f"no --nnodes was given, so the job has {outer.nnodes} nodes, as {outer.label} "
                "says, and all must run this command. For torchrun's default of one node, add "
                "--standalone"
            )
        return outer.nnodes

    def _defaults_to_one_node(self) -> bool:
        options, outer = self.options, self._outer
        if not outer.label:
            says_nothing = options.rank is None and options.store_host is None
            if says_nothing and not options.is_c10d:
                return True
            return self._is_torchruns and self._rank_source != "TRIO_REPLICA_RANK"
        reason = self._why_the_nodes_could_not_meet()
        if reason:
            logger.warning(
                f"running as one node, as torchrun would, since {reason}. If that is meant, add "
                "--standalone. For several, run this once on each node, with --nnodes and an "
                "address that all of them can reach"
            )
        return reason is not None

    def _why_the_nodes_could_not_meet(self) -> str | None:
        options, outer, host = self.options, self._outer, self.options.store_host
        if options.is_private and outer.spans_hosts is not False:  # On one host, they use 29600.
            return "no other node can find an endpoint with port 0"
        if _was_typed_under_srun(outer):
            return "only this task runs what is typed under srun --pty"
        if not self._is_torchruns:
            return None
        if _crowding(outer) and not self._chose_the_rank:
            return _crowding(outer)
        if host is not None and is_loopback(host) and outer.spans_hosts and not options.bind:
            return f"no other host can reach this one as {host}"
        has_no_size = outer.nnodes is None and "nnodes" not in outer.malformed
        if has_no_size and (host is None or network.is_our_name(host)):
            return f"there is no --nnodes, and no size from {outer.label}"
        return None

    # A job of one node

    def single_node_rendezvous(self) -> Rendezvous:
        """A single node meets nobody, so each host that runs the line would train as RANK 0."""
        options, address = self.options, self.options.leader_address()
        if address and not self._is_told_to_lead():
            doubt = network.why_not_this_host(Address.parse(address).host)
            if doubt:
                raise UsageError(
                    f"the job has one node, which runs at the job's address, but {doubt}. A second "
                    "node would also train as RANK 0. For a separate job on this host, add "
                    "--standalone. For one job on several hosts, give their number as --nnodes. "
                    "If the address is forwarded to this host, give --node-rank 0 here alone, or "
                    "under c10d --rdzv-conf is_host=1"
                )
        # A typed --nnodes 1 sets aside a variable's rank, which was meant for a larger job.
        is_set_aside = self._rank_source != "--rank" and self._given.is_typed("--nnodes")
        has_a_rank = self._has_a_workers_rank and self._chose_the_rank and not is_set_aside
        return self._rendezvous(address or "", options.rank if has_a_rank else 0, 1)

    def _is_told_to_lead(self) -> bool:
        """If so, the job's address may be forwarded to this node."""
        options, outer = self.options, self._outer
        if options.is_host:
            return True
        if options.is_c10d and (outer.rank or (outer.nnodes or 1) > 1):
            return False  # c10d ignores the rank, so batch scripts give --node-rank 0 to all tasks.
        if options.rank is not None:
            return options.rank == 0
        return outer.nnodes == 1 and not options.is_c10d and outer.label != _OUTER_LAUNCHER

    def port_on_this_machine(self) -> int | None:
        """Another launcher's child inherits a MASTER_PORT, where the outer job's store listens."""
        is_a_child = os.environ.get("TORCHELASTIC_RUN_ID") and os.environ.get("LOCAL_RANK")
        if is_a_child and self._given.source("--master-port") == "MASTER_PORT":
            return replace(self.options, master_port=None).store_port(alone=True)
        return self.options.store_port(alone=True)

    # A job of several

    def choose_rank(self) -> _RankChoice:
        options, outer = self.options, self._outer
        crowding = _crowding(outer)
        counts_the_tasks = options.rank is not None or self._nnodes == outer.nnodes
        if crowding and not counts_the_tasks and not _was_typed_under_srun(outer):
            raise UsageError(
                f"{crowding}, but a node needs one launcher; give srun --ntasks-per-node=1, and "
                "start several children with --nproc-per-node"
            )
        wish = None if options.rank == "auto" else options.rank
        if options.rank is None:
            wish = outer.rank
        if options.is_host is not None and wish in (None, 0):
            wish = 0 if options.is_host else None

        if options.is_c10d or options.rank == "auto":
            return _RankChoice("auto", preferred=wish)
        if wish is None and options.store_host is not None and not (outer.label or options.addr):
            # torchrun's --node-rank is 0 by default, but every node may lack one.
            return _RankChoice("auto", preferred=0)
        if wish is not None and self._nnodes and not self._chose_the_rank:
            started = max(wish + 1, outer.nnodes or 0)
            if started > self._nnodes:
                # There are spares. With fixed ranks, one could take the leader's port first.
                return _RankChoice("auto", preferred=wish)
        return _RankChoice(options.rank)

    def choose_address(self) -> AddressOptions:
        """The options, with torchrun's default of loopback if nothing else names the leader."""
        options, outer = self.options, self._outer
        if options.leader_address() or outer.addr or "addr" in outer.malformed:
            return options
        may_be_local = self._is_torchruns and not outer.spans_hosts
        if not (may_be_local or self._given.is_typed("--master-port")):
            self._refuse_incomplete()
        return options.on_loopback()

    def multi_node_rendezvous(self, where: AddressOptions, rank: Rank | None) -> Rendezvous:
        if rank is None and self._outer.rank is None:
            self._refuse_incomplete()
        return self._rendezvous(where.leader_address(), rank, self._nnodes)

    def choose_bind(self, where: AddressOptions, rendezvous: Rendezvous) -> str | None:
        outer, bind = self._outer, self.options.bind
        is_all_here = outer.spans_hosts is False and (outer.nnodes or 0) >= rendezvous.nnodes
        if where.store_host is not None and not (bind or where.addr):
            bind = network.listen_as_torchrun(rendezvous, is_all_here=is_all_here)
        # Loopback is no error, since a tunnel or a proxy may listen there.
        is_that_job = (outer.nnodes or rendezvous.nnodes) >= rendezvous.nnodes
        is_reachable = bind and not outer.rank
        if is_loopback(rendezvous.host) and outer.spans_hosts and is_that_job and not is_reachable:
            logger.warning(
                f"{outer.label} runs this job on several hosts, but on each of them "
                f"{rendezvous.host} means that host itself; give the leader's name or IP address "
                "instead"
            )
        return bind

    def local_addr(self, rendezvous: Rendezvous) -> str | None:
        if self.options.local_addr is None:
            return None
        if rendezvous.multi and not self.options.is_c10d:
            logger.warning(
                f"ignoring torchrun's {self._given.source('--local-addr')}: as in torchrun, it "
                "counts only under --rdzv-backend c10d; use --master-addr"
            )
            return None
        with self._given.blaming("--local-addr"):
            return network.address_to_dial(self.options.local_addr)

    def _rendezvous(self, addr: str | None, rank: Rank | None, nnodes: int | None) -> Rendezvous:
        """The library fills in what is `None` from the scheduler, and logs that it has."""
        environ = {**os.environ, "MASTER_PORT": str(self.options.store_port() or "")}
        timeout = self.options.assembly_seconds
        try:
            return Rendezvous.from_env(
                environ, addr=addr, rank=rank, nnodes=nnodes, timeout=timeout
            )
        except ValueError as error:
            raise UsageError(str(error)) from None

    def _refuse_incomplete(self) -> NoReturn:
        options, outer = self.options, self._outer
        has_a_host = options.leader_address() is not None
        known = {
            "addr": has_a_host or outer.addr is not None,
            "rank": options.rank is not None or outer.rank is not None or options.is_c10d,
            "nnodes": self._nnodes or outer.nnodes,
        }
        missing = [name for name, is_known in known.items() if not is_known]
        for name in missing:
            if name in outer.malformed:
                raise UsageError(outer.malformed[name])
        where = f"by {outer.label}" if outer.label else "by a scheduler"
        message = (
            f"no {' or '.join(missing)} was given, in a flag, in a variable or {where}. Every node "
            "needs --addr (or --master-addr), --nnodes, and either --rank auto or a --node-rank "
            "of its own. To run them all here, add --local"
        )
        raise UsageError(f"{message}. {_explain_undetected(outer)}" if outer.advice else message)


def _explain_undetected(outer: Scheduler) -> str:
    return f"{outer.advice}\n\nTo run as a single node, add --standalone."


def _crowding(outer: Scheduler) -> str | None:
    """Says so, if Slurm started more than one task on a node."""
    tasks, nodes = (os.environ.get(f"SLURM_STEP_NUM_{what}", "") for what in ("TASKS", "NODES"))
    # With another size than the step's, something within the step started us, such as mpirun.
    if tasks == str(outer.nnodes) and nodes.isdecimal() and int(nodes) < int(tasks):
        return f"Slurm started {tasks} tasks on {nodes} node{'' if nodes == '1' else 's'}"
    return None


def _was_typed_under_srun(outer: Scheduler) -> bool:
    """Whether somebody typed this line into the shell of `srun --pty`.

    `srun --pty COMMAND` runs COMMAND on every task, and task 0 leads the terminal's session. Only
    an interactive shell then starts its commands in process groups of their own.
    """
    has_the_terminal = outer.label == "Slurm" and outer.rank == 0 and "SLURM_PTY_PORT" in os.environ
    return has_the_terminal and os.getpgrp() != os.getsid(0)
