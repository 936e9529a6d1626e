"""What the children run: their program, how many they are, and how one of them is started."""

import os
import re
import shlex
import shutil
import signal
import sys
from collections.abc import Iterable, Sequence
from contextlib import AbstractAsyncContextManager, suppress
from dataclasses import dataclass, field
from typing import BinaryIO

from trio_replica import Child, open_child

from ..options import Given, UsageError, flag, one_of, switch
from . import devices

SECRET_VARIABLES = ("TRIO_REPLICA_SECRET", "TRIO_REPLICA_NO_SECRET")
DEFAULT_ROLE = "default"

_PYTHON = re.compile(r"(python|pypy)[0-9.]*t?")
# The second form is pip's, for a Python whose path is long or has a space in it.
_FIRST_LINE = re.compile(r"""#!(?:/bin/sh\n'''exec' (.*) "\$0" "\$@"|(.*))""")
_SHELL = re.compile(r"(a|ba|da|k|z)?sh")


def _python() -> str:
    return os.environ.get("PYTHON_EXEC") or sys.executable


def _split_words(texts: Iterable[str]) -> tuple[str, ...]:
    try:
        return tuple(word for text in texts for word in shlex.split(text))
    except ValueError as error:
        raise ValueError(f"it is split into words as a shell would: {error}") from None


def _parse_worker_command(text: str) -> tuple[str, ...]:
    words = _split_words([text])
    if not words[0].strip():
        raise ValueError("it names no program; is a variable unset?")
    return words


@dataclass(frozen=True, kw_only=True)
class CommandOptions:
    nproc_per_node: int = flag(
        1,
        lambda text: devices.count_processes(text, _python()),
        "N",
        "Children per node: a number, auto, cpu or gpu.",
    )
    module: bool = switch("COMMAND is a Python module.", aliases=["-m"])
    no_python: bool = switch("Run COMMAND itself, even if it ends in .py.")
    run_path: bool = switch(
        "COMMAND is a Python script, whatever its name. This wins over -m and --no-python."
    )
    leader_args: tuple[str, ...] = flag(
        (),
        _split_words,
        "ARGS",
        "Added to COMMAND on the leader, split into words as by a shell. It may be repeated.",
        repeated=True,
    )
    worker_args: tuple[str, ...] = flag(
        (), _split_words, "ARGS", "Added to the workers' command, in the same way.", repeated=True
    )
    worker_command: tuple[str, ...] = flag(
        (),
        _parse_worker_command,
        "'CMD ...'",
        "Workers run this in place of COMMAND. It is split into words, but no shell runs it. A .py "
        "file runs under Python.",
    )
    role: str = flag(
        DEFAULT_ROLE,
        str,
        "NAME",
        "The children's ROLE_NAME. The prefix is then [NAME0]:, with the local rank, or with RANK "
        "under --local.",
    )
    virtual_local_rank: bool = switch("Show each child one GPU, as number 0.")
    numa_binding: str | None = flag(
        None,
        one_of("node", "socket", "exclusive", "core-complex"),
        "MODE",
        "Keep each child on the CPUs that PyTorch 2.13 or 2.14 finds near its GPU: node, socket, "
        "exclusive or core-complex. It needs taskset.",
    )

    def __post_init__(self) -> None:
        if self.module and self.no_python and not self.run_path:
            raise ValueError("-m runs a Python module, so it cannot go with --no-python")


@dataclass(frozen=True)
class Program:
    words: list[str]  # They may hold placeholders.
    name: str  # What messages call it: its script or module, not the interpreter.


@dataclass(frozen=True, kw_only=True)
class Command:
    """What the options come to, before the nodes have met."""

    typed: tuple[str, ...]  # Without the path of a Python that we put before it.
    leaders: Program
    workers: Program
    has_two_programs: bool  # If not, the roles differ at most in their arguments.
    nproc: int
    role: str
    environ: dict[str, str] = field(repr=False)  # What every child of every attempt has.
    # For each local rank, if the user asked for it: the one GPU that it sees, and its list of CPUs.
    visible_devices: tuple[str, ...] | None
    bound_cpus: tuple[str, ...] | None
    ignored_signals: tuple[int, ...]

    def program(self, node_rank: int) -> Program:
        return self.leaders if node_rank == 0 else self.workers

    def lasting_environ(self, local_rank: int) -> dict[str, str]:
        """The part of a child's environment that is known before any assembly."""
        if self.visible_devices:
            device = self.visible_devices[local_rank]
            return self.environ | {"LOCAL_RANK": "0", "CUDA_VISIBLE_DEVICES": device}
        return self.environ | {"LOCAL_RANK": str(local_rank)}

    def open_cold(
        self,
        local_rank: int,
        argv: list[str],
        environ: dict[str, str],
        stdout: BinaryIO | int | None,
        stderr: BinaryIO | int | None,
        pass_fds: tuple[int, ...] = (),
    ) -> AbstractAsyncContextManager[Child]:
        """Start a child. Leaving the block kills at once, so it is for the caller to give grace."""
        # A program that is missing must fail as itself, since that rules out a restart.
        if self.bound_cpus and shutil.which(argv[0]):
            argv = ["taskset", "-c", self.bound_cpus[local_rank], *argv]
        return open_child(
            argv,
            env=environ,
            stdout=stdout,
            stderr=stderr,
            pass_fds=pass_fds,
            ignore_signals=self.ignored_signals,
            grace=0,
        )


def read_command(
    given: Given, words: Sequence[str], environ: dict[str, str], *, serve: bool
) -> Command:
    """`environ` is ours, with whatever other features want every child to have."""
    options = given.read(CommandOptions)
    nproc = options.nproc_per_node
    if not words:
        raise UsageError("give a COMMAND to run, after the options")
    if not words[0].strip():
        raise UsageError("the command is empty; is a variable unset?")

    def under_python(words: Sequence[str]) -> list[str]:
        is_a_script = words[0].endswith(".py") and not options.no_python
        return [_python(), "-u", *words] if is_a_script else list(words)

    if options.run_path:  # As in torchrun, this wins over -m and --no-python.
        leaders = [_python(), "-u", *words]
    elif options.module:
        leaders = [_python(), "-u", "-m", *words]
    else:
        leaders = under_python(words)
    workers = under_python(options.worker_command) if options.worker_command else leaders

    visible_devices = bound_cpus = None
    if options.virtual_local_rank:
        with given.blaming("--virtual-local-rank"):
            visible_devices = devices.one_gpu_each(nproc)
    if options.numa_binding:
        with given.blaming("--numa-binding"):
            bound_cpus = devices.cpus_near_gpus(options.numa_binding, nproc, _python())

    unless_set = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1"}
    if nproc > 1:
        unless_set["OMP_NUM_THREADS"] = "1"
    ours = {"ROLE_NAME": options.role, "LOCAL_WORLD_SIZE": str(nproc)}
    return Command(
        typed=tuple(words),
        leaders=Program([*leaders, *options.leader_args], script_name(words)),
        workers=Program(
            [*workers, *options.worker_args], script_name(options.worker_command or words)
        ),
        has_two_programs=workers != leaders,
        nproc=nproc,
        role=options.role,
        environ=unless_set | environ | ours,
        visible_devices=visible_devices,
        bound_cpus=bound_cpus,
        # Slurm may send the signal that asks us for a drain to every process of the step.
        ignored_signals=(signal.SIGUSR1,) if serve and "SLURM_STEP_ID" in os.environ else (),
    )


def with_secret(environ: dict[str, str], secret: str | None) -> dict[str, str]:
    """For a replica of the children's own. To have both of these variables is an error."""
    others = {name: value for name, value in environ.items() if name not in SECRET_VARIABLES}
    if secret is None:
        return others | {"TRIO_REPLICA_NO_SECRET": "1"}
    return others | {"TRIO_REPLICA_SECRET": secret}


def is_python(program: str) -> bool:
    return bool(_PYTHON.fullmatch(os.path.basename(program)))


def with_its_interpreter(command: list[str], environ: dict[str, str]) -> list[str]:
    """For a script such as `vllm`, put first the words that its `#!` line gives."""
    program = shutil.which(command[0], path=environ.get("PATH"))
    if program is None or is_python(program):
        return command
    with suppress(OSError, ValueError), open(program, "rb") as file:
        line = _FIRST_LINE.match(os.fsdecode(file.read(4096)))
        if line:
            words = shlex.split(line[1] or line[2] or "")
            if words and os.path.basename(words[0]) == "env":
                words = [word for word in words[1:2] if word != "-S"] + words[2:]
            return [*words, program, *command[1:]]
    return command


def script_name(command: Sequence[str]) -> str:
    """`train.py` for `python -u train.py`, and `run.sh` for `bash -e run.sh`."""
    program, *arguments = command
    interpreter = os.path.basename(program)
    if is_python(program):
        return _python_script(arguments) or interpreter
    if _SHELL.fullmatch(interpreter):
        return _shell_script(arguments) or interpreter
    return program


def _python_script(arguments: list[str]) -> str | None:
    words = iter(arguments)
    for word in words:
        if not word.startswith("-"):
            return word
        if word in ("-W", "-X"):
            next(words, None)  # These take a value.
        elif module := re.fullmatch(r"-[bBdEiIOPqsSuv]*m(.*)", word):
            return module[1] or next(words, None)
        elif not re.fullmatch(r"-[bBdEiIOPqsSuv]+|-[WX].+", word):
            break  # Such as -c, whose program has no name.
    return None


def _shell_script(arguments: list[str]) -> str | None:
    words = iter(arguments)
    for word in words:
        if not word.startswith(("-", "+")):
            return word
        if not re.fullmatch(r"[-+][eluvx]*o?", word):
            break
        if word.endswith("o"):
            next(words, None)  # As in `-o pipefail`.
    return None
