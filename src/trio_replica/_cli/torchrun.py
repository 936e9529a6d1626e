"""torchrun's flags and PET_ variables for `run`, and what they come to in our terms."""

import logging
import os
import re
import signal
import sys
from typing import Any

import click

from trio_replica._launcher.job import OutputSettings
from trio_replica._util.address import MAX_PORT
from trio_replica._util.logs import log

from .options import Command, Seconds, option
from .run_options import RunOptions

logger = logging.getLogger("trio_replica.run")

_NO_EFFECT = ("monitor-interval", "start-method")
_USUAL_SIGNALS = "SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1,SIGUSR2"
_STREAMS = {
    "0": frozenset[str](),
    "1": frozenset({"stdout"}),
    "2": frozenset({"stderr"}),
    "3": frozenset({"stdout", "stderr"}),
}


def _pet(*names: str, **settings: Any) -> Any:
    variable = "PET_" + names[0].removeprefix("--").replace("-", "_").upper()
    return option(*names, envvar=variable, **settings)


def options(command: Command) -> Command:
    added = [
        _pet("--nproc-per-node", default="1", metavar="N|auto|cpu|gpu", help="Children per node."),
        option("--master-addr", metavar="HOST", help="The leader's host, in place of --addr."),
        _pet(
            "--master-port",
            type=click.IntRange(0, MAX_PORT),
            metavar="PORT",
            help="The children's MASTER_PORT. The rendezvous is 100 above, unless --addr says.",
        ),
        option("--rdzv-endpoint", metavar="HOST[:PORT]", help="Both of the above in one."),
        _pet("--rdzv-id", metavar="NAME", help="The same as --name."),
        _pet("--rdzv-backend", metavar="static|c10d", help="Accepted; each node needs a rank."),
        _pet("--standalone", is_flag=True, help="Be a single node, whatever the scheduler says."),
        _pet("--module", "-m", is_flag=True, help="COMMAND is a Python module."),
        _pet("--no-python", is_flag=True, help="Run COMMAND itself, even if it ends in .py."),
        _pet(
            "--log-dir",
            type=click.Path(file_okay=False, writable=True),
            help="Also keep each child's output under this folder.",
        ),
        _pet("--tee", "-t", metavar="N", help="Prefix stdout (1), stderr (2) or both (3)."),
        _pet("--redirects", "-r", metavar="N", help="Send those to files alone."),
        _pet("--local-ranks-filter", metavar="N,...", help="Show only these local ranks' output."),
        _pet("--duplicate-stdout-filters", hidden=True),
        _pet("--duplicate-stderr-filters", hidden=True),
        _pet("--shutdown-timeout", type=Seconds(zero=True), hidden=True),
        _pet("--signals-to-handle", hidden=True),
        _pet("--rdzv-conf", hidden=True),
        _pet("--local-addr", hidden=True),
        _pet("--role", default="default", metavar="NAME", help="The children's ROLE_NAME."),
        *(_pet(f"--{name}", hidden=True) for name in _NO_EFFECT),
    ]
    for add in reversed(added):
        command = add(command)
    return command


def name_unused(given: RunOptions) -> None:
    if unused := [f"--{name}" for name in _NO_EFFECT if getattr(given, name.replace("-", "_"))]:
        log(logger, logging.WARNING, f"ignoring torchrun's {', '.join(unused)}")


def grace(given: RunOptions) -> float:
    for seconds in given.grace, given.shutdown_timeout:
        if seconds is not None:
            return seconds
    if (text := os.environ.get("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "").strip()).isdecimal():
        return float(text)
    return 10 if given.serve else 30


def signals(given: RunOptions) -> tuple[int, ...]:
    names = (given.signals_to_handle or _USUAL_SIGNALS).replace(",", " ").split()
    try:
        return tuple(dict.fromkeys(signal.Signals[name] for name in names))
    except KeyError as error:
        raise ValueError(f"--signals-to-handle takes names such as SIGTERM, not {error}") from None


def output_settings(given: RunOptions, nproc: int) -> OutputSettings:
    tee = _streams(given.tee or "0", nproc)
    redirects = _streams(given.redirects or "0", nproc)
    shown = frozenset(map(int, re.findall("[0-9]+", given.local_ranks_filter or "")))
    return OutputSettings(
        log_dir=given.log_dir,
        tee=tee,
        redirects=tuple(hidden - teed for hidden, teed in zip(redirects, tee, strict=True)),
        local_ranks_filter=shown or None,
        duplicate_stdout_filters=_filters(given.duplicate_stdout_filters or ""),
        duplicate_stderr_filters=_filters(given.duplicate_stderr_filters or ""),
        prefix_template=os.environ.get("TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE") or None,
    )


def _streams(text: str, nproc: int) -> tuple[frozenset[str], ...]:
    if ":" not in text:
        return (_STREAMS.get(text, _STREAMS["3"]),) * nproc
    by_rank = {int(rank): code for rank, code in re.findall("([0-9]+):([0-3])", text)}
    return tuple(_STREAMS[by_rank.get(rank, "0")] for rank in range(nproc))


def _filters(text: str) -> tuple[str, ...]:
    """Commas separate them, and two commas stand for one."""
    return tuple(item.replace(",,", ",") for item in re.findall("(?:,,|[^,])+", text))


def python() -> str:
    return os.environ.get("PYTHON_EXEC") or sys.executable


def full_command(given: RunOptions) -> list[str]:
    command = list(given.command)
    if not command[0].strip():
        raise ValueError("the command is empty; is a variable unset?")
    if given.module and given.no_python:
        raise ValueError("-m runs a Python module, so it cannot go with --no-python")
    if given.module:
        return [python(), "-u", "-m", *command]
    if command[0].endswith(".py") and not given.no_python:
        return [python(), "-u", *command]
    return command


def script_name(given: RunOptions) -> str:
    """`train.py` for `python -u train.py`, and `pkg.train` for `python -m pkg.train`."""
    program, *arguments = given.command
    if not re.fullmatch(r"(python|pypy)[0-9.]*t?", os.path.basename(program)):
        return program
    words = iter(arguments)
    for word in words:
        if not word.startswith("-"):
            return word
        if word in ("-W", "-X"):
            next(words, None)  # These take a value.
        elif module := re.fullmatch(r"-[bBdEiIOPqsSuv]*m(.*)", word):
            return module[1] or next(words, program)
        elif not re.fullmatch(r"-[bBdEiIOPqsSuv]+|-[WX].+", word):
            break  # Such as -c, whose program has no name.
    return program
