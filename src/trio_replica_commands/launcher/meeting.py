"""How a command line and a scheduler's variables become a rendezvous.

The library takes each setting from its argument, or else from the variables. A line that was
written for torchrun needs more, because torchrun has defaults of its own: it is one node unless
told otherwise, it listens on all interfaces, and under c10d it gives out the ranks itself.
"""

import logging
import os
import re
import socket
from dataclasses import dataclass, replace
from typing import Literal

from trio_replica import Rendezvous
from trio_replica._config.rendezvous import DEFAULT_TIMEOUT, IncompleteRendezvous, resolve
from trio_replica._config.source import port_beside
from trio_replica._config.undetected import explain_undetected
from trio_replica.launching import Address, is_loopback, is_this_host
from trio_replica_commands.click_options import parse_addr
from trio_replica_commands.plumbing import MAX_PORT

from .listening import listen_as_torchrun, warn_of_loopback
from .lookup import look_up
from .outer_job import OuterJob, find_outer_job
from .placement import USUAL_MASTER_PORT
from .rdzv_conf import read_rdzv_conf
from .run_options import RunOptions
from .torchrun import with_variable

logger = logging.getLogger("trio_replica.run")

_C10D_PORT = 29400

_Rank = int | Literal["auto"] | None


@dataclass(frozen=True, kw_only=True)
class Meeting:
    rendezvous: Rendezvous
    master_port: int | None  # The children's MASTER_PORT, if the user chose one.
    name: str | None
    bind: str | None
    preferred_rank: int | None = None


@dataclass(frozen=True)
class _Master:
    """The children's store, as torchrun's flags give it."""

    host: str | None
    port: int | None
    is_private: bool = False  # The endpoint's port is 0, so no other node could know it.


def find_meeting(given: RunOptions) -> Meeting:
    """Raises `ValueError`, with advice, if the settings are incomplete or contradict each other."""
    if given.rdzv_backend not in (None, "static", "c10d"):
        raise ValueError(
            f"{with_variable('--rdzv-backend')} cannot be {given.rdzv_backend!a}, since the leader "
            "is the rendezvous; use --rdzv-backend c10d, with the leader's host as --rdzv-endpoint "
            "(or --master-addr)"
        )
    if given.bind:
        parse_addr("--bind", given.bind)
    conf = read_rdzv_conf(given.rdzv_conf, c10d=given.rdzv_backend == "c10d")
    timeout = given.timeout or conf.timeout or DEFAULT_TIMEOUT
    nnodes = _parse_nnodes(given.nnodes or _pet_unless_ours("NNODES", "NNODES"))
    master = _find_master(given)
    if given.local or given.standalone:
        rendezvous, name = _on_this_machine(given, nnodes, timeout), given.name or given.rdzv_id
        port = _port_on_this_machine(given, master)
        return Meeting(rendezvous=rendezvous, master_port=port, name=name, bind=given.bind)

    outer = find_outer_job()
    # torchrun's default of one node is no safe guess if a scheduler may have started several.
    size_is_unknown = nnodes is None and not (_own("NNODES") or outer.label or master.is_private)
    if size_is_unknown and (explanation := _explain_undetected()):
        raise ValueError(explanation)
    rank: _Rank
    if _runs_alone(given, nnodes, master, outer):
        nnodes, rank, preferred = 1, 0, None
    else:
        rank, preferred = _choose_rank(given, nnodes, master, outer)
    port_if_alone = _port_on_this_machine(given, master)  # No other node needs to guess that one.
    if given.rdzv_backend == "c10d" and master.host is not None and not master.is_private:
        master = replace(master, port=master.port or _C10D_PORT)
    if conf.is_host is not None and not preferred:
        preferred = 0 if conf.is_host else None
    rendezvous, name, master = _resolve(given, master, outer, rank, nnodes, timeout)
    if not rendezvous.multi and not (conf.is_host or _is_told_to_lead(given, outer)):
        _refuse_another_hosts_job(given, master, outer)
    bind = given.bind
    if not (bind or given.addr) and master.host is not None:
        bind = listen_as_torchrun(rendezvous, outer)
    warn_of_loopback(rendezvous, outer, bind)
    return Meeting(
        rendezvous=rendezvous,
        master_port=master.port if rendezvous.multi else port_if_alone,
        name=name,
        bind=bind,
        preferred_rank=preferred if rendezvous.rank == "auto" else None,
    )


# The size


def _parse_nnodes(text: str | None) -> int | None:
    if text is None:
        return None
    if not (match := re.fullmatch(r"\s*([0-9]{1,9})(?::([0-9]{1,9}))?\s*", text)):
        raise ValueError(f"--nnodes (or PET_NNODES) takes a whole number, not {text!a}")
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
        raise ValueError("--nnodes counts the leader, so it is at least 1")
    return least


def _on_this_machine(given: RunOptions, nnodes: int | None, timeout: float) -> Rendezvous:
    if given.local and given.rank is not None:
        raise ValueError("--local runs every rank; leave out --rank")
    if given.local and nnodes is None:
        raise ValueError("--local needs --nnodes, as in --local --nnodes 4")
    if not given.local and given.nnodes and nnodes != 1:
        raise ValueError("--standalone is a single node; for several on this machine, use --local")
    size = (nnodes or 1) if given.local else 1
    return Rendezvous(given.addr or "127.0.0.1:0", 0, size, timeout)


def _explain_undetected() -> str | None:
    return explain_undetected(os.environ, to_run_alone="add --standalone")


def _runs_alone(given: RunOptions, nnodes: int | None, master: _Master, outer: OuterJob) -> bool:
    """Choose between the scheduler's size and torchrun's default of one node, and say which.

    The same line on every node needs the scheduler's size, and we cannot see whether the other
    nodes run it. So that size is taken, unless the nodes could not meet anyway.
    """
    if given.nnodes or given.addr or (_own("NNODES") and not outer.is_ours):
        return False
    if nnodes is not None and not master.is_private:
        return False
    if not outer.label and nnodes is None:  # Nothing but the line itself suggests other nodes.
        return _is_torchruns(given) and not (_own("ADDR") or _own("RANK") or _needs_peers(given))
    size = nnodes or outer.size
    if size == 1 or _needs_peers(given):
        return False
    if reason := _why_alone(given, master, outer):
        logger.warning(
            f"running as one node, as torchrun would, since {reason}. If that is meant, add "
            "--standalone. For several, run this once on each node, with --nnodes and an address "
            "that all of them can reach"
        )
        return True
    if size and _is_torchruns(given):
        logger.info(
            f"no --nnodes was given, so the job has {size} nodes, as {outer.label} says, and all "
            "must run this command. For torchrun's default of one node, add --standalone"
        )
    return False


def _why_alone(given: RunOptions, master: _Master, outer: OuterJob) -> str | None:
    if master.is_private and outer.spans_hosts is not False:  # On one host, they meet at 29600.
        return "no other node can find an endpoint with port 0"
    if _own("ADDR") and not outer.is_ours:
        return None
    if outer.is_interactive:
        return "only this task runs what is typed under srun --pty"
    if not _is_torchruns(given):
        return None
    if outer.crowding and given.rank is None and not _own("RANK"):
        return outer.crowding
    is_local = master.host is not None and is_loopback(master.host)
    if is_local and outer.spans_hosts and not given.bind:
        return f"no other host can reach this one as {master.host}"
    if not outer.gives_size and master.host in (None, socket.gethostname()):
        return f"there is no --nnodes, and no size from {outer.label}"
    return None


def _is_torchruns(given: RunOptions) -> bool:
    """Whether the line may have been written for torchrun, which has no --addr or --serve."""
    if given.addr or given.serve:
        return False
    runs_python = given.command[0].endswith(".py") or given.module or given.run_path
    flags = given.master_addr, given.master_port, given.rdzv_endpoint, given.rdzv_backend
    return runs_python or given.no_python or given.nproc_per_node not in (None, "1") or any(flags)


def _needs_peers(given: RunOptions) -> bool:
    """Whether this node was told that it is a worker. Under c10d, that is only a wish."""
    return given.rdzv_backend != "c10d" and given.rank not in (None, 0, "auto")


# A job of one node


def _is_told_to_lead(given: RunOptions, outer: OuterJob) -> bool:
    """Whether this node was given rank 0, so that the job's address may be forwarded to it."""
    is_c10d = given.rdzv_backend == "c10d"
    if is_c10d and (outer.rank or (outer.size or 1) > 1):
        return False  # c10d ignores the rank, so batch scripts give --node-rank 0 to every task.
    if given.rank is not None:
        return given.rank == 0
    if outer.is_ours:
        return False  # The variables hold our place in the outer job.
    if rank := _own("RANK") or _pet_unless_ours("NODE_RANK", "RANK"):
        return rank == "0"
    return outer.size == 1 and not is_c10d


def _refuse_another_hosts_job(given: RunOptions, master: _Master, outer: OuterJob) -> None:
    """A single node meets nobody, so each host that runs the line would train as RANK 0."""
    host = master.host
    if given.addr:
        host = parse_addr("--addr", given.addr).host
    elif host is None and _own("ADDR") and not outer.is_ours:
        host = parse_addr("TRIO_REPLICA_ADDR", os.environ["TRIO_REPLICA_ADDR"]).host
    if not host:
        return
    if doubt := _why_not_this_host(host):
        raise ValueError(
            f"the job has one node, which runs at the job's address, but {doubt}. A second node "
            "would also train as RANK 0. For a separate job on this host, add --standalone. For "
            "one job on several hosts, give their number as --nnodes. If the address is forwarded "
            "to this host, give --node-rank 0 here alone, or under c10d --rdzv-conf is_host=1"
        )


def _why_not_this_host(host: str) -> str | None:
    wanted, own = host.lower().removesuffix("."), socket.gethostname().lower()
    if is_loopback(wanted) or wanted == own:
        return None
    try:
        return None if look_up(host, is_this_host) else f"{host} is another host"
    except ValueError as error:
        # A pod's full name may resolve only once the pod is ready.
        differs_by_domain = wanted.startswith(f"{own}.") or own.startswith(f"{wanted}.")
        return None if differs_by_domain else f"we {error}"


# The rank


def _choose_rank(
    given: RunOptions, nnodes: int | None, master: _Master, outer: OuterJob
) -> tuple[_Rank, int | None]:
    """Return the rank, or `None` to leave it to the variables, and the one that "auto" prefers."""
    own = _own("RANK") or ""
    if given.rank == "auto" or (given.rank is None and own.lower() == "auto"):
        return "auto", None
    rank = given.rank
    if rank is None and (text := _pet_unless_ours("NODE_RANK", "RANK")):
        if not text.isdecimal():
            raise ValueError(f"PET_NODE_RANK={text!a}: expected a whole number")
        rank = int(text)
    if rank is None and own and not own.isdecimal():
        return None, None  # The library says what is wrong with it.
    is_schedulers = given.rank is None and not own
    if is_schedulers and nnodes == 1:
        return 0, None
    if is_schedulers and rank is None:
        _refuse_crowding(nnodes, outer)
    hint = rank if rank is not None else int(own) if own else outer.rank

    if given.rdzv_backend == "c10d":
        return "auto", hint
    if is_schedulers and hint is not None and nnodes and max(hint + 1, outer.size or 0) > nnodes:
        # There are spares. With fixed ranks, one on the leader's host could take its port first.
        return "auto", hint
    if hint is None and master.host is not None and not outer.label and not given.addr:
        return "auto", 0  # torchrun's --node-rank is 0 by default, but every node may lack one.
    return rank, None


def _refuse_crowding(nnodes: int | None, outer: OuterJob) -> None:
    if outer.crowding and not outer.is_interactive and (nnodes is None or nnodes != outer.size):
        raise ValueError(
            f"{outer.crowding}, but a node needs one launcher; give srun --ntasks-per-node=1, and "
            "start several children with --nproc-per-node"
        )


# The address


def _find_master(given: RunOptions) -> _Master:
    """As in torchrun, an endpoint wins."""
    port = given.master_port
    if port is None and (text := os.environ.get("MASTER_PORT", "").strip()):
        if not (text.isdecimal() and int(text) <= MAX_PORT):
            raise ValueError(f"MASTER_PORT={text!a}: expected a port from 0 to {MAX_PORT}")
        port = int(text)
    endpoint, host = given.rdzv_endpoint, given.master_addr
    if not (endpoint or host):
        endpoint = _pet_unless_ours("RDZV_ENDPOINT", "ADDR")
        host = _pet_unless_ours("MASTER_ADDR", "ADDR")
    if endpoint:
        parsed = parse_addr(
            "--rdzv-endpoint" if given.rdzv_endpoint else "PET_RDZV_ENDPOINT", endpoint
        )
        if re.search(r":\s*[0-9]+\s*$", endpoint):
            return _Master(parsed.host, parsed.port or None, is_private=parsed.port == 0)
        return _Master(parsed.host, port or None)
    if host and host.count(":") == 1:
        name = with_variable("--master-addr")
        raise ValueError(f"{name} takes a host alone, not {host!a}; add --master-port")
    return _Master(host and host.strip().strip("[]"), port or None)


def _resolve(
    given: RunOptions,
    master: _Master,
    outer: OuterJob,
    rank: _Rank,
    nnodes: int | None,
    timeout: float,
) -> tuple[Rendezvous, str, _Master]:
    """Let the variables give the rest. Return the rendezvous, its name, and the store."""
    environ = {**os.environ, "MASTER_PORT": str(master.port or "")}
    name = given.name or given.rdzv_id

    def at(master: _Master, size: int | None) -> tuple[Rendezvous, str, _Master]:
        port = port_beside(master.port or USUAL_MASTER_PORT)
        addr = given.addr or (None if master.host is None else str(Address(master.host, port)))
        found = resolve(environ, addr=addr, rank=rank, nnodes=size, timeout=timeout, name=name)
        return *found, master

    try:
        return at(master, nnodes)
    except IncompleteRendezvous as error:
        # torchrun's flags bring torchrun's defaults: one node, and loopback.
        is_first = 0 in (rank, given.rank)
        alone = error.missing == ("rank", "nnodes") or (error.missing == ("nnodes",) and is_first)
        if alone and master.host is not None:
            return at(master, 1)
        may_be_local = _is_torchruns(given) and not outer.spans_hosts
        if error.missing == ("addr",) and (given.master_port or may_be_local):
            return at(_Master("127.0.0.1", master.port), nnodes)
        message = (
            f"{error.problem}. Every node needs --addr (or --master-addr), --nnodes, and either "
            "--rank auto or a --node-rank of its own. To run them all here, add --local"
        )
        if explanation := _explain_undetected():
            message += f". {explanation}"
        raise ValueError(message) from None


def _port_on_this_machine(given: RunOptions, master: _Master) -> int | None:
    """Another launcher's child inherits a MASTER_PORT, at which the outer job's store listens."""
    is_child = os.environ.get("TORCHELASTIC_RUN_ID") and os.environ.get("LOCAL_RANK")
    is_inherited = not given.master_port and str(master.port) == os.environ.get("MASTER_PORT")
    return None if is_child and is_inherited else master.port


# Variables


def _own(setting: str) -> str | None:
    return os.environ.get(f"TRIO_REPLICA_{setting}", "").strip() or None


def _pet_unless_ours(theirs: str, ours: str) -> str | None:
    return None if _own(ours) else os.environ.get(f"PET_{theirs}", "").strip() or None
