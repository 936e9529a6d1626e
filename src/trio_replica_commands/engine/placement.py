"""Which rank of how many an engine's process is, and where its leader listens."""

import logging
import math
from dataclasses import dataclass

from trio_replica import Rendezvous
from trio_replica.launching import Address

from .argv import CommandLine
from .dialects import Dialect
from .options import EngineOptions, EngineRefuses

logger = logging.getLogger("trio_replica.engine")

_EVERY_NODE_SERVES = {
    "external": (
        *("--data-parallel-external-lb", "-dpe", "--data-parallel-rank", "-dpn"),
        *("--data-parallel-multi-port-external-lb", "-dpm"),
    ),
    "hybrid": ("--data-parallel-hybrid-lb", "-dph"),
}


@dataclass(frozen=True)
class Placement:
    rendezvous: Rendezvous
    ranks: tuple[int, ...]  # More than one under data parallelism. The first is `rendezvous.rank`.
    from_flags: bool = True


def place(line: CommandLine, given: EngineOptions) -> Placement:
    """Raises `ValueError` or `EngineRefuses`."""
    _refuse_other_balancing(line, given)
    data_parallel = (given.dp_local, given.dp_start_rank, given.dp_address, given.dp_port)
    if _any_given(*data_parallel) and (given.nnodes or 1) == 1 and given.dp_backend == "mp":
        return _place_data_parallel(given)
    leader = (given.master_addr, given.master_port, given.dist_init_addr)
    if from_flags := _any_given(given.nnodes, given.node_rank, *leader):
        rendezvous = _rendezvous_from_flags(line.dialect, given)
    else:
        rendezvous = Rendezvous.from_env(timeout=given.timeout)
    if rendezvous.rank == "auto":
        raise ValueError(
            "an engine needs a fixed rank; for automatic ones, start it under "
            "`trio-replica run --rank auto`"
        )
    if given.headless and rendezvous.is_leader:
        raise ValueError(
            "with --headless on rank 0, nobody would serve the API; "
            "remove it here, or give this worker its --node-rank"
        )
    return Placement(rendezvous, (rendezvous.rank,), from_flags)


def _any_given(*values: object) -> bool:
    return any(value is not None for value in values)


def _refuse_other_balancing(line: CommandLine, given: EngineOptions) -> None:
    found = [(f, kind) for kind, fs in _EVERY_NODE_SERVES.items() for f in fs if f in line.ignored]
    is_spread = (given.nnodes or 1) > 1 or given.dp_local not in (None, given.dp_size)
    if given.dp_start_rank is not None and not given.headless and is_spread:
        found.append(("--data-parallel-start-rank without --headless", "hybrid"))
    if found:
        flag, kind = found[0]
        raise ValueError(
            f"{flag} asks for {kind} load balancing, in which every node serves the API. That is "
            "not simulated. Use one head and --headless workers, or start separate engines"
        )


def _rendezvous_from_flags(dialect: Dialect, given: EngineOptions) -> Rendezvous:
    """Missing flags get the real engine's defaults, so that forgetting one fails here too."""
    rank, nnodes = given.node_rank or 0, given.nnodes or 1
    if dialect is Dialect.SGLANG:
        addr = (given.dist_init_addr or "").strip()
        if nnodes > 1 and not addr:
            raise ValueError(f"--nnodes {nnodes} needs --dist-init-addr HOST:PORT")
    else:
        port = 29501 if given.master_port is None else given.master_port
        addr = _address("--master-addr", given.master_addr, "--master-port", port)
    if not 0 <= rank < nnodes:
        raise EngineRefuses(f"--node-rank {rank} is out of range for --nnodes {nnodes}")
    if dialect is Dialect.VLLM and rank != 0 and not given.headless:
        raise ValueError(f"--node-rank {rank} is a vLLM worker, so it needs --headless")
    _check_gpus_divide(dialect, given, nnodes)
    return Rendezvous(addr, rank, nnodes, given.timeout)


def _address(host_flag: str, text: str | None, port_flag: str, port: int) -> str:
    host = "127.0.0.1" if text is None else text.strip(" []")
    if not host or host.count(":") == 1:
        raise ValueError(f"{host_flag} takes a host, and {port_flag} a port; got {host!a}")
    return str(Address(host, port))


def _check_gpus_divide(dialect: Dialect, given: EngineOptions, nnodes: int) -> None:
    sizes = {"tensor": given.tp_size, "pipeline": given.pp_size}
    if dialect is Dialect.VLLM:
        sizes |= {"prefill-context": given.pcp_size, "data": given.dp_size}
    named = {f"--{kind}-parallel-size {size}": size for kind, size in sizes.items() if size}
    if (gpus := math.prod(named.values())) % nnodes == 0:
        return
    if named:
        raise EngineRefuses(
            f"--nnodes {nnodes} must divide the number of GPUs, which is {gpus} "
            f"({' times '.join(named)})"
        )
    # With no size at all, the line was most likely written for the simulator.
    logger.warning(
        f"the real {dialect} would refuse --nnodes {nnodes} without --tensor-parallel-size"
    )


def _place_data_parallel(given: EngineOptions) -> Placement:
    """Give each data-parallel engine a rank, so that a process may hold several.

    Nobody is told how many nodes there are, but every node knows how many engines there are.
    Engine N is rank N. Rank 0 is the head's API, which may have no engine beside it, so engine 0
    takes the last rank instead.
    """
    size, first = given.dp_size or 1, given.dp_start_rank or 0
    local = size if given.dp_local is None else given.dp_local
    if first + local > size:
        raise EngineRefuses(
            f"--data-parallel-size-local {local} from --data-parallel-start-rank {first} "
            f"goes beyond --data-parallel-size {size}"
        )
    if given.headless and local == 0:
        raise EngineRefuses("with --headless, --data-parallel-size-local must be above 0")
    if given.node_rank:
        raise EngineRefuses(f"--node-rank {given.node_rank} is out of range for --nnodes 1")
    if not given.headless and local == size:
        return Placement(Rendezvous("", 0, 1, given.timeout), (0,))
    host = given.master_addr if given.dp_address is None else given.dp_address
    port = given.dp_port or 29550
    addr = _address("--data-parallel-address", host, "--data-parallel-rpc-port", port)
    engines = sorted(engine or size for engine in range(first, first + local))
    ranks = tuple(engines) if given.headless else (0, *engines)
    return Placement(Rendezvous(addr, ranks[0], size + 1, given.timeout), ranks)
