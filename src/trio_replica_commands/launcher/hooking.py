"""Getting `hook/sitecustomize.py` into a child's Python."""

import os
import re
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

_FOLDER = Path(__file__).with_name("hook")

# As in `${PYTHONPATH:-/app}`, or `[ -z "$PYTHONPATH" ] && PYTHONPATH=/app`.
_HAS_A_DEFAULT = re.compile(r"""\{PYTHONPATH:?[-=][^}]|-z\s+"?\$\{?PYTHONPATH""")
_AVOIDS_AN_EMPTY_ENTRY = re.compile(r"\{PYTHONPATH:?\+")
_SCRIPT_BYTES = 64 * 1024


def hook_environ(environ: Mapping[str, str], argv: Sequence[str]) -> dict[str, str]:
    """What to add to `environ`. A shell script may notice that PYTHONPATH is no longer unset."""
    if theirs := environ.get("PYTHONPATH"):
        return {"PYTHONPATH": f"{_FOLDER}{os.pathsep}{theirs}", "TRIO_REPLICA_PATH_WAS_EMPTY": ""}
    script = "\n".join([*argv, *map(_read, argv[:3])])
    if _HAS_A_DEFAULT.search(script):
        return {}  # It would lose its own path, which is worse than having no stacks.
    was_empty = "" if _AVOIDS_AN_EMPTY_ENTRY.search(script) else "1"
    return {"PYTHONPATH": str(_FOLDER), "TRIO_REPLICA_PATH_WAS_EMPTY": was_empty}


def has_hook(environ: Mapping[str, str]) -> bool:
    return environ.get("PYTHONPATH", "").startswith(str(_FOLDER))


def _read(word: str) -> str:
    path = word if os.path.isfile(word) else shutil.which(word)
    if path and not path.endswith(".py"):
        with suppress(OSError), open(path, encoding="latin-1") as file:
            return file.read(_SCRIPT_BYTES)
    return ""
