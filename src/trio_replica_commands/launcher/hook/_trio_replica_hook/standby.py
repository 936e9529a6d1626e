"""A child of the next attempt, started early. The launcher's side is `warm/standby.py`.

It is started with the child's own command, and held here, before Python has opened the script. It
imports what earlier children did, and waits. When its turn comes it takes that attempt's variables,
arguments and streams, and returns. Python then runs the script as it always does.

If that could differ from a cold start, it says why. Before its turn it then exits, and the launcher
starts another that leaves the module out. After, it replaces itself with a cold start.
"""

from __future__ import annotations

import ast
import gc
import importlib
import os
import sys
from contextlib import suppress
from importlib.machinery import ModuleSpec
from typing import Any, NoReturn

from . import streams, surprises
from .captures import MARKER, SET_BY_THE_SCRIPT, Captures, has_opened_a_gpu
from .connection import Connection
from .files import hidden_by_our_imports, read_script, set_in_script, version
from .imports import changed_variables, is_importing, is_installed
from .priority import Background

_LOOK_SECONDS = 0.5  # How often we look for more to import.
_OWN_SITECUSTOMIZE = 3  # An exit code, which `warm/command.py` knows.


def start(descriptor: str) -> None:
    """Return when our turn has come, which lets the script run."""
    if descriptor == "probe":
        # It would run ahead of its attempt, and before we could watch what it reads.
        file = getattr(sys.modules.get("sitecustomize"), "__file__", None)
        os._exit(_OWN_SITECUSTOMIZE if file and not is_installed(file) else 0)
    try:
        standby = _Standby(Connection(int(descriptor)))
        try:
            standby.run()
        except Exception as error:
            standby.step_aside(f"standing by failed with {type(error).__name__}: {error}")
    except BaseException:
        os._exit(1)


class _Standby:
    def __init__(self, launcher: Connection) -> None:
        self._launcher = launcher
        self._plan = launcher.plan
        self._environ = launcher.plan["environ"]
        self._background = Background()
        self._imported: dict[str, Captures] = {}
        self._importing = ""
        self._versions: dict[str, int | None] = {}  # of every file that we have loaded
        self._pid = os.getpid()

    def run(self) -> None:
        streams.hold(f"{self._plan['imports']}.{self._pid}")
        os.environ[MARKER] = ""
        sys.meta_path.insert(0, self)
        for name in self._plan["preload"]:
            self._import(name, {}, sys.path)
        self._follow_the_running_child()
        sys.meta_path.remove(self)
        self._check_that_nothing_has_changed()
        self._take_our_turn()
        surprises.watch_for(self._imported, self._plan["imports"])
        self._launcher.tell("Started")
        self._launcher.socket.close()

    # Importing

    def _follow_the_running_child(self) -> None:
        launcher, line, told = self._launcher, "", 0
        with open(self._plan["imports"], encoding="ascii") as file:
            while not launcher.turn:
                line += file.readline()
                if line.endswith("\n"):
                    with suppress(SyntaxError):  # A child was killed in the middle of a line.
                        self._import(*ast.literal_eval(line))
                    line = ""
                    launcher.listen(0)
                    continue
                if len(self._imported) > told:
                    gc.collect()  # Or the script's first steps would set off this long one.
                    launcher.tell("Ready", modules=[*self._imported], memory=_resident_bytes())
                    told = len(self._imported)
                launcher.listen(_LOOK_SECONDS)

    def _import(
        self, name: str, changed: dict[str, str | None], path: list[str], unsafe: str = ""
    ) -> None:
        left_out = any(f"{name}.".startswith(f"{each}.") for each in self._plan["left_out"])
        if left_out:
            return
        self._importing = name
        if unsafe:
            self.step_aside(unsafe)
        self._launcher.tell("Importing", module=name)
        # Earlier imports may have made the same changes here as they did in the child.
        by_script = {key: value for key, value in changed.items() if os.environ.get(key) != value}
        if name not in sys.modules:
            self._imported[name] = self._import_as_the_script_did(name, by_script, path)
            if has_opened_a_gpu():
                self.step_aside("importing it initialises CUDA")
            if self._imported[name].kept_the_environment:
                self.step_aside("it keeps a copy of the environment as it is imported")
        if name in self._imported:
            self._check_variables(name, [*by_script, *set_in_script(self._script(), name)])
        self._importing = ""
        self._launcher.tell("Importing", module="")

    def _import_as_the_script_did(
        self, name: str, by_script: dict[str, str | None], path: list[str]
    ) -> Captures:
        ours = {key: os.environ.get(key) for key in by_script}
        our_path, path = sys.path[:], path[:]
        sys.path[:] = path
        _set_variables(by_script)
        captures = Captures(self._on_read)
        try:
            with captures:
                importlib.import_module(name)
        except (Exception, SystemExit) as error:
            self.step_aside(f"importing it raised {type(error).__name__}: {error}")
        if os.getpid() != self._pid:
            os._exit(0)  # It has forked, and only one of us can be the child.
        _set_variables(ours)
        sys.path[:] = our_path + [entry for entry in sys.path if entry not in path + our_path]
        return captures

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        """Every import comes by here. This finds what the other finders would."""
        if not (is_importing() and self._importing):
            return None
        self._launcher.listen(0 if self._launcher.turn else self._background.pause())
        finders = [
            each for each in sys.meta_path if each is not self and hasattr(each, "find_spec")
        ]
        spec = next(filter(None, (each.find_spec(name, path, target) for each in finders)), None)
        if spec and spec.has_location and spec.origin:
            if not is_installed(spec.origin):
                self.step_aside(f"it imports {spec.origin}, which must be read afresh")
            self._versions[spec.origin] = version(spec.origin)
        return spec

    # Being safe

    def _script(self) -> str:
        return read_script(self._plan["argv"][self._words_before_arguments - 1])

    def _on_read(self, variable: str) -> None:
        if variable in self._plan["volatile"]:
            self.step_aside(f"it reads {variable} as it is imported, and each attempt has its own")

    def _check_variables(self, module: str, set_by_script: list[str]) -> None:
        self._importing = module
        for variable in filter(self._imported[module].may_have_read, set_by_script):
            self.step_aside(SET_BY_THE_SCRIPT.format(variable))

    def _check_that_nothing_has_changed(self) -> None:
        assert self._launcher.turn
        environ, argv = self._launcher.turn["environ"], self._launcher.turn["argv"]
        changed = changed_variables(self._environ, environ)
        script = self._script()
        for module, captures in self._imported.items():
            self._check_variables(module, [*set_in_script(script, module)])
            self._importing = ""
            for variable in captures.variables.intersection(changed):
                self.step_aside(f"{module} read {variable} as it was imported, and it has changed")
        for variable in changed:
            is_moot = variable == "PYTHONUNBUFFERED" and getattr(sys.stdout, "write_through", False)
            if variable.startswith(("PYTHON", "LD_")) and not is_moot:
                self.step_aside(f"{variable} has changed, and Python reads it as it starts")
        words = self._words_before_arguments
        if argv[:words] != self._plan["argv"][:words]:
            self.step_aside("the command has changed")
        for file, loaded in self._versions.items():
            if version(file) != loaded:
                self.step_aside(f"{file} has changed since it was imported")
        for file in hidden_by_our_imports():
            self.step_aside(f"{file} has the name of a module that is already imported")

    def step_aside(self, reason: str) -> NoReturn:
        self._launcher.tell("SteppedAside", module=self._importing, reason=reason[:500])
        if turn := self._launcher.turn:
            self._importing = ""
            streams.replace(self._launcher.descriptors)
            self._background.end()
            os.execvpe(turn["argv"][0], turn["argv"], turn["environ"])
        os._exit(1)

    # Becoming the child

    @property
    def _words_before_arguments(self) -> int:
        return len(self._plan["argv"]) - len(sys.argv[1:])

    def _take_our_turn(self) -> None:
        turn = self._launcher.turn
        assert turn
        _set_variables({**changed_variables(self._environ, turn["environ"]), MARKER: None})
        arguments = turn["argv"][self._words_before_arguments :]
        if original := getattr(sys, "orig_argv", None):
            original[len(original) - len(sys.argv[1:]) :] = arguments
        sys.argv[1:] = arguments
        importlib.invalidate_caches()
        self._background.end()
        streams.release(self._launcher.descriptors)


def _set_variables(values: dict[str, str | None]) -> None:
    for key, value in values.items():
        if value is None:
            os.environ.pop(key, None)
        else:
            os.environ[key] = value


def _resident_bytes() -> int | None:
    with suppress(OSError), open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    return None
