"""Which signals stop the children, and passing one on without killing their helpers.

A wrapper script passes nothing on, so a signal must go to the whole group. But suppose that a
script saves on SIGUSR2, and has data loaders that know nothing of that signal. They would die of
it, and the script with them. So a process is spared a signal that would kill it, if one of its
ancestors in the group is prepared for that signal.
"""

import os
import re
import signal
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from trio_replica import Child

from ..options import flag, listed, seconds_or_zero
from ..plumbing import quoted

_SHELLS = ("sh", "ash", "bash", "busybox", "dash", "ksh", "zsh")
# Programs expect these to reach the whole group, as they do from a keyboard.
_FOR_EVERYONE = (signal.SIGINT, signal.SIGQUIT, signal.SIGKILL)
# These cannot be caught, or tell of the launcher's own faults, children or terminal.
_NEVER_ENDING = re.compile(
    "SIG(KILL|STOP|SEGV|BUS|FPE|ILL|PIPE|XFSZ|CHLD|CONT|TSTP|TTIN|TTOU|WINCH)"
)


def _parse_signals(text: str) -> frozenset[int]:
    numbers = set()
    for name in listed([text]) or [text]:
        number = signal.Signals.__members__.get("SIG" + name.upper().removeprefix("SIG"))
        if number is None or _NEVER_ENDING.fullmatch(number.name):
            raise ValueError(
                f"name signals that can end the job, as in SIGTERM,SIGUSR1, not {quoted(name)}"
            )
        numbers.add(number)
    return frozenset(numbers)


@dataclass(frozen=True, kw_only=True)
class StoppingOptions:
    grace: float = flag(
        30,  # As in torchrun. A checkpoint takes a while, and vLLM's workers take 15 s to exit.
        seconds_or_zero,
        "SECONDS",
        "Time between SIGTERM and SIGKILL. torchrun calls it --shutdown-timeout. If a child is "
        "still a shell a second after SIGTERM, its whole process group gets that too.",
    )
    signals_to_handle: frozenset[int] = flag(
        frozenset([signal.SIGQUIT]),
        _parse_signals,
        "NAME,...",
        "The signals that end the job, as SIGTERM and SIGINT always do. SIGINT and SIGQUIT go to "
        "each child's whole process group. [default: SIGQUIT]",
    )

    def ends_the_job(self, number: int) -> bool:
        """Any other signal is only passed on."""
        return number in (signal.SIGTERM, signal.SIGINT, *self.signals_to_handle)


@dataclass(frozen=True)
class _Member:
    parent: int
    is_prepared: bool  # It catches, blocks or ignores the signal.


def forward(child: Child, number: int) -> None:
    group = {} if number in _FOR_EVERYONE else _read_group(child, number)
    spared = {pid for pid in group if _should_spare(pid, group)}
    if not spared:
        child.send_signal(number, group=True)
        return
    for pid in group.keys() - spared:
        with suppress(OSError):  # It has gone since we looked.
            if os.getpgid(pid) == child.pid:
                os.kill(pid, number)


def is_a_shell(pid: int, program: str = "") -> bool:
    """`program` is what it was started as, for systems that have no /proc."""
    with suppress(OSError):  # A script may have a name of its own, or have gone on to `exec`.
        program = os.readlink(f"/proc/{pid}/exe")
    return os.path.basename(program) in _SHELLS


def _should_spare(pid: int, group: dict[int, _Member]) -> bool:
    if group[pid].is_prepared:
        return False
    for _ in group:  # A bound on the climb: /proc is no snapshot, so parents may form a circle.
        if (pid := group[pid].parent) not in group:
            break
        # A shell does not count, since it runs a trap only once its command has exited.
        if group[pid].is_prepared and not is_a_shell(pid):
            return True
    return False


def _read_group(child: Child, number: int) -> dict[int, _Member]:
    """Empty where /proc is missing or belongs to another pid namespace."""
    group: dict[int, _Member] = {}
    with suppress(OSError):
        if child.returncode is None and os.readlink("/proc/self") == str(os.getpid()):
            for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
                with suppress(OSError, KeyError):
                    if os.getpgid(pid) == child.pid:
                        group[pid] = _read_member(pid, number)
    return group


def _read_member(pid: int, number: int) -> _Member:
    lines = Path(f"/proc/{pid}/status").read_bytes().split(b"\n")
    fields = dict(line.partition(b":")[::2] for line in lines)
    masks = (int(fields[name], 16) for name in (b"SigCgt", b"SigBlk", b"SigIgn"))
    return _Member(int(fields[b"PPid"]), any(mask >> (number - 1) & 1 for mask in masks))
