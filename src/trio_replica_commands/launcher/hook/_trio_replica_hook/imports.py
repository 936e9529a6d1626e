"""Notes what a child imports, so that a standby can import it ahead of the next attempt.

An import is noted only if no installed module's import led to it, since repeating the outer one
repeats the rest. And it is noted only once it has finished: a package that does all of a program's
work as it is imported must never be imported early.

Each line of the file is a Python literal: the module's name, and what the script had done by then
that may affect it. That is the variables that it had changed, and its `sys.path`. A fourth item
is a reason to leave the module out, from `surprises`.
"""

import _frozen_importlib
import os
import sys
from _weakref import ref

_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_MOST_BYTES = 4 << 20


def is_installed(file: str) -> bool:
    """Anything else is the user's own code, which includes editable installs."""
    in_packages = "/site-packages/" in file or "/dist-packages/" in file
    return in_packages or file.startswith((_STANDARD_LIBRARY, "<frozen "))


def is_importing() -> bool:
    """For a finder, which is also called when a program only asks whether a module exists."""
    caller = sys._getframe(2).f_back
    return caller is not None and caller.f_code.co_name == "_find_and_load_unlocked"


# The annotations are quoted for Python 3.8. Every child imports this file, so it imports little.
def changed_variables(before: "dict[str, str]", now: "dict[str, str]") -> "dict[str, str | None]":
    """Each one's new value, or `None` if it has been unset."""
    return {key: now.get(key) for key in {*now, *before} if now.get(key) != before.get(key)}


class _Recorder:
    """A finder that finds nothing."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._pid = os.getpid()
        self._environ = dict(os.environ)
        self._under_way: dict[str, object] = {}

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if not is_importing() or os.getpid() != self._pid or _is_nested():
            return
        changed = changed_variables(self._environ, dict(os.environ))
        line = ascii((name, changed, [entry for entry in sys.path if type(entry) is str]))
        # Python has no event for the end of an import, but that is when it drops the module's lock.
        lock = getattr(_frozen_importlib, "_module_locks", {}).get(name, lambda: None)()
        if lock is not None:
            self._under_way[name] = ref(lock, lambda _: self._note(name, line))

    def _note(self, name: str, line: str) -> None:
        self._under_way.pop(name, None)
        if is_installed(getattr(sys.modules.get(name), "__dict__", {}).get("__file__") or ""):
            note(self._path, line)


def note(path: str, line: str) -> None:
    try:
        with open(path, "a", encoding="ascii") as file:
            if file.tell() < _MOST_BYTES:
                file.write(line + "\n")
    except OSError:
        pass  # The next attempt is then less warm.


def _is_nested() -> bool:
    frame = sys._getframe().f_back
    while frame is not None:
        code = frame.f_code
        is_a_module = code.co_name == "<module>" and frame.f_globals.get("__name__") != "__main__"
        if is_a_module and is_installed(code.co_filename):
            return True
        frame = frame.f_back
    return False


def start(path: str) -> None:
    sys.meta_path.insert(0, _Recorder(path))
