"""The program that `run` starts: its whole command line, and what to call it in messages."""

import os
import re
import sys

from .run_options import RunOptions

_PYTHON = re.compile(r"(python|pypy)[0-9.]*t?")
_SHELL = re.compile(r"(a|ba|da|k|z)?sh")


def python() -> str:
    return os.environ.get("PYTHON_EXEC") or sys.executable


def full_command(given: RunOptions, *, run_path: bool) -> list[str]:
    command = list(given.command)
    if not command[0].strip():
        raise ValueError("the command is empty; is a variable unset?")
    if run_path:  # As in torchrun, this wins over -m and --no-python.
        return [python(), "-u", *command]
    if given.module and given.no_python:
        raise ValueError("-m runs a Python module, so it cannot go with --no-python")
    if given.module:
        return [python(), "-u", "-m", *command]
    if command[0].endswith(".py") and not given.no_python:
        return [python(), "-u", *command]
    return command


def script_name(command: tuple[str, ...]) -> str:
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
