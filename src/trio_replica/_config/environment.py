"""What each scheduler's variables say about rank, size, leader and name."""

from collections.abc import Mapping
from typing import Literal

import msgspec

from .._util.address import (
    MAX_HOST_LENGTH,
    is_loopback,
    parse_address,
    parse_host,
    parse_port,
    quoted,
)
from .slurm import Slurm, parse_first_host
from .source import Source, parse_integer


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

    def spans_hosts(self) -> bool | None:
        if is_loopback(self.host() or "localhost"):
            return None
        if local_size := self.read("LOCAL_WORLD_SIZE", parse_integer):
            return local_size != self.nnodes()
        # An operator gives each pod a RANK. Elsewhere, a script may have started them all here.
        return self.nnodes() != 1 if self.text("KUBERNETES_SERVICE_HOST") else None


class _Mpi(Source):
    leader_variable = "MASTER_ADDR"  # MPI names no leader, but its users often export one.
    local_size_variable: str

    def host(self) -> str | None:
        if exported := super().host():
            return exported
        if self.spans_hosts() is False:
            return "127.0.0.1"
        # Unless it is told otherwise, mpirun starts rank 0 on the allocation's first host.
        return (
            self.read("SLURM_JOB_NODELIST", parse_first_host)
            or self.read("LSB_MCPU_HOSTS", lambda text: parse_host(text.split()[0]))
            or self.read("PBS_NODEFILE", _read_first_host)
        )

    def spans_hosts(self) -> bool | None:
        local_size = self.read(self.local_size_variable, parse_integer)
        return local_size != self.nnodes() if local_size else None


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

    def spans_hosts(self) -> bool | None:
        # Flux sets PMI_RANK too, with no local size.
        if self.text("FLUX_JOB_NNODES") and not self.text(self.local_size_variable):
            return self.text("FLUX_JOB_NNODES") != "1"
        return super().spans_hosts()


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


def _read_first_host(path: str) -> str | None:
    try:
        with open(path, encoding="ascii", errors="replace") as file:
            words = file.readline(2 * MAX_HOST_LENGTH).split()
    except OSError:
        return None  # Some sites write the file on the first host only.
    return parse_host(words[0]) if words else None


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
