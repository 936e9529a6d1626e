"""Checks on what `open_child` and `Child` are given, with errors that say what to pass instead."""

import os
import signal
import subprocess
from collections.abc import Iterable, Mapping, Sequence
from typing import Protocol

from .seam import Command


class HasFileno(Protocol):
    def fileno(self) -> int: ...


Word = str | bytes | os.PathLike[str] | os.PathLike[bytes]
Redirection = int | HasFileno | None


def check_command(
    command: Sequence[Word],
    *,
    env: Mapping[str, str] | None,
    cwd: Word | None,
    stdin: Redirection,
    stdout: Redirection,
    stderr: Redirection,
    pass_fds: Iterable[int],
    ignore_signals: Iterable[int],
) -> Command:
    return Command(
        argv=_argv(command),
        env=None if env is None else _environment(env),
        cwd=None if cwd is None else _text("cwd", cwd),
        stdin=_redirection("stdin", stdin),
        stdout=_redirection("stdout", stdout),
        stderr=_redirection("stderr", stderr),
        pass_fds=tuple(_descriptor("each of pass_fds", fd) for fd in _many("pass_fds", pass_fds)),
        ignore_signals=tuple(map(_ignorable, _many("ignore_signals", ignore_signals))),
    )


def check_signal(number: int) -> int:
    if isinstance(number, bool) or not isinstance(number, int):
        raise TypeError(f"a signal is a number, such as signal.SIGTERM, not {number!r}")
    if not 0 <= number < signal.NSIG:
        raise ValueError(f"there is no signal {number}; use a constant of the signal module")
    return int(number)


def _argv(command: Sequence[Word]) -> tuple[str, ...]:
    if isinstance(command, str | bytes | os.PathLike) or not isinstance(command, Sequence):
        raise TypeError(
            f"command must be a list such as ['sleep', '60'], not a {type(command).__name__}. "
            "No shell is involved: split a line with shlex.split(), or pass ['sh', '-c', line]."
        )
    argv = tuple(_text(f"command[{index}]", word) for index, word in enumerate(command))
    if not argv or not argv[0]:
        raise ValueError("command must start with the program to run, such as ['sleep', '60']")
    return argv


def _environment(env: Mapping[str, str]) -> dict[str, str]:
    if not isinstance(env, Mapping):
        raise TypeError(f"env must be a dict of strings, not a {type(env).__name__}")
    checked = {}
    for key, value in env.items():
        name = _text("each name in env", key)
        if not name or "=" in name:
            raise ValueError(f"a name in env cannot be empty or contain '=', as {name!r} does")
        checked[name] = _text(f"env[{name!r}]", value)
    return checked


def _text(what: str, value: Word) -> str:
    """The errors leave the value out, since it may be a secret."""
    if not isinstance(value, str | bytes | os.PathLike):
        raise TypeError(f"{what} must be a string or a path, not {type(value).__name__}")
    try:
        encoded = os.fsencode(value)
    except UnicodeEncodeError as error:
        raise ValueError(f"{what} cannot be encoded for a program: {error.reason}") from None
    if b"\0" in encoded:
        raise ValueError(f"{what} contains a NUL byte, which cannot be passed to a program")
    return os.fsdecode(value)


def _redirection(name: str, target: Redirection) -> int | None:
    if target is None:
        return None
    if isinstance(target, int):
        if target == subprocess.STDOUT and name != "stderr":
            raise ValueError(f"only stderr can be subprocess.STDOUT, not {name}")
        if target in (subprocess.PIPE, subprocess.DEVNULL, subprocess.STDOUT):
            return target
        return _descriptor(name, target)
    try:
        return _descriptor(name, target.fileno())
    except (AttributeError, OSError):  # `io.BytesIO` has the method, but raises.
        raise TypeError(
            f"{name} must be None, subprocess.PIPE, subprocess.DEVNULL, a file descriptor or an "
            f"open file that has one, not {type(target).__name__}"
        ) from None


def _descriptor(what: str, fd: int) -> int:
    if isinstance(fd, bool) or not isinstance(fd, int):
        raise TypeError(f"{what} must be a file descriptor, not {fd!r}")
    if not 0 <= fd < 2**31:
        raise ValueError(f"{what} must be an open file descriptor, not {fd}")
    return fd


def _many(name: str, values: Iterable[int]) -> Iterable[int]:
    if isinstance(values, str | bytes) or not isinstance(values, Iterable):
        raise TypeError(f"{name} must be a list of numbers, not {values!r}")
    return values


def _ignorable(number: int) -> int:
    if check_signal(number) in (signal.SIGKILL, signal.SIGSTOP) or (
        number not in signal.valid_signals()
    ):
        raise ValueError(f"signal {int(number)} cannot be ignored; take it out of ignore_signals")
    return int(number)
