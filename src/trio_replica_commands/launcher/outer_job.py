"""What started this launcher: a scheduler, or another launcher."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from trio_replica._config.environment import Torchrun, find_sources
from trio_replica._config.slurm import Slurm

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class OuterJob:
    """A field is `None` if it is unknown."""

    label: str = ""
    rank: int | None = None
    size: int | None = None
    gives_size: bool = False  # True even if the size is malformed.
    spans_hosts: bool | None = None
    is_ours: bool = False  # We are the child of a `trio-replica run`.
    is_interactive: bool = False  # Somebody typed this line into the shell of `srun --pty`.
    crowding: str | None = None  # Says so, if Slurm started more than one task on a node.


def find_outer_job() -> OuterJob:
    tasks, nodes = _slurm_counts()
    own, *schedulers = find_sources(os.environ)
    if not schedulers:
        return OuterJob()
    [source] = schedulers
    is_ours = isinstance(source, Torchrun) and (own.name() or "").startswith("run-")
    rank, size = _unless_malformed(source.rank), _unless_malformed(source.nnodes)
    # With another size than the step's, something within the step started us, such as mpirun.
    is_crowded = nodes < tasks == size
    crowding = f"Slurm started {tasks} tasks on {nodes} node{'' if nodes == 1 else 's'}"
    return OuterJob(
        label="the launcher that started this one" if is_ours else source.label,
        rank=rank if isinstance(rank, int) else None,
        size=size,
        gives_size=bool(source.text(source.size_variable)),
        spans_hosts=_unless_malformed(source.spans_hosts),
        is_ours=is_ours,
        is_interactive=isinstance(source, Slurm) and rank == 0 and _typed_at_slurms_terminal(),
        crowding=crowding if is_crowded else None,
    )


def _unless_malformed(read: Callable[[], T]) -> T | None:
    """A flag may override the variable. If none does, resolving the rendezvous reports it."""
    try:
        return read()
    except ValueError:
        return None


def _typed_at_slurms_terminal() -> bool:
    # `srun --pty COMMAND` runs COMMAND on every task, and task 0 leads the terminal's session. Only
    # an interactive shell then starts its commands in process groups of their own.
    return bool(os.environ.get("SLURM_PTY_PORT")) and os.getpgrp() != os.getsid(0)


def _slurm_counts() -> tuple[int, int]:
    """The tasks and nodes of the step that we are in, or zeros."""
    tasks, nodes = (os.environ.get(f"SLURM_STEP_NUM_{what}", "") for what in ("TASKS", "NODES"))
    return (int(tasks), int(nodes)) if tasks.isdecimal() and nodes.isdecimal() else (0, 0)
