"""Schedulers whose variables show that they started this process, but are not read for settings.

Some do not name the leader, some do not give the size, and we have run under none of them. With no
settings, each of a job's processes would take itself for a single node. So we refuse, and give the
line that sets our own variables.
"""

import re
from collections.abc import Mapping

_MOST_NODE_FILE_CHARS = 1 << 20

_PALS = """\
export TRIO_REPLICA_ADDR=$(head -n 1 "$PBS_NODEFILE") TRIO_REPLICA_NAME=$PBS_JOBID
export TRIO_REPLICA_NNODES=$(sort -u "$PBS_NODEFILE" | wc -l)
mpiexec -n $TRIO_REPLICA_NNODES --ppn 1 sh -c 'TRIO_REPLICA_RANK=$PALS_RANKID exec COMMAND'"""
_LSF = r"""set -- $(printf '%s %s\n' $LSB_MCPU_HOSTS | cut -d ' ' -f 1)
export TRIO_REPLICA_ADDR=$1 TRIO_REPLICA_NNODES=$#
export TRIO_REPLICA_RANK=auto TRIO_REPLICA_NAME=$LSB_JOBID
blaunch -z "$*" COMMAND"""
_FLUX = r"""flux run -N 4 -n 4 sh -c 'TRIO_REPLICA_ADDR=$(flux hostlist --nth=0 local) \
  TRIO_REPLICA_NNODES=$FLUX_JOB_SIZE TRIO_REPLICA_RANK=$FLUX_TASK_RANK exec COMMAND'"""
_VOLCANO = r"""TRIO_REPLICA_ADDR=${VC_WORKER_HOSTS%%,*} TRIO_REPLICA_NNODES=$VC_WORKER_NUM \
  TRIO_REPLICA_RANK=$VC_TASK_INDEX exec COMMAND"""
_GROVE = r"""TRIO_REPLICA_ADDR=$GROVE_PCSG_NAME-$GROVE_PCSG_INDEX-leader-0.$GROVE_HEADLESS_SERVICE \
  TRIO_REPLICA_NNODES=$GROVE_PCSG_TEMPLATE_NUM_PODS TRIO_REPLICA_RANK=auto exec COMMAND"""


def find_undetected(environ: Mapping[str, str]) -> tuple[str, str] | None:
    """Its name and what to do, if such a scheduler may have started others beside this process."""
    found = _find(environ)
    if found is None:
        return None
    scheduler, where, line = found
    return scheduler, (
        f"{scheduler} started this process, perhaps among others, and its variables are not read "
        f"for the address, rank and size. For a job of several nodes, use this {where}, with your "
        f"program as COMMAND:\n\n{line}"
    )


def explain_undetected(environ: Mapping[str, str]) -> str | None:
    found = find_undetected(environ)
    if found is None:
        return None
    return f"{found[1]}\n\nTo run as a single node, pass nnodes=1 or set TRIO_REPLICA_NNODES=1."


def _find(environ: Mapping[str, str]) -> tuple[str, str, str] | None:
    """The scheduler's name, where its line goes, and the line.

    Each is known by a variable that only its tasks have, since a job's script runs just once. Task
    0 is refused like the rest, unless it can tell that there are no others.
    """

    def text(variable: str) -> str:
        return environ.get(variable, "").strip()

    if text("FLUX_TASK_RANK") and text("FLUX_JOB_SIZE") != "1":
        return "Flux", "to start the job (here on 4 nodes)", _FLUX

    if text("PALS_RANKID"):  # PALS gives only the number of tasks on this host.
        is_alone_here = text("PALS_RANKID") == "0" and text("PALS_LOCAL_SIZE") == "1"
        if not (is_alone_here and _names_one_host(text("PBS_NODEFILE"))):
            return "PALS", "in the job's script", _PALS

    # LSB_MCPU_HOSTS lists each host and then its number of slots.
    if text("LSF_PM_TASKID") and text("LSB_MCPU_HOSTS").split()[1:] != ["1"]:
        return "LSF's blaunch", "in the job's script", _LSF

    # Volcano's plugin `env` gives the index. Its plugin `svc` gives each task's hosts and size.
    tasks = [name.removesuffix("_HOSTS") for name in environ if re.fullmatch("VC_.+_HOSTS", name)]
    sizes = [text(f"{task}_NUM") for task in tasks if text(f"{task}_NUM") not in ("", "0")]
    if (text("VC_TASK_INDEX") or sizes) and sizes != ["1"]:
        where = (
            "as the container's command (it needs the plugins env and svc, and one task, worker)"
        )
        return "Volcano", where, _VOLCANO

    if text("GROVE_PCSG_TEMPLATE_NUM_PODS") not in ("", "1"):
        return "Grove", "as every pod's command (it needs a clique named leader)", _GROVE
    return None


def _names_one_host(path: str) -> bool:
    try:
        with open(path, encoding="ascii", errors="replace") as file:
            return len(set(file.read(_MOST_NODE_FILE_CHARS).split())) == 1
    except OSError:
        return False
