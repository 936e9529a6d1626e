"""What the values of torchrun's flags and variables come to, apart from the rendezvous.

A variable is inherited, and may have been meant for another program. So one that we cannot use is
named in a warning, where a flag would be an error. The flags for output and `--local-addr` get a
warning too, since the job can run without them.
"""

import ipaddress
import math
import os
import re
import signal
from collections.abc import Callable
from typing import TypeVar

import trio

from trio_replica import Rendezvous
from trio_replica._launcher.job import OutputSettings
from trio_replica._util.address import parse_host, quoted

from . import devices, program
from .lookup import look_up
from .run_options import RunOptions
from .torchrun import variable_for, warn_ignored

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
    """Parse the flag's value, or else that of the first usable variable, starting with PET_."""
    if text is not None:
        try:
            return parse(text)
        except ValueError as error:
            raise ValueError(f"{flag}: {error}") from None
    for name in variable_for(flag), *variables:
        if (text := os.environ.get(name, "")).strip():
            try:
                return parse(text)
            except ValueError as error:
                warn_ignored(name, str(error))
    return None


def _read_switch(flag: str, is_given: bool, turn_on: Callable[[], T]) -> T | None:
    def parse(text: str) -> T | None:
        if not text.strip().isdecimal():
            raise ValueError(f"expected 1 or 0, not {quoted(text)}")
        return turn_on() if int(text) else None

    return _read(flag, "1" if is_given else None, parse)


def _warn_of_value(flag: str, text: str, advice: str) -> None:
    warn_ignored(f"{flag} (or {variable_for(flag)}) {quoted(text)}", advice)


# Starting the children


def run_path(given: RunOptions) -> bool:
    def check() -> bool:
        if not given.run_path and (given.module or not given.command[0].endswith(".py")):
            raise ValueError("the command is no .py file; if it is a script, pass --run-path")
        return True

    return bool(_read_switch("--run-path", given.run_path, check))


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
    if rendezvous.multi and given.rdzv_backend != "c10d":
        advice = "as in torchrun, it counts only under --rdzv-backend c10d; use --master-addr"
        _warn_of_value("--local-addr", given.local_addr, advice)
        return None
    try:
        host = parse_host(given.local_addr.strip())
        found = look_up(host, lambda host: trio.socket.getaddrinfo(host, None))
    except ValueError as error:
        _warn_of_value("--local-addr", given.local_addr, f"{error}; give this node's IP address")
        return None
    addresses = [ipaddress.ip_address(entry[4][0]) for entry in found]
    best = min(addresses, key=lambda ip: (ip.is_loopback, ip.is_link_local, ip.version))
    if best.is_unspecified or (best.version == 6 and best.is_link_local):
        advice = "give an address that other nodes can dial"
        _warn_of_value("--local-addr", given.local_addr, advice)
        return None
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
    """As in torchrun, one bad name does not cost the others."""
    numbers, unusable = [], []
    for name in text.replace(",", " ").split():
        number = signal.Signals.__members__.get("SIG" + name.upper().removeprefix("SIG"))
        if number is None or _NEVER_ENDING.fullmatch(number.name):
            unusable.append(name)
        elif number not in numbers:
            numbers.append(number)
    advice = "name signals that should end the job, as in SIGTERM,SIGUSR1"
    if not numbers:
        raise ValueError(f"{advice}, not {quoted(text)}")
    for name in unusable:
        _warn_of_value("--signals-to-handle", name, advice)
    return tuple(numbers)


# Their output


def output_settings(given: RunOptions, nproc: int) -> OutputSettings:
    tee = _streams("--tee", given.tee, nproc, otherwise="3")
    redirects = _streams("--redirects", given.redirects or "0", nproc, otherwise="0")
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


def _streams(flag: str, text: str, nproc: int, *, otherwise: str) -> tuple[frozenset[str], ...]:
    """One code for every local rank, or a map such as `0:3,1:2`, in which the rest get 0."""
    compact = "".join(text.split())
    if re.fullmatch(r"[0-9]{1,9}:[0-3](,[0-9]{1,9}:[0-3])*", compact):
        codes = {int(rank): code for rank, code in re.findall("([0-9]+):(.)", compact)}
        return tuple(_STREAMS[codes.get(local_rank, "0")] for local_rank in range(nproc))
    if compact not in _STREAMS:
        advice = (
            f"taking {otherwise}; give 0, 1 (stdout), 2 (stderr), 3 (both), or a map as 0:3,1:2"
        )
        _warn_of_value(flag, text, advice)
        compact = otherwise
    return (_STREAMS[compact],) * nproc


def _local_ranks(text: str | None) -> frozenset[int] | None:
    if text is None:
        return None
    try:
        return frozenset(map(int, text.split(",")))
    except ValueError:
        _warn_of_value("--local-ranks-filter", text, "give local ranks, as in 0,1")
        return None


def _filters(text: str) -> tuple[str, ...]:
    """Commas separate them, and two commas stand for one."""
    return tuple(item.replace(",,", ",") for item in re.findall("(?:,,|[^,])+", text))
