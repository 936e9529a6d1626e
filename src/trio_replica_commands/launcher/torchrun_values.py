"""What the values of torchrun's flags and variables come to, apart from the rendezvous.

A value that we cannot use raises `ValueError`, whether it came from a flag or from a variable.
"""

import ipaddress
import math
import os
import re
import signal
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import trio

from trio_replica import Rendezvous
from trio_replica._util.address import parse_host
from trio_replica_commands.plumbing import quoted

from . import devices, program
from .job import OutputSettings
from .lookup import look_up
from .run_options import RunOptions
from .torchrun import variable_for, warn_ignored, with_variable

T = TypeVar("T")

_JOB_GRACE = 30  # As in torchrun, since saving a checkpoint takes a while.
_SERVER_GRACE = 10
_ENDING_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGQUIT)
# These cannot be caught, or tell of the launcher's own faults, children or terminal.
_NEVER_ENDING = re.compile(
    "SIG(KILL|STOP|SEGV|BUS|FPE|ILL|PIPE|XFSZ|CHLD|CONT|TSTP|TTIN|TTOU|WINCH)"
)
_STREAMS = {
    "0": frozenset[str](),
    "1": frozenset({"stdout"}),
    "2": frozenset({"stderr"}),
    "3": frozenset({"stdout", "stderr"}),
}


def _read(flag: str, text: str | None, parse: Callable[[str], T], *variables: str) -> T | None:
    """Parse the flag's value, or else that of the first variable that is set, from PET_ on."""
    name = flag
    if text is None:
        are_set = [n for n in (variable_for(flag), *variables) if os.environ.get(n, "").strip()]
        if not are_set:
            return None
        name, text = are_set[0], os.environ[are_set[0]]
    try:
        return parse(text)
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None


def _read_switch(flag: str, is_given: bool, turn_on: Callable[[], T]) -> T | None:
    def parse(text: str) -> T | None:
        if not text.strip().isdecimal():
            raise ValueError(f"expected 1 or 0, not {quoted(text)}")
        return turn_on() if int(text) else None

    return _read(flag, "1" if is_given else None, parse)


# Starting the children


def run_path(given: RunOptions) -> bool:
    return bool(_read_switch("--run-path", given.run_path, lambda: True))


def visible_devices(given: RunOptions, nproc: int) -> tuple[str, ...] | None:
    return _read_switch(
        "--virtual-local-rank", given.virtual_local_rank, lambda: devices.one_gpu_each(nproc)
    )


def bound_cpus(given: RunOptions, nproc: int) -> tuple[str, ...] | None:
    return _read(
        "--numa-binding",
        given.numa_binding,
        lambda mode: devices.cpus_near_gpus(mode.strip(), nproc, program.python()),
    )


def local_addr(given: RunOptions, rendezvous: Rendezvous) -> str | None:
    """The IP address that `--local-addr` names."""
    if given.local_addr is None:
        return None
    name = with_variable("--local-addr")
    try:
        host = parse_host(given.local_addr.strip())
        if rendezvous.multi and given.rdzv_backend != "c10d":
            advice = "as in torchrun, it counts only under --rdzv-backend c10d; use --master-addr"
            warn_ignored(name, advice)
            return None
        return _address_to_dial(host)
    except ValueError as error:
        advice = "give an address of this node that other nodes can dial"
        raise ValueError(f"{name}: {error}; {advice}") from None


def _address_to_dial(host: str) -> str:
    found = look_up(host, lambda host: trio.socket.getaddrinfo(host, None))
    addresses = [ipaddress.ip_address(entry[4][0]) for entry in found]
    best = min(addresses, key=lambda ip: (ip.is_loopback, ip.is_link_local, ip.version))
    if best.is_unspecified or (best.version == 6 and best.is_link_local):
        raise ValueError(f"{best} does not say which host is meant")
    return str(best)


# Stopping them


def grace(given: RunOptions) -> float:
    if given.grace is not None and given.shutdown_timeout is None:
        return given.grace
    variable = "TORCH_ELASTIC_SHUTDOWN_TIMEOUT"
    seconds = _read("--shutdown-timeout", given.shutdown_timeout, _parse_seconds, variable)
    if given.grace not in (None, seconds):
        raise ValueError("--shutdown-timeout is the same as --grace; keep one")
    if seconds is None:
        return _SERVER_GRACE if given.serve else _JOB_GRACE
    return seconds


def _parse_seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 <= seconds < math.inf:
        raise ValueError(f"give a number of seconds, 0 or more, not {quoted(text)}")
    return seconds


def signals(given: RunOptions) -> tuple[int, ...]:
    chosen = _read("--signals-to-handle", given.signals_to_handle, _parse_signals)
    return chosen or _ENDING_SIGNALS


def _parse_signals(text: str) -> tuple[int, ...]:
    numbers = []
    for name in text.replace(",", " ").split() or [text]:
        number = signal.Signals.__members__.get("SIG" + name.upper().removeprefix("SIG"))
        if number is None or _NEVER_ENDING.fullmatch(number.name):
            raise ValueError(
                f"name signals that can end the job, as in SIGTERM,SIGUSR1, not {quoted(name)}"
            )
        if number not in numbers:
            numbers.append(number)
    return tuple(numbers)


# Their output


def output_settings(given: RunOptions, nproc: int) -> OutputSettings:
    if given.log_dir and given.log_dir != os.devnull:
        _check_log_dir(given.log_dir)
    tee = _streams("--tee", given.tee, nproc)
    redirects = _streams("--redirects", given.redirects or "0", nproc)
    stdout_filters = _read("--duplicate-stdout-filters", given.duplicate_stdout_filters, _filters)
    stderr_filters = _read("--duplicate-stderr-filters", given.duplicate_stderr_filters, _filters)
    return OutputSettings(
        log_dir=given.log_dir,
        prefix_all=given.local or (any(tee) and ":" not in given.tee),
        tee=tee,
        redirects=tuple(hidden - teed for hidden, teed in zip(redirects, tee, strict=True)),
        local_ranks_filter=_local_ranks(given.local_ranks_filter),
        duplicate_stdout_filters=stdout_filters or (),
        duplicate_stderr_filters=stderr_filters or (),
        prefix_template=os.environ.get("TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE") or None,
    )


def _check_log_dir(log_dir: str) -> None:
    """The folder is made only once the job runs, so look at the nearest one that is there."""
    path = Path(log_dir).absolute()
    nearest = next(each for each in (path, *path.parents) if os.path.lexists(each))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        raise ValueError(
            f"{with_variable('--log-dir')}: {quoted(str(nearest))} is not a folder that we may "
            "write in; choose another place"
        )


def _streams(flag: str, text: str, nproc: int) -> tuple[frozenset[str], ...]:
    """One code for every local rank, or a map such as `0:3,1:2`, in which the rest get 0."""
    compact = "".join(text.split())
    if re.fullmatch(r"[0-9]{1,9}:[0-3](,[0-9]{1,9}:[0-3])*", compact):
        codes = {int(rank): code for rank, code in re.findall("([0-9]+):(.)", compact)}
        return tuple(_STREAMS[codes.get(local_rank, "0")] for local_rank in range(nproc))
    if compact not in _STREAMS:
        raise ValueError(
            f"{with_variable(flag)} takes 0, 1 (stdout), 2 (stderr), 3 (both), or a map such as "
            f"0:3,1:2, not {quoted(text)}"
        )
    return (_STREAMS[compact],) * nproc


def _local_ranks(text: str | None) -> frozenset[int] | None:
    if text is None:
        return None
    try:
        return frozenset(map(int, text.split(",")))
    except ValueError:
        name = with_variable("--local-ranks-filter")
        raise ValueError(f"{name} takes local ranks, as in 0,1, not {quoted(text)}") from None


def _filters(text: str) -> tuple[str, ...]:
    """Commas separate them, and two commas stand for one."""
    return tuple(item.replace(",,", ",") for item in re.findall("(?:,,|[^,])+", text))
