"""What the files on disk say about whether an early import is still right."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterable
from contextlib import suppress

from .imports import is_installed

_SCRIPT_BYTES = 1 << 20
# As in `os.environ["A"] = "1"`. The groups are `setdefault`, the name, and a literal value.
_ASSIGNMENT = re.compile(
    r"""^\s*os\.(?:environ\[|(environ\.setdefault)\(|putenv\()\s*["'](\w+)["']\s*(?:\]\s*=|,)"""
    r"""\s*(?:["']([^"'\\]*)["']\s*\)?\s*(?:#.*)?$)?""",
    re.MULTILINE,
)


def read_script(word: str) -> str:
    """`word` is the last of the command before the script's arguments."""
    module = word.replace(".", os.sep)
    for path in (f"{module}.py", f"{module}/__main__.py") if sys.argv[0] == "-m" else (word,):
        with suppress(OSError), open(path, encoding="latin-1") as file:
            return file.read(_SCRIPT_BYTES)
    return ""


def hidden_by_our_imports() -> list[str]:
    """The user's files that a cold start would find first, once Python has put them on the path."""
    script = sys.argv[0]
    folder = os.getcwd() if script in ("-m", "-c") else os.path.dirname(os.path.realpath(script))
    if getattr(sys.flags, "safe_path", False) or is_installed(folder + os.sep):
        return []
    entries = [entry for entry in os.listdir(folder) if entry != os.path.basename(script)]
    modules = {entry: sys.modules.get(re.sub(r"\.py$", "", entry)) for entry in entries}
    return [
        os.path.join(folder, entry)
        for entry, module in modules.items()
        if getattr(getattr(module, "__spec__", None), "has_location", False)
        and entry != "sitecustomize.py"
        and (entry.endswith(".py") or os.path.isfile(os.path.join(folder, entry, "__init__.py")))
    ]


def version(file: str) -> int | None:
    with suppress(OSError):
        return os.stat(file).st_ctime_ns
    return None


def set_in_script(source: str, module: str) -> Iterable[str]:
    """The variables that a script seems to change before it imports `module`.

    What we saw a script do is more certain. But it may have been edited since, or never have run.
    """
    package = re.escape(module.partition(".")[0])
    statement = re.search(rf"^\s*(import|from)\s(.*\W)?{package}\b", source, re.MULTILINE)
    for default, name, value in _ASSIGNMENT.findall(
        source[: statement.start() if statement else None]
    ):
        if name not in os.environ or not (default or (value and os.environ[name] == value)):
            yield name
