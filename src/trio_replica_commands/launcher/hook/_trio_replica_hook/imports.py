"""Notes which of the listed modules a child imports, for the standby of the next attempt.

An import gives the same result early as late, unless the script first changes something on which
it depends. So each note says what the script had changed. A change is a kind and a name, and never
a value, since the script may have put a secret in a variable:

    ("variable", "HF_TOKEN")        it was set or unset
    ("generator", "numpy.random")   it was seeded or drawn from
    ("module", "tensorflow")        `sys.modules` has `None`, a mock or the user's own code there
    ("patch", "torch.nn.Linear")    a function or a class was replaced
    ("folder", "")                  the working directory is another
    ("cpus", "")                    the process was pinned to other CPUs

The notes are a file of Python literals, one on each line. Every child imports this module, so it
imports nothing that could hide a module of the user's.
"""

from __future__ import annotations

import _frozen_importlib
import os
import sys
from _weakref import ref

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    Changes = set[tuple[str, str]]

# tests/cluster/test_warm.py compares each of these, warm against cold. The manual lists them.
LISTED = (
    "accelerate",
    "datasets",
    "numpy",
    "pandas",
    "torch",
    "torch._dynamo",
    "transformers",
    "transformers.modeling_utils",
    "transformers.trainer",
)

# How to read the state of each module's global random generator.
_GENERATORS: dict[str, Callable[[Any], object]] = {
    "random": lambda module: module.getstate(),
    "numpy.random": lambda module: (module.get_state()[1].tobytes(), module.get_state()[2:]),
    "torch": lambda module: module.default_generator.get_state().tolist(),
}
# Scripts often replace `print` or `excepthook`. Those are looked up at each use, not at an import.
_FREE_TO_PATCH = ("builtins", "sys", "warnings")
_FUNCTION = type(lambda: None)
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_THE_HOOK = os.path.dirname(os.path.dirname(__file__)) + os.sep


def is_installed(file: str) -> bool:
    """Anything else is the user's own code, which includes editable installs."""
    if "/site-packages/" in file or "/dist-packages/" in file:
        return True
    if file.endswith("/_remote_module_non_scriptable.py"):
        return True  # Some versions of PyTorch write this to a temporary folder, and import it.
    return file.startswith((_STANDARD_LIBRARY, _THE_HOOK))


def file_version(file: str) -> int | None:
    try:
        return os.stat(file).st_ctime_ns
    except OSError:
        return None


def changed_variables(before: dict[str, str], now: dict[str, str]) -> set[str]:
    return {name for name, _ in before.items() ^ now.items()}


def namespace(module: object) -> dict[str, Any]:
    """Unlike `vars`, this does not make a lazy module load itself."""
    try:
        return object.__getattribute__(module, "__dict__")  # type: ignore[no-any-return]
    except AttributeError:
        return {}


def is_being_imported(name: str) -> bool:
    """For a finder, which is also called when a program only asks whether a module exists."""
    return name in _frozen_importlib._module_locks  # type: ignore[attr-defined]


def append_line(file: str, line: str) -> None:
    try:
        with open(file, "a", encoding="utf-8") as opened:
            opened.write(line + "\n")
    except OSError:
        pass  # The job must not fail for our sake.


class Observer:
    """Knows what the script has changed. It is a finder only in order to hear of each import."""

    def __init__(self) -> None:
        self._notes: str | None = None  # A standby has no notes to keep.
        self._pid = os.getpid()
        self._endings: dict[str, object] = {}  # Keeps alive the weak references of `_after_import`.
        self._own_files: dict[str, int | None] = {}
        self._outer_note: dict[str, Any] | None = None  # Of the listed import that is under way.
        self.reset(set())

    def reset(self, changes: Changes) -> None:
        """Take the process as it is now for the baseline, except that `changes` still count."""
        self._changes = changes
        self._environ = dict(os.environ)
        self._folder = _working_directory()
        self._cpus = _cpus()
        self._states = {name: _generator_state(name) for name in _GENERATORS}
        self._definitions = [
            (name, namespace(module), definitions(module))
            for name, module in sys.modules.copy().items()
            if name.partition(".")[0] in LISTED
        ]

    def changes(self) -> Changes:
        """What has changed since the script began, leaving aside the work of listed imports."""
        if self._outer_note:
            return set(self._outer_note["changes"])
        changes = self._changes.copy()
        for name in changed_variables(self._environ, dict(os.environ)):
            changes.add(("variable", name))
        for name, state in self._states.items():
            if state is not None and _generator_state(name) != state:
                changes.add(("generator", name))
        for name, module in sys.modules.copy().items():
            if "." not in name and namespace(module).get("__spec__") is None:
                changes.add(("module", name))
        for name, now, before in self._definitions:
            for key, definition in before.items():
                if now.get(key) is not definition:
                    changes.add(("patch", f"{name}.{key}"))
        if _working_directory() != self._folder:
            changes.add(("folder", ""))
        if _cpus() != self._cpus:
            changes.add(("cpus", ""))
        return changes

    def set_variables(self, values: dict[str, str | None]) -> None:
        """Set or unset these, and do not count that as a change by the script."""
        for environ in self._environ, os.environ:
            for name, value in values.items():
                if value is None:
                    environ.pop(name, None)
                else:
                    environ[name] = value

    def keep_notes(self, file: str) -> None:
        """The script is about to begin."""
        self._notes = file
        self._environ = dict(os.environ)
        putenv = os.putenv

        # `os.environ` does not show a direct call of this, nor a change that has been undone.
        def putenv_and_note(name: Any, value: Any) -> None:
            putenv(name, value)
            if self._environ.get(os.fsdecode(name)) != os.fsdecode(value):
                self._changes.add(("variable", os.fsdecode(name)))

        os.putenv = putenv_and_note
        if "putenv" in vars(os.environ):  # In Python 3.8, it has a reference of its own.
            vars(os.environ)["putenv"] = putenv_and_note

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name not in LISTED and name not in _GENERATORS:
            return
        if not is_being_imported(name) or name in self._endings or os.getpid() != self._pid:
            return
        note = None
        if name in LISTED and self._notes:
            try:
                note = self._begin_note(name)
            except Exception:
                self._notes = None  # The script's import must not fail. The next start is colder.
        # Python has no event for the end of an import, but that is when it drops the module's lock.
        lock = _frozen_importlib._module_locks[name]()  # type: ignore[attr-defined]
        self._endings[name] = ref(lock, lambda _: self._after_import(name, note))

    def _begin_note(self, name: str) -> dict[str, Any]:
        if self._outer_note:
            return {**self._outer_note, "module": name, "importer": _outermost_importer()}
        own_modules = {"__main__"}
        for key, module in sys.modules.copy().items():
            file = namespace(module).get("__file__")
            is_real = isinstance(file, str) and (key == "__main__" or os.path.isabs(file))
            if file and is_real and not is_installed(file):
                own_modules.add(key)
                file = os.path.abspath(file)
                self._own_files.setdefault(file, file_version(file))
        changes = self.changes() | _patches_from(own_modules)
        changes |= {("module", key) for key in own_modules}
        self._outer_note = {
            "module": name,
            "importer": _outermost_importer(),
            "changes": sorted(changes),
            "path": [entry for entry in sys.path if type(entry) is str],
            "own_files": self._own_files,
        }
        return self._outer_note

    def _after_import(self, name: str, note: dict[str, Any] | None) -> None:
        del self._endings[name]
        if name in _GENERATORS:
            self._states[name] = _generator_state(name)
        if note is None or self._notes is None:
            return
        if note is self._outer_note:
            self._outer_note = None
            self.reset(set(note["changes"]))
        # The import may have failed, or have found a module of the user's with the same name.
        if is_installed(namespace(sys.modules.get(name)).get("__file__") or ""):
            append_line(self._notes, ascii(note))


def _working_directory() -> str | None:
    try:
        return os.getcwd()
    except OSError:
        return None


def _cpus() -> set[int] | None:
    return os.sched_getaffinity(0) if sys.platform == "linux" else None


def _generator_state(name: str) -> object:
    try:
        return _GENERATORS[name](sys.modules[name])
    except Exception:
        return None  # It is not imported yet, or it is something else under that name.


def definitions(module: object) -> dict[str, object]:
    """The functions and classes in a module. `isinstance` could wake a lazy object."""
    kinds = (_FUNCTION, type(len), type)
    items = namespace(module).copy().items()
    return {key: value for key, value in items if issubclass(type(value), kinds)}


def _patches_from(own_modules: set[str]) -> Changes:
    """The functions and classes of the user's that are found in any installed module."""
    patches = set()
    for name, module in sys.modules.copy().items():
        if name in _FREE_TO_PATCH or namespace(module).get("__name__") in own_modules:
            continue
        for key, value in definitions(module).items():
            if type(value) is _FUNCTION:
                home = value.__globals__.get("__name__")  # A wrapper's `__module__` is borrowed.
            else:
                home = getattr(value, "__module__", None)
            if isinstance(home, str) and home in own_modules:
                patches.add(("patch", f"{name}.{key}"))
    return patches


def _outermost_importer() -> str | None:
    """The installed module that the script imported, if that is what led to the present import."""
    importer = None
    frame = sys._getframe().f_back
    while frame is not None:
        name = frame.f_globals.get("__name__")
        is_a_module = frame.f_code.co_name == "<module>" and name != "__main__"
        if is_a_module and is_installed(frame.f_code.co_filename):
            importer = name
        frame = frame.f_back
    return importer


observer = Observer()
sys.meta_path.insert(0, observer)


def start(file: str) -> None:
    observer.keep_notes(file)
