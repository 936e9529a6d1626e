"""The program that `run` starts: its whole command line, and what to call it in messages."""

import os
import re
import shlex
import sys
from collections.abc import Iterable, Sequence

from .job import Program
from .run_options import RunOptions

_PYTHON = re.compile(r"(python|pypy)[0-9.]*t?")
_SHELL = re.compile(r"(a|ba|da|k|z)?sh")


def python() -> str:
    return os.environ.get("PYTHON_EXEC") or sys.executable


def programs(given: RunOptions, *, run_path: bool) -> tuple[Program, Program]:
    """The leader's, and the workers'."""
    leaders = Program(command=_full_command(given, run_path), name=script_name(given.command))
    if given.worker_command is None:
        return leaders, leaders
    words = split_words("--worker-command", [given.worker_command])
    if not words[0].strip():
        raise ValueError("--worker-command names no program; is a variable unset?")
    return leaders, Program(command=_with_python(words, given), name=script_name(words))


def split_words(flag: str, texts: Iterable[str]) -> list[str]:
    try:
        return [word for text in texts for word in shlex.split(text)]
    except ValueError as error:
        raise ValueError(f"{flag} is split into words as a shell would: {error}") from None


def _full_command(given: RunOptions, run_path: bool) -> list[str]:
    command = list(given.command)
    if not command[0].strip():
        raise ValueError("the command is empty; is a variable unset?")
    if run_path:  # As in torchrun, this wins over -m and --no-python.
        return [python(), "-u", *command]
    if given.module and given.no_python:
        raise ValueError("-m runs a Python module, so it cannot go with --no-python")
    if given.module:
        return [python(), "-u", "-m", *command]
    return _with_python(command, given)


def _with_python(command: list[str], given: RunOptions) -> list[str]:
    if command[0].endswith(".py") and not given.no_python:
        return [python(), "-u", *command]
    return command


def script_name(command: Sequence[str]) -> str:
    """`train.py` for `python -u train.py`, and `run.sh` for `bash -e run.sh`."""
    program, *arguments = command
    interpreter = os.path.basename(program)
    if _PYTHON.fullmatch(interpreter):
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
