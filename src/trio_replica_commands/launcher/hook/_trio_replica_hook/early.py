"""What an early import depended on, and so whether it equals the import of a cold child.

The question is asked twice. A standby asks it of the running child's notes, which finds nearly
every difference while nothing is at stake. But this attempt may take another course than the last,
and `--preload` has no notes to go by. So a warm child asks again, at the very statement where a
cold one would have done the import. That is also where the import's effects on the rest of the
process are due.
"""

from __future__ import annotations

import mmap
import os
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from importlib.machinery import PathFinder
from itertools import takewhile
from types import ModuleType
from typing import Any

from .imports import LISTED, changed_variables, definitions, namespace, observer

# These packages loop over the environment as they are imported, but only for names with a prefix.
_PREFIXES = {"fsspec": "FSSPEC_", "tqdm": "TQDM_"}
_MAPPING_MODULES = ("os", "collections.abc", "_collections_abc")

# These of PyTorch's modules have the default process group as a default argument. If they are
# imported after `init_process_group`, they keep the group until Python exits. That happens in most
# scripts, since an optimizer imports `torch._dynamo`, which imports them. The accident protects a
# script. Without it, the last to let go of the group may be a DDP model, which holds the GIL while
# it waits for Gloo's threads. They may need the GIL, and then the job never ends.
_GROUP_KEEPERS = {
    "torch.distributed.fsdp.sharded_grad_scaler",
    "torch.distributed.nn.functional",
    "torch.distributed.optim.zero_redundancy_optimizer",
}
_kept_groups: list[object] = []


def locate(name: str, path: list[str]) -> str | None:
    """Where `path` has a top-level module. A folder with no `__init__.py` gives its own name."""
    spec = PathFinder.find_spec(name, path)
    if spec is None:
        return None
    return spec.origin or f"{name}/"


class EarlyImport:
    """One import by a standby, with all the imports to which it led."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.path = sys.path.copy()
        self.modules: set[str] = set()  # All that it loaded.
        self.sought: set[str] = set()  # The top-level modules that it looked for, found or not.
        self.variables: set[str] = set()  # Those that Python code read by name, or set.
        self.uses: set[str] = set()  # The listed packages that its modules refer to.
        self.effects = _Effects(name)
        self.loopers: set[str] = set()  # Packages that went through the whole environment.
        self.importers: set[str] = set()  # Modules whose import led to this one in the last child.
        self._prefixes: set[str] = set()
        self._generators: set[str] = set()
        self._libraries: set[str] = set()
        self._in_libraries: dict[str, bool] = {}

    @contextmanager
    def watch(self, on_read: Callable[[str], None]) -> Iterator[None]:
        """Do the import in this block. `on_read` hears of each variable before it is read."""
        environ: Any = os._Environ
        get, iterate = environ.__getitem__, environ.__iter__

        def get_and_note(mapping: object, key: Any) -> object:
            # A loop reads every variable, which says nothing about those that matter.
            is_a_loop = sys._getframe(1).f_code.co_name in ("__iter__", "copy")
            if isinstance(key, (str, bytes)) and not is_a_loop:
                self.variables.add(os.fsdecode(key))
                on_read(os.fsdecode(key))
            return get(mapping, key)

        def iterate_and_note(mapping: object) -> object:
            self._note_loop(sys._getframe(1))
            return iterate(mapping)

        modules, libraries = set(sys.modules), _mapped_libraries()
        environ.__getitem__, environ.__iter__ = get_and_note, iterate_and_note
        try:
            yield
        finally:
            environ.__getitem__, environ.__iter__ = get, iterate
        self.modules = set(sys.modules) - modules
        self.uses = _packages_used_by(self.modules).intersection(LISTED)
        self.effects.record(self.modules)
        self._libraries = _mapped_libraries() - libraries
        for kind, name in observer.changes():
            if kind == "variable":
                self.variables.add(name)
            elif kind == "generator":
                self._generators.add(name)
        observer.reset(set())

    def _note_loop(self, frame: Any) -> None:
        while frame.f_globals.get("__name__") in _MAPPING_MODULES:
            frame = frame.f_back
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package in _PREFIXES:
            self._prefixes.add(_PREFIXES[package])
        elif "-packages/" in frame.f_code.co_filename:
            # The standard library is let off. It makes copies for subprocesses, and for CGI.
            self.loopers.add(package)

    def objection(
        self, changes: Iterable[tuple[str, str]], our_path: list[str], scripts_path: list[str]
    ) -> str | None:
        """Why this import could have gone otherwise, had it come after the script's changes."""
        for kind, name in changes:
            if kind == "variable" and self._may_have_read(name):
                return f"the script sets {name} before importing it; set that outside the script"
            if kind == "generator" and name in self._generators:
                return f"importing it uses {name}'s generator, which the script has used by then"
            if kind == "module" and name in self.sought:
                return f"the script replaces the module {name} before importing it"
            if kind == "patch" and self._may_use(name.partition(".")[0]):
                return f"the script replaces {name} before importing it"
            # A numerical library sizes its pool of threads as it loads, which affects its sums.
            if kind == "cpus" and any("-packages/" in file for file in self._libraries):
                return "the script chooses its CPUs before importing it; use taskset or numactl"
            if kind == "folder" and self.name not in LISTED:
                return "the script changes directory before importing it"
        if scripts_path != our_path:
            for name in self.sought:
                place = locate(name, scripts_path)
                if place != locate(name, our_path):
                    return f"the script changes sys.path, so that {name} is {place or 'missing'}"
        return None

    def _may_use(self, package: str) -> bool:
        """We know the ways of the listed packages alone. Any other may use, or be used by, all."""
        return package in self.uses or package not in LISTED or self.name not in LISTED

    def rests_on(self, earlier: EarlyImport) -> bool:
        packages = {earlier.name.partition(".")[0], *earlier.modules.intersection(LISTED)}
        return any(self._may_use(package.partition(".")[0]) for package in packages)

    def _may_have_read(self, variable: str) -> bool:
        if variable in self.variables or self.loopers:
            return True
        if variable.startswith(tuple(self._prefixes)):
            return True
        # We cannot see what C code reads, so it counts if a library so much as contains the name.
        if variable not in self._in_libraries:
            word = os.fsencode(variable) + b"\0"
            self._in_libraries[variable] = any(_contains(file, word) for file in self._libraries)
        return self._in_libraries[variable]

    def entrances(self) -> set[str]:
        """The modules whose import by the script would have led to this one."""
        roots = {self.name} | self.modules.intersection(LISTED)
        return _within(roots, self.modules) | _within(self.importers, sys.modules.copy())


class _Effects:
    """What an import did to the rest of the process. A script may undo it, by coming after it.

    So in a warm child each effect is held back, or done again, until the script reaches the import.
    """

    def __init__(self, module: str) -> None:
        """The import is about to begin."""
        self._module = module
        self._old_environ = dict(os.environ)
        self._old_filters = list(warnings.filters)
        self._old_loggers = set(_loggers())
        self._variables: dict[str, str | None] = {}
        self._filters: list[Any] = []
        self._loggers: list[tuple[Any, int, list[object], bool]] = []
        self._parent: dict[str, Any] = {}  # The namespace of its package, if that was there before.

    def record(self, modules: set[str]) -> None:
        for name in changed_variables(self._old_environ, dict(os.environ)):
            self._variables[name] = os.environ.get(name)
        self._filters = list(
            takewhile(lambda each: each not in self._old_filters, warnings.filters)
        )
        for name, logger in _loggers().items():
            if name not in self._old_loggers:
                self._loggers.append((logger, logger.level, logger.handlers[:], logger.propagate))
        package = self._module.rpartition(".")[0]
        if package not in modules:
            self._parent = namespace(sys.modules.get(package))

    def hold_back(self) -> None:
        observer.set_variables({name: self._old_environ.get(name) for name in self._variables})
        # `torch._dynamo.config` imports `torch._dynamo`, but only while `torch` lacks that name.
        self._parent.pop(self._module.rpartition(".")[2], None)

    def release(self) -> None:
        observer.set_variables(self._variables)
        self._parent[self._module.rpartition(".")[2]] = sys.modules[self._module]
        # Its filters win over those that the script has set so far.
        filters: Any = warnings.filters
        filters[:] = self._filters + [each for each in filters if each not in self._filters]
        warnings._filters_mutated()  # type: ignore[attr-defined]
        # `logging.config` disables the loggers that exist, and resets those below a named one.
        for logger, level, handlers, propagate in self._loggers:
            logger.disabled = False
            logger.setLevel(level or logger.level)
            logger.propagate = logger.propagate and propagate
            for handler in handlers:
                logger.addHandler(handler)


def _loggers() -> dict[str, Any]:
    logging = sys.modules.get("logging")
    if logging is None:
        return {}
    known = logging.root.manager.loggerDict.copy()
    return {name: each for name, each in known.items() if isinstance(each, logging.Logger)}


def _packages_used_by(modules: set[str]) -> set[str]:
    names: set[object] = set(modules)
    for name in modules:
        module = sys.modules.get(name)
        for value in namespace(module).copy().values():
            if issubclass(type(value), ModuleType):
                names.add(namespace(value).get("__name__"))
        for definition in definitions(module).values():
            with suppress(Exception):  # A class may make its attributes up.
                names.add(definition.__module__)
    return {name.partition(".")[0] for name in names if isinstance(name, str)}


def _within(packages: set[str], modules: Iterable[str]) -> set[str]:
    prefixes = tuple(f"{package}." for package in packages)
    return {name for name in modules if f"{name}.".startswith(prefixes)}


def _mapped_libraries() -> set[str]:
    with suppress(OSError), open("/proc/self/maps", errors="surrogateescape") as maps:
        return {line[line.index("/") : -1] for line in maps if ".so" in line and "/" in line}
    return set()


def _contains(file: str, word: bytes) -> bool:
    try:
        with open(file, "rb") as opened, mmap.mmap(opened.fileno(), 0, prot=mmap.PROT_READ) as data:
            return data.find(word) >= 0
    except (OSError, ValueError):
        return True


class SecondCheck:
    """In a warm child, checks each early import when the script reaches it."""

    def __init__(self, imports: list[EarlyImport], give_up: Callable[[str, str], None]) -> None:
        self._imports = imports
        self._unchecked = imports.copy()
        self._unreached = imports.copy()
        self._give_up = give_up
        self._path = sys.path.copy()
        for early in reversed(imports):
            early.effects.hold_back()
        leads_to: dict[str, list[EarlyImport]] = {}
        for early in imports:
            for name in early.entrances():
                leads_to.setdefault(name, []).append(early)
        for name, reached in leads_to.items():
            spec = namespace(sys.modules.get(name)).get("__spec__")
            if spec is not None:
                spec._initializing = _Tripwire(spec, reached, self._on_import)

    def _on_import(self, reached: list[EarlyImport]) -> None:
        due = self._take_those_due(reached)
        changes = observer.changes() if due else set()
        for early in due:
            try:
                reason = early.objection(changes, self._path, sys.path)
                if reason is None:
                    early.effects.release()
            except Exception as error:
                reason = f"checking it failed with {type(error).__name__}: {error}"
            if reason:
                self._give_up(early.name, reason)
        for early in reached:
            if early in self._unreached:
                self._unreached.remove(early)
                if early.modules & _GROUP_KEEPERS:
                    _kept_groups.append(sys.modules["torch.distributed"].group.WORLD)

    def _take_those_due(self, reached: list[EarlyImport]) -> list[EarlyImport]:
        """These, and the earlier imports on which they rest. The script may never need the rest."""
        if not any(early in self._unchecked for early in reached):
            return []
        due: list[EarlyImport] = []
        for early in reversed(self._imports):
            if early in reached or any(later.rests_on(early) for later in due):
                due.append(early)
        due = [early for early in self._unchecked if early in due]
        self._unchecked = [early for early in self._unchecked if early not in due]
        return due


class _Tripwire:
    """A false value for a spec's `_initializing`.

    Python has no event for the import of a module that is loaded, but it does test that flag.
    """

    def __init__(
        self, spec: Any, reached: list[EarlyImport], on_import: Callable[[list[EarlyImport]], None]
    ) -> None:
        self._spec = spec
        self._reached = reached
        self._on_import = on_import

    def __bool__(self) -> bool:
        if not _is_used_only_because_it_is_loaded():
            self._spec._initializing = False
            self._on_import(self._reached)
        return False


def _is_used_only_because_it_is_loaded() -> bool:
    """In two places, PyTorch uses `torch._dynamo` if it is loaded, and does without it otherwise.

    One is `init_process_group`, and the other is a wrapper that it puts around `torch.manual_seed`.
    A cold child would import nothing there, so the script has not reached the import yet.
    """
    frame = sys._getframe().f_back
    while frame is not None:
        module = frame.f_globals.get("__name__")
        if module == "torch._compile":
            return getattr(frame.f_locals.get("fn"), "__name__", "") == "manual_seed"
        if module == "torch.distributed.distributed_c10d":
            return frame.f_code.co_name == "init_process_group"
        frame = frame.f_back
    return False
