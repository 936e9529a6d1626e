"""Commands that no restart would get running.

When the program itself is missing, starting it fails, and that is plain to see. But often the
program is Python, a shell or `env`, which starts well and then cannot find what it is to run. The
exit code does not tell, since any script may exit with 1, 2 or 127. So we look for that program's
own complaint about a word of the very command that we gave it. Where there is doubt, we restart.
"""

import errno
import os
import re
import shutil
from collections.abc import Sequence

# A missing or unfit command stays so. A lack of memory or of processes may pass.
LASTING_ERRNOS = (
    errno.ENOENT,
    errno.ENOTDIR,
    errno.EACCES,
    errno.EPERM,
    errno.ENOEXEC,
    errno.ELOOP,
    errno.ENAMETOOLONG,
    errno.E2BIG,
)

_PYTHON_SAYS = (
    r"\S+: can't open file '(?P<name>.+)': \[Errno (2|13|20)\] .+",
    r"\S+: can't find '__main__' module in '(?P<name>.+)'",
    r"\S+: No module named (?P<name>[\w.-]+)",
    r"\S+: No module named \S+; '(?P<name>.+)' is a package and cannot be directly executed",
    # The module that is missing must be its own package, and not one that the package imports.
    r"\S+: Error while finding module specification for '(?P<name>(?P<package>.+)\..+)' "
    r"\(ModuleNotFoundError: No module named '(?P=package)'\).*",
)
_REASON = "(No such file( or directory)?|Permission denied|Is a directory|(command )?not found)"
_OTHERS_SAY = (
    rf"\S*sh: (line )?(\d+: )?(exec: |cannot open )?(?P<name>.+): {_REASON}",
    rf"\S*env: \W?(?P<name>.+?)['\N{{RIGHT SINGLE QUOTATION MARK}}]?: {_REASON}",
    rf"taskset: failed to execute (?P<name>.+): {_REASON}",
    r"(?P<name>.+): error while loading shared libraries: .+",
)
_ENV_ADVICE = "env: use -[v]S to pass options in shebang lines"
_SHEBANG_BYTES = 256  # Linux reads no more of that line.


def never_ran(argv: Sequence[str], exit_code: int, stderr: Sequence[str]) -> bool:
    """Whether a child ended because its script, module, interpreter or library cannot be had."""
    lines = [line for line in stderr if not line.endswith(_ENV_ADVICE)]
    patterns: tuple[str, ...] = _PYTHON_SAYS if lines and exit_code in (1, 2) else ()
    # After other output, it may be about a later step, as in `train || notify`.
    if len(lines) == 1 and exit_code in (2, 126, 127):
        patterns += _OTHERS_SAY
    matches = (re.fullmatch(pattern, lines[-1]) for pattern in patterns)
    return any(match and _is_in_the_command(match["name"], argv) for match in matches)


def _is_in_the_command(name: str, argv: Sequence[str]) -> bool:
    # `env` writes the carriage return of a script from Windows as a backslash and an r.
    first_line = _interpreter_line(argv[0]).replace("\r", r"\r")
    words = {*argv, *re.split(r"""[\s;&|()'"]+""", " ".join([*argv, first_line]))}
    words.add(first_line.partition(" ")[2])  # The kernel passes all of this as one argument.
    # Python puts the working folder before a script's name.
    return any(name == word or name.endswith(f"/{word}") for word in words if word)


def explain_start_error(program: str, number: int) -> str:
    """The kernel's own words mislead when it is a script's first line that is at fault."""
    text = os.strerror(number)
    if number == errno.ENOENT and (line := _interpreter_line(program)):
        return f"{text}; it exists, so check the interpreter in its first line, {'#!' + line!a}"
    if number == errno.ENOEXEC:
        return f"{text}; a script needs a first line such as #!/bin/sh"
    return text


def _interpreter_line(program: str) -> str:
    """What follows `#!` in an executable script, and otherwise nothing."""
    path = shutil.which(program)
    if path is None or not os.path.isfile(path):
        return ""
    try:
        with open(path, "rb") as file:
            line = os.fsdecode(file.readline(_SHEBANG_BYTES))
    except OSError:
        return ""
    return line[2:].strip(" \t\n") if line.startswith("#!") else ""
