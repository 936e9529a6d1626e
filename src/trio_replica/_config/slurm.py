"""Slurm's variables, which do not always say where task 0 is.

`SLURM_STEP_NODELIST` is sorted, and task 0 usually runs on its first host. It need not in a step
of several parts (`srun -w gpu3 a : -w gpu1,gpu2 b`), or under `srun -m arbitrary`. A heterogeneous
job lists the hosts of each part, which tells us. In the other cases no variable does. So every
task picks the same host to lead, and the first task there trades ranks with task 0 if need be.
"""

import logging
import zlib
from typing import Literal

from .._util.address import parse_host
from .._util.logs import log
from .hostlist import first_host, has_host
from .source import Source, parse_integer

logger = logging.getLogger("trio_replica")

# Below torch's 29500, Kubernetes' node ports and the kernel's ephemeral range.
_PORTS = range(20000, 29000)
# Slurm numbers its batch, extern and interactive steps from the top of 32 bits.
_LAST_NORMAL_STEP = 0xFFFFFFF0
_MOST_PARTS = 128  # Slurm's own limit for a heterogeneous job.


def parse_first_host(hostlist: str) -> str:
    return parse_host(first_host(hostlist))


class Slurm(Source):
    label = "Slurm"
    rank_variable = "SLURM_PROCID"
    size_variable = "SLURM_STEP_NUM_TASKS"
    leader_variable = "SLURM_STEP_NODELIST"

    def is_present(self) -> bool:
        # A batch script or salloc's shell has SLURM_PROCID=0, but no other task runs beside it.
        if not (super().is_present() and self.text(self.size_variable)):
            return False
        return 0 <= self._step() <= _LAST_NORMAL_STEP

    def host(self) -> str | None:
        return self.read(self.leader_variable, lambda _: parse_host(self._leading_node()))

    def rank_at_own_address(self) -> int | Literal["auto"] | None:
        task, here, leader = self.rank(), self.text("SLURMD_NODENAME"), self._leading_node()
        if here == leader and self.text("SLURM_LOCALID") == "0":
            return 0
        if task != 0 or here == leader or not has_host(self.text(self.leader_variable), here):
            return task
        text = (
            f"Slurm does not tell the other tasks that task 0 is on {here}, so the first task on "
            f"{leader} leads, and task 0 takes its rank. To keep Slurm's numbers, set "
            f"TRIO_REPLICA_ADDR={here} for every task"
        )
        log(logger, logging.WARNING, text)
        return "auto"  # We are not told that task's number, but it is the only rank left.

    def spans_hosts(self) -> bool | None:
        nodes = self.read("SLURM_STEP_NUM_NODES", parse_integer)
        return nodes > 1 if nodes else None

    def name(self) -> str | None:
        if not (job := self.text("SLURM_JOB_ID")):
            return None
        # Ranks that each have an srun of their own share the job, but not the step.
        return job if self.text(self.size_variable) == "1" else f"{job}.{self._step()}"

    def shared_name(self, nnodes: int) -> str | None:
        tasks = self.text(self.size_variable)
        needs_other_steps = tasks.isdecimal() and nnodes > int(tasks)
        return self.text("SLURM_JOB_ID") if needs_other_steps else self.name()

    def default_port(self) -> int:
        # The hash scatters jobs. Steps are spaced out, to leave room for ports next to this one.
        job = self.read("SLURM_JOB_ID", parse_integer) or 0
        return _PORTS[(zlib.crc32(b"%d" % job) + 7 * self._step()) % len(_PORTS)]

    def _step(self) -> int:
        return self.read("SLURM_STEP_ID", parse_integer) or 0

    def _leading_node(self) -> str:
        hosts = self.text(self.leader_variable)
        first = first_host(hosts)
        for part in range(_MOST_PARTS):
            # sbatch and salloc write HET_GROUP. An srun that allocates writes only the older word.
            variables = [f"SLURM_JOB_NODELIST_{word}_GROUP_{part}" for word in ("HET", "PACK")]
            if not (variable := next(filter(self.text, variables), None)):
                break
            # Tasks are numbered part by part, but a step may leave parts out.
            if (node := self.read(variable, first_host)) and has_host(hosts, node):
                return node
        return first
