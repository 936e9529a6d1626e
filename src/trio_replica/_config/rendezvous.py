"""Who this process is in its replica, and where the leader is."""

import logging
import math
import operator
import os
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from .._net.seam import simulated_network
from .._util.address import DEFAULT_PORT, parse_address, quoted
from .._util.logs import log
from .environment import find_sources
from .source import Source, parse_integer
from .undetected import explain_undetected

T = TypeVar("T")

DEFAULT_TIMEOUT = 300.0
MAX_NNODES = 65536

logger = logging.getLogger("trio_replica")


@dataclass(frozen=True)
class Rendezvous:
    """The validated settings with which a rank finds its replica.

    Bad settings raise `ValueError`. The fields hold their normal form: `addr` reads `host:port`,
    and a single node is rank 0 of 1.

    An address has one of these forms, each of which may follow `tcp://`:

    - `node0:29600` or `10.0.0.1:29600`. Without a port, it is 29600.
    - `[fd00::1]:29600` or `[fe80::1%eth0]`. IPv6 is always in brackets.
    - `:29600`. The leader listens on all interfaces, and a worker dials loopback.
    - `node0:0`. The leader picks a free port, and reports it in its `Listening` event. A worker
      cannot dial this.
    - The empty string, for a single node. With `nnodes` above 1, that is a warning on rank 0 and
      an error on any other.

    Case and outer spaces do not matter. Names are ASCII, so write an international one in its
    `xn--` form. IPv4 is four decimal numbers with no leading zeros, because resolvers give `10.1`
    and `010.0.0.1` surprising meanings.

    Attributes:
        addr: The leader's address. `""` means a single node.
        rank: This process's place, from 0 (the leader) to `nnodes - 1`, or `"auto"` to be
            given one at assembly. A replica's own `rendezvous` always has a number.
        nnodes: How many ranks there are, counting the leader, up to 65,536. 1 or less means a
            single node.
        timeout: Seconds allowed for assembly. Zero or less means 300; `math.inf` means no limit.
    """

    addr: str
    rank: int | Literal["auto"]
    nnodes: int
    timeout: float = DEFAULT_TIMEOUT

    def __post_init__(self) -> None:
        rank = _rank(self.rank)
        nnodes = max(_whole_number("nnodes", self.nnodes), 1)
        if rank == "auto" and nnodes == 1:
            rank = 0
        timeout = _seconds(self.timeout)
        if nnodes > MAX_NNODES:
            raise ValueError(f"nnodes is {nnodes}, but a replica has at most {MAX_NNODES} ranks")
        if rank != "auto" and not 0 <= rank < nnodes:
            raise ValueError(
                f"rank {rank} is out of range for nnodes={nnodes}: "
                "ranks run from 0 to nnodes - 1, and nnodes counts the leader"
            )
        if isinstance(self.addr, str) and not self.addr.strip():
            if rank != 0:
                raise ValueError(
                    f"rank {rank} of {nnodes} needs the leader's address, but addr is empty, "
                    "which means a single node; pass addr='HOST:PORT'"
                )
            if nnodes > 1:
                text = "addr is empty, so this rank runs as a single node although nnodes is"
                log(logger, logging.WARNING, f"{text} {nnodes}", {"nnodes": nnodes})
            addr, nnodes = "", 1
        else:
            address = parse_address(self.addr)
            if address.port == 0 and rank != 0:
                raise ValueError(
                    f"rank {rank} cannot dial {address}: port 0 lets the leader pick a port; "
                    "give workers the port from its Listening event"
                )
            addr = str(address)
        for field, value in ("addr", addr), ("rank", rank), ("nnodes", nnodes):
            object.__setattr__(self, field, value)
        object.__setattr__(self, "timeout", timeout)

    @property
    def multi(self) -> bool:
        """Whether there are other ranks to meet."""
        return self.nnodes > 1

    @property
    def is_leader(self) -> bool:
        """Whether this is rank 0. With `"auto"` that is not known yet, and this is false."""
        return self.rank == 0

    @property
    def host(self) -> str:
        """The host in `addr`, without brackets; `""` if it names none."""
        return parse_address(self.addr).host if self.addr else ""

    @property
    def port(self) -> int:
        """The port in `addr`; 29600 if it names none."""
        return parse_address(self.addr).port if self.addr else DEFAULT_PORT

    @staticmethod
    def from_env(
        environ: Mapping[str, str] | None = None,
        *,
        addr: str | None = None,
        rank: int | Literal["auto"] | None = None,
        nnodes: int | None = None,
        timeout: float | None = None,
    ) -> "Rendezvous":
        """Work out the rendezvous as `open_replica` does, without opening anything.

        Each setting comes from its argument, else from `TRIO_REPLICA_ADDR`, `TRIO_REPLICA_RANK` or
        `TRIO_REPLICA_NNODES`, else from the scheduler's variables. With none at all, it is a single
        node. `timeout` comes only from its argument. For example::

            if Rendezvous.from_env().is_leader:
                download_the_weights()

        An empty variable is unset. No service is asked, and the only file read is PBS's list of
        nodes. The logger `trio_replica` says at `INFO` which source gave what. An `nnodes` of 1
        sets aside the scheduler's rank. Where adding 100 to `MASTER_PORT` would leave no room,
        100 is taken off instead.

        Only the innermost scheduler is read, so torchrun's variables win over Slurm's. A block
        also takes its default `name` from there:

        - torchrun: the name is `TORCHELASTIC_RUN_ID`, unless that is `none`. `RANK` without
          `WORLD_SIZE` is ignored.
        - Open MPI: the name is `PMIX_NAMESPACE`. MPICH gives none. An allocation's first host
          comes from `SLURM_JOB_NODELIST`, `LSB_MCPU_HOSTS` or `PBS_NODEFILE`, so give the address
          if your PBS writes that file on one host only. Where Flux or PALS sets `PMI_RANK` and
          `PMI_SIZE`, it is read as MPICH, but `srun --mpi=pmi2` is read as Slurm.
        - Slurm: the name is the job's id and the step's. A step that has one task, or fewer than
          `nnodes`, is named by the job's id alone. So several steps can form one replica, if you
          give each the address, the size and its rank. To add a spare to a step that fills the
          replica by itself, give both the same name.
        - Slurm, where task 0 is not on the first host: a heterogeneous job is led from the first
          host of its first part. Under `-m arbitrary`, or in a step of several parts within an
          ordinary allocation, task 0 warns and trades ranks with the first task on the first
          host. Give the address to keep Slurm's numbers.
        - Kubeflow: a pod with `PET_NODE_RANK` and no `LOCAL_RANK` is Kubeflow's, even if it has
          `RANK` and `WORLD_SIZE`. `PET_NNODES` may be `2` or `2:2`, but not an elastic range.
          `PET_MASTER_PORT` comes before `MASTER_PORT`.
        - LeaderWorkerSet, SkyPilot and SageMaker: the name is `LWS_LEADER_ADDRESS`,
          `SKYPILOT_TASK_ID` and `TRAINING_JOB_NAME`.
        - AWS Batch: the name is `AWS_BATCH_JOB_ID` up to its `#`. The main node is rank 0, and
          listens on all interfaces. If its index is not 0, node 0 takes that index as its rank.
        - A JobSet whose Jobs have one pod each can have fixed ranks: set `TRIO_REPLICA_RANK` from
          the pod's label `jobset.sigs.k8s.io/job-global-index`.

        Args:
            environ: By default this process's environment or, in a simulation, the node's.

        Raises:
            ValueError: A setting is bad, or only some were found, or the environment shows a job of
                several nodes that it does not describe. The message says what to set.
        """
        return resolve(environ, addr=addr, rank=rank, nnodes=nnodes, timeout=timeout, name="")[0]


def resolve(
    environ: Mapping[str, str] | None,
    *,
    addr: str | None = None,
    rank: int | Literal["auto"] | None = None,
    nnodes: int | None = None,
    timeout: float | None = None,
    name: str | None = None,
) -> tuple[Rendezvous, str]:
    """Fill in from the environment whatever is `None`. Return the rendezvous and the name."""
    if environ is None:
        network = simulated_network.get()
        environ = os.environ if network is None else network.environ
    lookup = _Lookup(find_sources(environ))

    name = lookup.fill("name", name, lambda source: source.name()) or ""
    nnodes = lookup.fill("nnodes", nnodes, lambda source: source.nnodes())
    if nnodes is not None and _whole_number("nnodes", nnodes) <= 1:
        # Asking for a single node sets aside the ranks of whatever started this process.
        lookup.forget_sources_after("nnodes")
        rank = lookup.fill("rank", rank, lambda source: source.rank()) or 0
        addr = addr or ""
    else:
        rank = lookup.fill("rank", rank, lambda source: source.rank())
        addr = lookup.fill("addr", addr, lambda source: source.addr())
        if (origin := lookup.origins.get("rank")) and origin is lookup.origins.get("addr"):
            rank = origin.rank_at_own_address()
        if nnodes is None and not addr and (rank is None or addr == ""):
            if addr is None and (explanation := explain_undetected(environ)):
                raise ValueError(explanation)
            nnodes, addr = 1, ""
        if rank is None and addr == "":
            rank = 0

    if addr is None or rank is None or nnodes is None:
        raise _incomplete(environ, lookup.variables(), addr=addr, rank=rank, nnodes=nnodes)
    try:
        rendezvous = Rendezvous(addr, rank, nnodes, DEFAULT_TIMEOUT if timeout is None else timeout)
    except ValueError as error:
        raise ValueError(f"{error}{lookup.variables()}") from None
    if origin := lookup.origins.get("name"):
        name = origin.shared_name(rendezvous.nnodes) or ""
    if lookup.origins:
        log(
            logger,
            logging.INFO,
            f"rank {rendezvous.rank} of {rendezvous.nnodes} ({lookup.summary()})",
            {
                "settings": {"rank": rendezvous.rank, "nnodes": rendezvous.nnodes},
                "sources": {field: source.label for field, source in lookup.origins.items()},
                "detail": lookup.summary(),
            },
        )
    return rendezvous, name


class _Lookup:
    """Asks each source in turn, and remembers which one answered."""

    def __init__(self, sources: list[Source]) -> None:
        self._sources = sources
        self.origins: dict[str, Source] = {}

    def fill(self, field: str, given: T | None, read: Callable[[Source], T | None]) -> T | None:
        if given is not None:
            return given
        for source in self._sources:
            if (value := read(source)) is not None:
                self.origins[field] = source
                return value
        return None

    def forget_sources_after(self, field: str) -> None:
        origin = self.origins.get(field)
        del self._sources[self._sources.index(origin) + 1 if origin else 0 :]

    def summary(self) -> str:
        """Say what came from where, as in `nnodes, rank from Slurm`."""
        fields: dict[str, list[str]] = {}
        for field, source in self.origins.items():
            fields.setdefault(source.label, []).append(field)
        return "; ".join(f"{', '.join(names)} from {label}" for label, names in fields.items())

    def variables(self) -> str:
        """Show the variables behind a bad setting, as in ` (found RANK='4', WORLD_SIZE='4')`."""
        found = {
            variable: f"{variable}={quoted(source.text(variable))}"
            for field, source in self.origins.items()
            if source.text(variable := source.variable_for(field))
        }
        return f" (found {', '.join(found.values())})" if found else ""


def _incomplete(environ: Mapping[str, str], found: str, **settings: object) -> ValueError:
    missing = tuple(field for field, value in settings.items() if value is None)
    known = [f"{field}={quoted(value)}" for field, value in settings.items() if value is not None]
    variables = [f"TRIO_REPLICA_{field.upper()}" for field in missing]
    problem = f"no {' or '.join(missing)} was given or found to go with {' and '.join(known)}"
    advice = f"pass {' and '.join(missing)}, or set {' and '.join(variables)}"
    message = f"{problem}; {advice}{found}"
    if explanation := explain_undetected(environ):
        message += f". {explanation}"
    return ValueError(message)


def _rank(value: Any) -> int | Literal["auto"]:
    if isinstance(value, str) and value.strip().lower() == "auto":
        return "auto"
    return _whole_number("rank", value, '; or it may be "auto"')


def _whole_number(field: str, value: Any, alternative: str = "") -> int:
    try:
        if not isinstance(value, bool):
            return parse_integer(value) if isinstance(value, str) else operator.index(value)
    except (TypeError, ValueError):
        pass
    raise ValueError(f"{field} must be a whole number, not {quoted(value)}{alternative}")


def _seconds(timeout: Any) -> float:
    if timeout is None:
        return DEFAULT_TIMEOUT
    if isinstance(timeout, bool) or not isinstance(timeout, int | float) or timeout != timeout:
        raise ValueError(
            f"timeout must be a number of seconds, or math.inf for no limit, not {quoted(timeout)}"
        )
    if timeout <= 0:
        return DEFAULT_TIMEOUT
    return float(timeout) if timeout <= sys.float_info.max else math.inf
