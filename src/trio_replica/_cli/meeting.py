"""Where the launchers meet: from flags and variables to an address, a rank and a size."""

import os
import re
from dataclasses import dataclass
from functools import partial
from typing import Any

from trio_replica import Rendezvous
from trio_replica._config.environment import port_beside
from trio_replica._config.rendezvous import DEFAULT_TIMEOUT, IncompleteRendezvous
from trio_replica._launcher.placement import USUAL_MASTER_PORT
from trio_replica._util.address import MAX_PORT, Address

from .options import parse_addr
from .run_options import RunOptions


@dataclass(frozen=True, kw_only=True)
class Meeting:
    rendezvous: Rendezvous
    master_port: int | None  # The children's MASTER_PORT, if the user chose one.
    name: str | None
    bind: str | None
    preferred_rank: int | None = None


def find_meeting(given: RunOptions) -> Meeting:
    """Raises `ValueError`, with advice, if the settings are incomplete or contradict each other."""
    if given.rdzv_backend not in (None, "static", "c10d"):
        raise ValueError(
            f"--rdzv-backend {given.rdzv_backend!a} is not supported, since the leader is the "
            "rendezvous; give its host as --master-addr, and each node its --node-rank"
        )
    rendezvous, master_port = _find_rendezvous(given)
    if given.bind:
        parse_addr("--bind", given.bind)
    return Meeting(
        rendezvous=rendezvous,
        master_port=master_port,
        name=given.name or given.rdzv_id,
        bind=given.bind,
    )


def _timeout(given: RunOptions) -> float:
    return DEFAULT_TIMEOUT if given.timeout is None else given.timeout


def _find_rendezvous(given: RunOptions) -> tuple[Rendezvous, int | None]:
    """Return the rendezvous, and the children's MASTER_PORT if the user chose one."""
    nnodes = _parse_nnodes(given.nnodes or _pet_unless_ours("NNODES", "NNODES"))
    host, master_port = _find_master(given)
    if given.local or given.standalone:
        return _on_this_machine(given, nnodes), master_port

    addr = given.addr
    rank: Any = given.rank
    if rank is None and (text := _pet_unless_ours("NODE_RANK", "RANK")):
        if not text.isdecimal():
            raise ValueError(f"PET_NODE_RANK={text!a}: expected a whole number")
        rank = int(text)
    if addr is None and host is not None:
        addr = str(Address(host, port_beside(master_port or USUAL_MASTER_PORT)))
    if rank is None and nnodes != 1:
        _refuse_tasks_sharing_a_node()
    environ = {**os.environ, "MASTER_PORT": str(master_port or "")}

    resolve = partial(Rendezvous.from_env, environ, rank=rank, timeout=_timeout(given))
    try:
        return resolve(addr=addr, nnodes=nnodes), master_port
    except IncompleteRendezvous as error:
        # torchrun's flags bring torchrun's defaults: one node, and loopback.
        alone = error.missing == ("rank", "nnodes") or (error.missing == ("nnodes",) and rank == 0)
        if alone and host is not None:
            return resolve(addr=addr, nnodes=1), master_port
        if error.missing == ("addr",) and given.master_port:
            loopback = str(Address("127.0.0.1", port_beside(given.master_port)))
            return resolve(addr=loopback, nnodes=nnodes), master_port
        raise ValueError(
            f"{error.problem}. Every node needs --addr (or --master-addr), --nnodes and a "
            "--node-rank of its own. To run them all here, add --local"
        ) from None


def _on_this_machine(given: RunOptions, nnodes: int | None) -> Rendezvous:
    if given.local and given.rank is not None:
        raise ValueError("--local runs every rank; leave out --rank")
    if given.local and nnodes is None:
        raise ValueError("--local needs --nnodes, as in --local --nnodes 4")
    if not given.local and given.nnodes and nnodes != 1:
        raise ValueError("--standalone is a single node; for several on this machine, use --local")
    size = (nnodes or 1) if given.local else 1
    return Rendezvous(given.addr or "127.0.0.1:0", 0, size, _timeout(given))


def _pet_unless_ours(theirs: str, ours: str) -> str | None:
    if os.environ.get(f"TRIO_REPLICA_{ours}", "").strip():
        return None
    return os.environ.get(f"PET_{theirs}", "").strip() or None


def _parse_nnodes(text: str | None) -> int | None:
    if text is None:
        return None
    if not (match := re.fullmatch(r"\s*([0-9]{1,9})(?::([0-9]{1,9}))?\s*", text)):
        raise ValueError(f"--nnodes (or PET_NNODES) takes a whole number, not {text!a}")
    least, most = int(match[1]), int(match[2] or match[1])
    if least != most:
        raise ValueError(
            f"a range of sizes ({least}:{most}) is not supported, since a replica needs every "
            f"rank; use --nnodes {most}, with --max-restarts to let a lost node be replaced"
        )
    if least == 0:
        raise ValueError("--nnodes counts the leader, so it is at least 1")
    return least


def _find_master(given: RunOptions) -> tuple[str | None, int | None]:
    """The host and port of the children's store. As in torchrun, an endpoint wins."""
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
        parsed = Rendezvous(endpoint, 0, 1)
        has_port = re.search(r":\s*[0-9]+\s*$", endpoint)
        return parsed.host, (parsed.port if has_port else port) or None
    if host and host.count(":") == 1:
        raise ValueError(f"--master-addr takes a host alone, not {host!a}; add --master-port")
    return host and host.strip().strip("[]"), port or None


def _refuse_tasks_sharing_a_node() -> None:
    if os.environ.get("TRIO_REPLICA_RANK", "").strip():
        return
    tasks, nodes = (os.environ.get(f"SLURM_STEP_NUM_{what}", "") for what in ("TASKS", "NODES"))
    if tasks.isdecimal() and nodes.isdecimal() and int(tasks) > int(nodes):
        raise ValueError(
            f"Slurm started {tasks} tasks on {nodes} nodes, but a node needs one launcher; give "
            "srun --ntasks-per-node=1, and start several children with --nproc-per-node"
        )
