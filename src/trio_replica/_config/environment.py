"""What each scheduler's variables say about rank, size, leader and name.

Every field is read on demand, so a malformed variable does no harm once an argument overrides it.
"""

import re
import zlib
from collections.abc import Callable, Mapping
from typing import Literal, TypeVar

import msgspec

from .._util.address import (
    DEFAULT_PORT,
    MAX_PORT,
    Address,
    parse_address,
    parse_host,
    parse_port,
    quoted,
)
from .hostlist import first_host

T = TypeVar("T")

# MASTER_PORT belongs to the engine's own store. Its usual 29500 gives DEFAULT_PORT.
_MASTER_PORT_OFFSET = 100
# Below torch's 29500, Kubernetes' node ports and the kernel's ephemeral range.
_SLURM_PORTS = range(20000, 29000)
# Slurm numbers its batch, extern and interactive steps from the top of 32 bits.
_SLURM_LAST_NORMAL_STEP = 0xFFFFFFF0


def parse_integer(text: str) -> int:
    if not re.fullmatch(r"[+-]?[0-9]{1,18}", text.strip()):
        raise ValueError("expected a whole number")
    return int(text)


def port_beside(master_port: int) -> int:
    """The rendezvous port that goes with a MASTER_PORT: 100 above, or below if there is no room."""
    above = master_port + _MASTER_PORT_OFFSET
    return above if above <= MAX_PORT else master_port - _MASTER_PORT_OFFSET


class Source:
    """One system's variables. A field that it does not give is `None`."""

    label: str
    rank_variable: str
    size_variable = ""
    leader_variable = ""
    name_variable = ""

    def __init__(self, environ: Mapping[str, str]) -> None:
        self._environ = environ

    def text(self, variable: str) -> str:
        return self._environ.get(variable, "").strip() if variable else ""

    def read(self, variable: str, parse: Callable[[str], T]) -> T | None:
        if not (text := self.text(variable)):
            return None
        try:
            return parse(text)
        except ValueError as error:
            raise ValueError(f"{variable}={quoted(self._environ[variable])}: {error}") from None

    def variable_for(self, field: str) -> str:
        return {
            "rank": self.rank_variable,
            "nnodes": self.size_variable,
            "addr": self.leader_variable,
        }.get(field, "")

    def is_present(self) -> bool:
        return bool(self.text(self.rank_variable))

    def rank(self) -> int | Literal["auto"] | None:
        return self.read(self.rank_variable, parse_integer)

    def nnodes(self) -> int | None:
        return self.read(self.size_variable, parse_integer)

    def name(self) -> str | None:
        return self.text(self.name_variable) or None

    def addr(self) -> str | None:
        host = self.host()
        return None if host is None else str(Address(host, self.port()))

    def host(self) -> str | None:
        return self.read(self.leader_variable, parse_host)

    def port(self) -> int:
        master_port = self.master_port()
        return port_beside(master_port) if master_port else self.default_port()

    def master_port(self) -> int | None:
        return self.read("MASTER_PORT", parse_port)

    def default_port(self) -> int:
        return DEFAULT_PORT


class OwnVariables(Source):
    label = "TRIO_REPLICA_*"
    rank_variable = "TRIO_REPLICA_RANK"
    size_variable = "TRIO_REPLICA_NNODES"
    leader_variable = "TRIO_REPLICA_ADDR"
    name_variable = "TRIO_REPLICA_NAME"

    def rank(self) -> int | Literal["auto"] | None:
        return "auto" if self.text(self.rank_variable).lower() == "auto" else super().rank()

    def addr(self) -> str | None:
        return self.read(self.leader_variable, lambda text: str(parse_address(text)))


class Torchrun(Source):
    """Also a child of `trio-replica run`, and Azure ML."""

    label = "torchrun"
    rank_variable = "RANK"
    size_variable = "WORLD_SIZE"
    leader_variable = "MASTER_ADDR"
    name_variable = "TORCHELASTIC_RUN_ID"

    def is_present(self) -> bool:
        # Kubeflow v1 gives a pod its node's index as RANK, but counts processes in WORLD_SIZE.
        kubeflow_pod = self.text("PET_NODE_RANK") and not self.text("LOCAL_RANK")
        return bool(self.text("RANK") and self.text("WORLD_SIZE") and not kubeflow_pod)

    def name(self) -> str | None:
        run_id = super().name()
        return None if run_id == "none" else run_id  # What torchrun says without --rdzv-id.


class _Mpi(Source):
    leader_variable = "MASTER_ADDR"  # MPI names no leader, but its users often export one.
    local_size_variable: str

    def host(self) -> str | None:
        if exported := super().host():
            return exported
        local_size = self.read(self.local_size_variable, parse_integer)
        return "127.0.0.1" if local_size and local_size == self.nnodes() else None


class OpenMpi(_Mpi):
    label = "Open MPI"
    rank_variable = "OMPI_COMM_WORLD_RANK"
    size_variable = "OMPI_COMM_WORLD_SIZE"
    local_size_variable = "OMPI_COMM_WORLD_LOCAL_SIZE"
    name_variable = "PMIX_NAMESPACE"


class Mpich(_Mpi):
    label = "MPICH"
    rank_variable = "PMI_RANK"
    size_variable = "PMI_SIZE"
    local_size_variable = "MPI_LOCALNRANKS"

    def is_present(self) -> bool:
        # `srun --mpi=pmi2` sets PMI_RANK too, and Slurm knows the leader. Only mpiexec sets
        # the local size.
        started_by_srun = (
            Slurm(self._environ).is_present()
            and self.text("PMI_SIZE") == self.text("SLURM_STEP_NUM_TASKS")
            and not self.text(self.local_size_variable)
        )
        return super().is_present() and not started_by_srun


class Slurm(Source):
    label = "Slurm"
    rank_variable = "SLURM_PROCID"
    size_variable = "SLURM_STEP_NUM_TASKS"
    leader_variable = "SLURM_STEP_NODELIST"

    def is_present(self) -> bool:
        # A batch script or salloc's shell has SLURM_PROCID=0, but no other task runs beside it.
        if not (super().is_present() and self.text(self.size_variable)):
            return False
        return 0 <= self._step() <= _SLURM_LAST_NORMAL_STEP

    def host(self) -> str | None:
        return self.read(self.leader_variable, lambda text: parse_host(first_host(text)))

    def name(self) -> str | None:
        if not (job := self.text("SLURM_JOB_ID")):
            return None
        # Ranks that each have an srun of their own share the job, but not the step.
        return job if self.text(self.size_variable) == "1" else f"{job}.{self._step()}"

    def default_port(self) -> int:
        # The hash scatters jobs. Steps are spaced out, to leave room for ports next to this one.
        job = self.read("SLURM_JOB_ID", parse_integer) or 0
        return _SLURM_PORTS[(zlib.crc32(b"%d" % job) + 7 * self._step()) % len(_SLURM_PORTS)]

    def _step(self) -> int:
        return self.read("SLURM_STEP_ID", parse_integer) or 0


class Kubeflow(Source):
    label = "Kubeflow"
    rank_variable = "PET_NODE_RANK"
    size_variable = "PET_NNODES"
    leader_variable = "PET_MASTER_ADDR"

    def nnodes(self) -> int | None:
        return self.read(self.size_variable, _parse_fixed_range)

    def host(self) -> str | None:
        return super().host() or self.read("MASTER_ADDR", parse_host)

    def master_port(self) -> int | None:
        return self.read("PET_MASTER_PORT", parse_port) or super().master_port()


class LeaderWorkerSet(Source):
    label = "LeaderWorkerSet"
    rank_variable = "LWS_WORKER_INDEX"
    size_variable = "LWS_GROUP_SIZE"
    leader_variable = "LWS_LEADER_ADDRESS"
    name_variable = "LWS_LEADER_ADDRESS"


class SkyPilot(Source):
    label = "SkyPilot"
    rank_variable = "SKYPILOT_NODE_RANK"
    size_variable = "SKYPILOT_NUM_NODES"
    leader_variable = "SKYPILOT_NODE_IPS"
    name_variable = "SKYPILOT_TASK_ID"

    def host(self) -> str | None:
        return self.read(self.leader_variable, lambda text: parse_host(text.split()[0]))


class AwsBatch(Source):
    label = "AWS Batch"
    rank_variable = "AWS_BATCH_JOB_NODE_INDEX"
    size_variable = "AWS_BATCH_JOB_NUM_NODES"
    leader_variable = "AWS_BATCH_JOB_MAIN_NODE_PRIVATE_IPV4_ADDRESS"

    def rank(self) -> int | None:
        # Only the main node's address is known, so it leads: it trades places with node 0.
        index = self.read(self.rank_variable, parse_integer)
        main = self.read("AWS_BATCH_JOB_MAIN_NODE_INDEX", parse_integer) or 0
        return 0 if index == main else main if index == 0 else index

    def host(self) -> str | None:
        # The main node is not told its own address, and listens on all of them.
        return super().host() or ("" if self.rank() == 0 else None)

    def name(self) -> str | None:
        return self.text("AWS_BATCH_JOB_ID").partition("#")[0] or None  # "#2" is the node.


class SageMaker(Source):
    label = "SageMaker"
    rank_variable = "SM_CURRENT_HOST"
    size_variable = "SM_HOSTS"
    leader_variable = "SM_HOSTS"
    name_variable = "TRAINING_JOB_NAME"

    def is_present(self) -> bool:
        return super().is_present() and bool(self.text("SM_HOSTS"))

    def rank(self) -> int | None:
        hosts = self.read("SM_HOSTS", _parse_json_hosts) or []
        if (current := self.text("SM_CURRENT_HOST")) not in hosts:
            raise ValueError(
                f"SM_CURRENT_HOST={quoted(current)}: expected one of SM_HOSTS={quoted(hosts)}"
            )
        return hosts.index(current)

    def nnodes(self) -> int | None:
        return self.read("SM_HOSTS", lambda text: len(_parse_json_hosts(text)))

    def host(self) -> str | None:
        return self.read("SM_HOSTS", lambda text: parse_host(_parse_json_hosts(text)[0]))


class IndexedJob(Source):
    label = "Kubernetes Indexed Job"
    rank_variable = "JOB_COMPLETION_INDEX"
    leader_variable = "MASTER_ADDR"


# Innermost first: launchers of processes, then of machines, then what those are built on.
SCHEDULERS = (
    Torchrun,
    OpenMpi,
    Mpich,
    Slurm,
    Kubeflow,
    LeaderWorkerSet,
    SkyPilot,
    AwsBatch,
    SageMaker,
    IndexedJob,
)


def find_sources(environ: Mapping[str, str]) -> list[Source]:
    """Return our own variables, then the innermost scheduler if there is one."""
    for scheduler in SCHEDULERS:
        if (source := scheduler(environ)).is_present():
            return [OwnVariables(environ), source]
    return [OwnVariables(environ)]


def _parse_fixed_range(text: str) -> int:
    least, colon, most = text.partition(":")
    if colon and parse_integer(least) != parse_integer(most):
        raise ValueError("a replica has a fixed size; write N or N:N")
    return parse_integer(least)


def _parse_json_hosts(text: str) -> list[str]:
    try:
        hosts = msgspec.json.decode(text, type=list[str])
    except (msgspec.DecodeError, UnicodeError):
        hosts = []
    if not hosts:
        raise ValueError('expected a JSON list of host names, such as ["algo-1", "algo-2"]')
    return hosts
