"""Which rank of how many an engine's process is, and where its leader listens.

A mistake that the real engine finds after its parser has run exits with 1, as `CommandError` does.
"""

import logging
import math
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from trio_replica import Rendezvous
from trio_replica.launching import Address

from ..options import CommandError, UsageError, flag, one_of, seconds_or_inf, switch, whole_number
from ..plumbing import MAX_PORT, quoted
from .dialects import Dialect

logger = logging.getLogger("trio_replica.engine")

_MAX_ENGINES = 1024
_EVERY_NODE_SERVES = {
    **dict.fromkeys(("--data-parallel-external-lb", "-dpe"), "external"),
    **dict.fromkeys(("--data-parallel-rank", "-dpn"), "external"),
    **dict.fromkeys(("--data-parallel-multi-port-external-lb", "-dpm"), "external"),
    **dict.fromkeys(("--data-parallel-hybrid-lb", "-dph"), "hybrid"),
}


def _integer(text: str) -> int:
    """A rank below 0 passes the real parser, and is refused later with another exit code."""
    if not re.fullmatch(r"-?[0-9]{1,18}", text.strip()):
        raise ValueError(f"give a whole number from 0, not {quoted(text)}")
    return int(text)


# In these two, `None` means that a flag was not given, which decides how the rank is placed.


@dataclass(frozen=True, kw_only=True)
class NodeOptions:
    nnodes: int | None = flag(None, whole_number(1), "N", "How many ranks.", aliases=["-n"])
    node_rank: int | None = flag(
        None, _integer, "N", "This rank; 0 serves the API.", aliases=["-r"]
    )
    master_addr: str | None = flag(None, str, "HOST", "vLLM: the leader. [default: 127.0.0.1]")
    master_port: int | None = flag(
        None, whole_number(0, MAX_PORT), "PORT", "vLLM: its port. [default: 29501]"
    )
    headless: bool = switch("vLLM: required of every rank but 0.")
    dist_init_addr: str | None = flag(
        None, str.strip, "HOST:PORT", "SGLang: the leader.", aliases=["--nccl-init-addr"]
    )
    dist_timeout: float = flag(
        300,
        seconds_or_inf,
        "SECONDS",
        "How long to wait for every rank to join.",
        aliases=["--distributed-timeout-seconds"],
    )


@dataclass(frozen=True, kw_only=True)
class ParallelOptions:
    tensor_parallel_size: int | None = flag(
        None,
        whole_number(1),
        "N",
        "--nnodes must divide the product of these sizes.",
        aliases=["-tp", "--tp-size", "--tp"],
    )
    pipeline_parallel_size: int | None = flag(
        None, whole_number(1), "N", "One of those sizes.", aliases=["-pp", "--pp-size"]
    )
    prefill_context_parallel_size: int | None = flag(
        None, whole_number(1), "N", "vLLM: one of those sizes.", aliases=["-pcp"]
    )
    data_parallel_size: int | None = flag(
        None,
        whole_number(1, _MAX_ENGINES),
        "N",
        "vLLM: how many engines, on all nodes together.",
        aliases=["-dp"],
    )
    data_parallel_size_local: int | None = flag(
        None,
        whole_number(0),
        "N",
        "How many of them are on this node. [default: all]",
        aliases=["-dpl"],
    )
    data_parallel_start_rank: int | None = flag(
        None,
        whole_number(0),
        "N",
        "The first engine of this --headless node. [default: 0]",
        aliases=["-dpr"],
    )
    data_parallel_address: str | None = flag(
        None, str, "HOST", "The head. [default: --master-addr]", aliases=["-dpa"]
    )
    data_parallel_rpc_port: int | None = flag(
        None, whole_number(1, MAX_PORT), "PORT", "Its port. [default: 29550]", aliases=["-dpp"]
    )
    data_parallel_backend: str = flag(
        "mp",
        one_of("mp", "ray"),
        "mp|ray",
        "With ray, the head waits for no worker. [default: mp]",
        aliases=["-dpb"],
    )
    api_server_count: int | None = flag(
        None,
        whole_number(0),
        "N",
        "vLLM: 0 means --headless. Above 1, only exit codes change. [default: one for each engine]",
        aliases=["-asc"],
    )

    @property
    def engines(self) -> int:
        return self.data_parallel_size or 1

    @property
    def api_servers(self) -> int:
        return self.engines if self.api_server_count is None else self.api_server_count


class Placement(NamedTuple):
    rendezvous: Rendezvous
    ranks: tuple[int, ...]  # More than one under data parallelism. The first is `rendezvous.rank`.
    name: str | None  # of the replica. `None` leaves it to the scheduler.


def place(
    dialect: Dialect, node: NodeOptions, sizes: ParallelOptions, ignored: Sequence[str]
) -> Placement:
    """Raises `CommandError`."""
    if node.headless and sizes.api_server_count:
        raise CommandError(
            f"vLLM refuses --api-server-count {sizes.api_server_count} with --headless; "
            "give it to the leader alone, or end a worker's line with --api-server-count 0"
        )
    if sizes.api_server_count == 0:
        node = replace(node, headless=True)
    _refuse_other_balancing(node, sizes, ignored)
    is_data_parallel = _any_given(
        sizes.data_parallel_size_local,
        sizes.data_parallel_start_rank,
        sizes.data_parallel_address,
        sizes.data_parallel_rpc_port,
    )
    leader = (node.master_addr, node.master_port, node.dist_init_addr)
    # Ranks placed by flags may each be a scheduler's job of their own, with a different id.
    name: str | None = os.environ.get("TRIO_REPLICA_NAME", "")
    try:
        if is_data_parallel and (node.nnodes or 1) == 1 and sizes.data_parallel_backend == "mp":
            return Placement(*_place_data_parallel(node, sizes), name)
        if _any_given(node.nnodes, node.node_rank, *leader):
            rendezvous = _rendezvous_from_flags(dialect, node, sizes)
        else:
            rendezvous, name = Rendezvous.from_env(timeout=node.dist_timeout), None
    except ValueError as error:  # The library refused an address or a variable.
        raise UsageError(str(error)) from None
    if rendezvous.rank == "auto":
        raise UsageError(
            "an engine needs a fixed rank; for automatic ones, start it under "
            "`trio-replica run --rank auto`"
        )
    if node.headless and rendezvous.is_leader:
        raise UsageError(
            "with --headless on rank 0, nobody would serve the API; "
            "remove it here, or give this worker its --node-rank"
        )
    return Placement(rendezvous, (rendezvous.rank,), name)


def _any_given(*values: object) -> bool:
    return any(value is not None for value in values)


def _refuse_other_balancing(
    node: NodeOptions, sizes: ParallelOptions, ignored: Sequence[str]
) -> None:
    found = [(name, kind) for name, kind in _EVERY_NODE_SERVES.items() if name in ignored]
    has_every_engine = sizes.data_parallel_size_local in (None, sizes.data_parallel_size)
    is_spread = (node.nnodes or 1) > 1 or not has_every_engine
    if sizes.data_parallel_start_rank is not None and not node.headless and is_spread:
        found.append(("--data-parallel-start-rank without --headless", "hybrid"))
    if found:
        name, kind = found[0]
        raise UsageError(
            f"{name} asks for {kind} load balancing, in which every node serves the API. That is "
            "not simulated. Use one head and --headless workers, or start separate engines"
        )


def _rendezvous_from_flags(
    dialect: Dialect, node: NodeOptions, sizes: ParallelOptions
) -> Rendezvous:
    """Missing flags get the real engine's defaults, so that forgetting one fails here too."""
    rank, nnodes = node.node_rank or 0, node.nnodes or 1
    if dialect is Dialect.SGLANG:
        addr = node.dist_init_addr or ""
        if nnodes > 1 and not addr:
            raise UsageError(f"--nnodes {nnodes} needs --dist-init-addr HOST:PORT")
    else:
        port = 29501 if node.master_port is None else node.master_port
        addr = _address("--master-addr", node.master_addr, "--master-port", port)
    if not 0 <= rank < nnodes:
        raise CommandError(f"--node-rank {rank} is out of range for --nnodes {nnodes}")
    if dialect is Dialect.VLLM and rank != 0 and not node.headless:
        raise UsageError(f"--node-rank {rank} is a vLLM worker, so it needs --headless")
    _check_gpus_divide(dialect, sizes, nnodes)
    return Rendezvous(addr, rank, nnodes, node.dist_timeout)


def _address(host_flag: str, text: str | None, port_flag: str, port: int) -> str:
    host = "127.0.0.1" if text is None else text.strip(" []")
    if not host or host.count(":") == 1:
        raise UsageError(f"{host_flag} takes a host, and {port_flag} a port; got {quoted(host)}")
    return str(Address(host, port))


def _check_gpus_divide(dialect: Dialect, sizes: ParallelOptions, nnodes: int) -> None:
    factors = {"tensor": sizes.tensor_parallel_size, "pipeline": sizes.pipeline_parallel_size}
    if dialect is Dialect.VLLM:
        factors["prefill-context"] = sizes.prefill_context_parallel_size
        factors["data"] = sizes.data_parallel_size
    named = {f"--{kind}-parallel-size {size}": size for kind, size in factors.items() if size}
    gpus = math.prod(named.values())
    if gpus % nnodes == 0:
        return
    if named:
        raise CommandError(
            f"--nnodes {nnodes} must divide the number of GPUs, which is {gpus} "
            f"({' times '.join(named)})"
        )
    # With no size at all, the line was most likely written for the simulator.
    logger.warning(
        f"the real {dialect} would refuse --nnodes {nnodes} without --tensor-parallel-size"
    )


def _place_data_parallel(
    node: NodeOptions, sizes: ParallelOptions
) -> tuple[Rendezvous, tuple[int, ...]]:
    """Give each data-parallel engine a rank, so that a process may hold several.

    Nobody is told how many nodes there are, but every node knows how many engines there are.
    Engine N is rank N. Rank 0 is the head's API, which may have no engine beside it, so engine 0
    takes the last rank instead.
    """
    size, first = sizes.engines, sizes.data_parallel_start_rank or 0
    local = size if sizes.data_parallel_size_local is None else sizes.data_parallel_size_local
    if first + local > size:
        raise CommandError(
            f"--data-parallel-size-local {local} from --data-parallel-start-rank {first} "
            f"goes beyond --data-parallel-size {size}"
        )
    if node.headless and local == 0:
        raise CommandError("with --headless, --data-parallel-size-local must be above 0")
    if node.node_rank:
        raise CommandError(f"--node-rank {node.node_rank} is out of range for --nnodes 1")
    if not node.headless and local == size:
        return Rendezvous("", 0, 1, node.dist_timeout), (0,)
    host = node.master_addr if sizes.data_parallel_address is None else sizes.data_parallel_address
    port = sizes.data_parallel_rpc_port or 29550
    addr = _address("--data-parallel-address", host, "--data-parallel-rpc-port", port)
    engines = sorted(engine or size for engine in range(first, first + local))
    ranks = tuple(engines) if node.headless else (0, *engines)
    return Rendezvous(addr, ranks[0], size + 1, node.dist_timeout), ranks
