"""What a warm child can find out only as it runs: that the script prepares for an early import.

That is news if the module was named in `--preload`, or the script has changed. It is too late to
start cold by then. So the child says so, and has later standbys leave the module out.
"""

from __future__ import annotations

import os
import sys
from contextlib import suppress
from importlib.machinery import PathFinder

from . import process_group
from .captures import SET_BY_THE_SCRIPT, Captures
from .imports import changed_variables, is_installed, note


def watch_for(imported: dict[str, Captures], imports_file: str) -> None:
    environ = dict(os.environ)
    for name, captures in imported.items():
        with suppress(KeyError, AttributeError):
            spec = sys.modules[name].__spec__
            setattr(spec, _FLAG, _FirstImport(spec, name, captures, environ, imports_file))


# Python has no event for importing a module that is loaded, but it does test this flag of its spec.
_FLAG = "_initializing"


class _FirstImport:
    """A false value. It is first tested where a cold child would have imported its module."""

    def __init__(
        self, spec: object, name: str, captures: Captures, environ: dict[str, str], file: str
    ) -> None:
        self._spec = spec
        self._name = name
        self._captures = captures
        self._environ = environ
        self._file = file

    def __bool__(self) -> bool:
        setattr(self._spec, _FLAG, False)
        with suppress(Exception):  # The script's import must not fail for our sake.
            process_group.keep_as_they_would(self._captures.modules)
            if reason := self._surprise():
                note(self._file, ascii((self._name, {}, [], reason)))
                warning = f"{self._name} was imported ahead of time, but {reason}"
                print(f"trio-replica: warning: {warning}", file=sys.stderr)
        return False

    def _surprise(self) -> str | None:
        for variable in changed_variables(self._environ, dict(os.environ)):
            is_ours = variable.startswith("TRIO_REPLICA_")  # The rest of the hook changes those.
            if not is_ours and self._captures.may_have_read(variable):
                return SET_BY_THE_SCRIPT.format(variable)
        package = self._name.partition(".")[0]
        found = PathFinder.find_spec(package) if package not in sys.builtin_module_names else None
        if found and found.origin and not is_installed(found.origin):
            return f"the script puts {found.origin} ahead of it on sys.path"
        return None
