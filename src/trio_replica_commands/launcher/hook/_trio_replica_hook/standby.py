"""A child of the next attempt, started early. The launcher's side is `warm/standbys.py`.

It is started with the child's own command, and held here, before Python has opened the script. It
imports what `--preload` names, then the listed modules that the running child has noted, and waits.
When its turn comes it takes that attempt's variables, arguments and streams, and returns. Python
then runs the script as it always does.

On any doubt it steps aside, and says why. Before its turn it exits, and the launcher starts another
that leaves the module out. Once its turn has come, it replaces itself with a cold start.

A standby stops short of any call that would open the GPU through PyTorch or `ctypes`. A C extension
that calls the driver by itself is found, and left out, only once its import has ended.
"""

from __future__ import annotations

import _thread
import array
import ast
import ctypes
import gc
import importlib
import json
import os
import re
import select
import site
import socket
import stat
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from importlib.machinery import ModuleSpec
from typing import Any, NoReturn

from .early import EarlyImport, SecondCheck, locate
from .imports import (
    append_line,
    changed_variables,
    file_version,
    is_being_imported,
    is_installed,
    namespace,
)

_LOOK_SECONDS = 0.5  # How often we look for new notes.
_SLICE_SECONDS = 0.02
_HELD_BYTES = 1 << 16
_OWN_SITECUSTOMIZE = 3  # An exit code, which the launcher knows.
_OUT_OF_MEMORY_SCORE = "/proc/self/oom_score_adj"
_INSTALL_RECORDS = (".pth", ".dist-info", ".egg-info", ".egg-link")

# `torch.cuda.is_available`, `torch.cuda.init` and the first tensor on a GPU come down to these.
_TORCH_GPU_CALLS = ("_cuda_getDeviceCount", "_cuda_init", "_xpu_getDeviceCount", "_xpu_init")
_GPU_DRIVER = re.compile(r"\blib(cuda|nvidia-ml|amd_smi)\.so")
_GPU_FUNCTION = re.compile(r"cuInit|nvmlInit|hipInit|(cuda|hip)(GetDevice|SetDevice|Malloc|Free)")


def start(descriptor: str) -> None:
    """Return when our turn has come, which lets the script run."""
    if descriptor == "probe":
        os._exit(_OWN_SITECUSTOMIZE if _has_own_sitecustomize() else 0)
    try:
        standby = _Standby(_Launcher(int(descriptor)))
        try:
            standby.run()
        except Exception as error:
            standby.step_aside(f"standing by failed with {type(error).__name__}: {error}")
    except BaseException:
        os._exit(1)


class _Standby:
    def __init__(self, launcher: _Launcher) -> None:
        self._launcher = launcher
        self._plan = launcher.plan
        self._pid = os.getpid()
        self._folder = os.getcwd()
        self._background = _Background()
        self._gpu_guard = _GpuGuard(self._refuse_the_gpu)
        self._imports: list[EarlyImport] = []
        self._importing: EarlyImport | None = None
        self._notes: list[dict[str, Any]] = []  # Those on which we have acted.
        self._left_out = self._read_left_out()
        # How many words of the command come before the script's own arguments.
        self._command_length = len(self._plan["argv"]) - len(sys.argv[1:])

        # What must still hold when our turn comes. The hook's own imports count too.
        self._path = _script_folder() + sys.path
        self._installed = _list_installed(self._path)
        self._versions = {sys.executable: file_version(sys.executable)}
        loaded = {name.partition(".")[0] for name in sys.modules} - {"__main__"}
        self._places = {name: locate(name, sys.path) for name in loaded}
        self._places["sitecustomize"] = locate("sitecustomize", self._path)

    def run(self) -> None:
        if _has_own_sitecustomize():
            self.step_aside("a sitecustomize of your own is on the path, and must not run early")
        _hold_output(f"{self._plan['left_out']}.{self._pid}")
        script_folder = _script_folder()
        sys.path[:0] = script_folder  # Python adds it only after the hook has returned.
        sys.meta_path.insert(0, self)
        for name in self._plan["preload"]:
            self._preload(name)
        self._follow_the_running_child()
        sys.meta_path.remove(self)
        self._gpu_guard.remove()

        self._check_that_nothing_has_changed()
        SecondCheck(self._imports, self._give_up)
        for entry in script_folder:
            sys.path.remove(entry)
        self._become_the_child()

    # Importing

    def _preload(self, name: str) -> None:
        """Each parent package is an import of its own, as it may be in the script."""
        parts = name.split(".")
        for count in range(1, len(parts) + 1):
            module = ".".join(parts[:count])
            if module in self._left_out:
                return
            self._import(module)

    def _follow_the_running_child(self) -> None:
        """Return when our turn has come."""
        line, told, has_stopped = "", 0, False
        with open(self._plan["notes"], encoding="ascii") as file:
            while not self._launcher.turn:
                line += file.readline()
                if line.endswith("\n"):
                    note, line = ast.literal_eval(line), ""
                    # Whatever comes after a module that is left out may depend on that module.
                    has_stopped = has_stopped or note["module"] in self._left_out
                    if not has_stopped:
                        self._follow(note)
                    self._launcher.listen(0)
                    continue
                if len(self._imports) > told:
                    told = len(self._imports)
                    gc.collect()  # Or the script's first steps would set off this long one.
                    names = [early.name for early in self._imports]
                    self._launcher.tell("Ready", modules=names, memory=_resident_bytes())
                self._launcher.listen(_LOOK_SECONDS)

    def _follow(self, note: dict[str, Any]) -> None:
        self._import(note["module"])
        self._notes.append(note)
        self._check_note(note)

    def _check_note(self, note: dict[str, Any]) -> None:
        for early in self._imports:
            if note["module"] in early.modules:
                if note["importer"]:
                    early.importers.add(note["importer"])
                reason = early.objection(note["changes"], early.path, note["path"])
                if reason:
                    self.step_aside(reason, early.name)

    def _import(self, name: str) -> None:
        if name in sys.modules:
            return
        early = self._importing = EarlyImport(name)
        try:
            with early.watch(self._on_read):
                importlib.import_module(name)
        except (Exception, SystemExit) as error:
            self.step_aside(f"importing it raised {type(error).__name__}: {error}", name)
        if os.getpid() != self._pid:
            os._exit(0)  # It has forked, and only one of us can be the child.
        if _holds_a_gpu():
            self._refuse_the_gpu()  # C code has gone round the guard.
        # `--preload` is the user's word that such a copy does no harm.
        if early.loopers and name not in self._plan["preload"]:
            looper = min(early.loopers)
            self.step_aside(f"{looper} reads the whole environment as it is imported", name)
        self._importing = None
        self._imports.append(early)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        """Every import comes by here. This finds what the other finders would."""
        early = self._importing
        if early is None:
            return None
        self._gpu_guard.cover_torch()
        if path is None:
            early.sought.add(name)
            self._places.setdefault(name, locate(name, self._path))
        if not is_being_imported(name):
            return None
        if not self._launcher.turn:
            self._launcher.listen(self._background.seconds_to_rest())
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is None:
                continue
            if spec.has_location and spec.origin:
                if not is_installed(spec.origin):
                    reason = f"it imports {spec.origin}, which must be read afresh"
                    self.step_aside(reason, early.name)
                self._versions[spec.origin] = file_version(spec.origin)
            return spec
        return None

    # Doubts

    def _on_read(self, variable: str) -> None:
        if self._importing and variable in self._plan["volatile"]:
            reason = f"it reads {variable} as it is imported, and each attempt has its own"
            self.step_aside(reason, self._importing.name)

    def _refuse_the_gpu(self) -> NoReturn:
        if self._importing:
            self.step_aside("importing it would open the GPU", self._importing.name)
        self.step_aside("a thread that an import started would open the GPU")

    def _read_left_out(self) -> set[str]:
        with open(self._plan["left_out"], encoding="utf-8") as file:
            return set(file.read().split())

    def _check_that_nothing_has_changed(self) -> None:
        turn = self._launcher.turn
        if turn["argv"][: self._command_length] != self._plan["argv"][: self._command_length]:
            self.step_aside("the command has changed")
        left_out = self._read_left_out()
        variables = changed_variables(self._plan["environ"], turn["environ"])
        for early in self._imports:
            if early.name in left_out:
                self.step_aside(f"the last child found that {early.name} must not come early")
            for name in early.variables & variables:
                self.step_aside(f"{early.name} read {name} as it was imported, and it has changed")
        if getattr(sys.stdout, "write_through", False):
            variables.discard("PYTHONUNBUFFERED")  # We have `-u`, which does the same.
        for name in variables:
            if name.startswith(("PYTHON", "LD_")):
                self.step_aside(f"{name} has changed, and Python reads it as it starts")

        for file, _ in _list_installed(self._path) ^ self._installed:
            self.step_aside(f"the installed packages have changed: {file}")
        # After an edit, the notes no longer say what the script imports, or what it does first.
        for note in self._notes:
            self._versions.update(note["own_files"])
        for file, version in self._versions.items():
            if file_version(file) != version:
                self.step_aside(f"{file} has changed since it was imported")
        importlib.invalidate_caches()
        for name, place in self._places.items():
            now = locate(name, self._path)
            if now != place:
                self.step_aside(f"importing {name} would now find {now or 'nothing'}")
        for note in self._notes:
            self._check_note(note)  # A folder that the script adds to the path may have changed.

    def step_aside(self, reason: str, module: str = "") -> NoReturn:
        """`module` is to blame, and later standbys leave it out."""
        if module:
            append_line(self._plan["left_out"], module)
        self._launcher.tell("SteppedAside", module=module, reason=reason[:500])
        if self._launcher.turn:
            _replace_output(self._launcher.descriptors)
            self._background.end()
            self._start_cold()
        os._exit(1)

    def _give_up(self, module: str, reason: str) -> NoReturn:
        """The script is running, and has shown that an early import was wrong."""
        append_line(self._plan["left_out"], module)
        # A process that others know of cannot start again alone. Its failure restarts them all.
        can_start_again = os.getpid() == self._pid and _is_alone()
        remedy = "starting the script again, cold" if can_start_again else "failing this attempt"
        message = f"trio-replica: {remedy}: {module} was imported ahead of time, but {reason}\n"
        with suppress(Exception):
            sys.stdout.flush()
        with suppress(OSError):
            os.write(2, os.fsencode(message))
            if can_start_again:
                os.chdir(self._folder)
                self._start_cold()
        os._exit(1)

    def _start_cold(self) -> NoReturn:
        turn = self._launcher.turn
        os.execvpe(turn["argv"][0], turn["argv"], turn["environ"])

    # The turn

    def _become_the_child(self) -> None:
        turn = self._launcher.turn
        for name in changed_variables(self._plan["environ"], turn["environ"]):
            if name in turn["environ"]:
                os.environ[name] = turn["environ"][name]
            else:
                os.environ.pop(name, None)
        arguments = turn["argv"][self._command_length :]
        original = getattr(sys, "orig_argv", None)  # Python 3.10 added it.
        if original:
            original[len(original) - len(sys.argv[1:]) :] = arguments
        sys.argv[1:] = arguments
        # The script will not import these again, yet the next standby must hear of them.
        for note in self._notes:
            append_line(turn["environ"]["TRIO_REPLICA_IMPORTS_FILE"], ascii(note))
        self._background.end()
        _release_output(self._launcher.descriptors)
        self._launcher.tell("Started")
        self._launcher.socket.close()


# What is on disk


def _has_own_sitecustomize() -> bool:
    """It would run ahead of its attempt, and before we could watch what it reads."""
    file = namespace(sys.modules.get("sitecustomize")).get("__file__")
    return file is not None and not is_installed(file)


def _script_folder() -> list[str]:
    """What Python will put first on `sys.path`, if anything."""
    script = sys.argv[0]
    if getattr(sys.flags, "safe_path", False):
        return []
    if script == "-c":
        return [""]
    if script == "-m":
        return [os.getcwd()]
    if os.path.isdir(script):
        return [os.path.abspath(script)]
    return [os.path.dirname(os.path.realpath(script))]


def _list_installed(path: list[str]) -> set[tuple[str, int | None]]:
    """A listing that changes when a package is added, removed or installed again.

    The job may write in a folder of the user's own, so only an installer's records count there.
    """
    folders = path.copy()
    if site.ENABLE_USER_SITE:
        folders.append(site.getusersitepackages())  # It is on the path only once it exists.
    listing: set[tuple[str, int | None]] = set()
    for folder in folders:
        with suppress(OSError):
            for name in os.listdir(folder or "."):
                file = os.path.join(folder, name)
                if name.endswith(_INSTALL_RECORDS):
                    listing.add((file, file_version(file)))
                elif is_installed(file) and name != "__pycache__":
                    listing.add((file, None))
    return listing


# The GPU


class _GpuGuard:
    """Calls `refuse` in place of anything that would open a GPU, which the live job is using."""

    def __init__(self, refuse: Callable[[], NoReturn]) -> None:
        self._refuse = refuse
        self._originals: list[tuple[object, str, object]] = []
        self._covers_torch = False
        self._cover_ctypes("__init__", _GPU_DRIVER)
        self._cover_ctypes("__getitem__", _GPU_FUNCTION)

    def cover_torch(self) -> None:
        """Call this often, so that it acts as soon as PyTorch has loaded its C extension."""
        extension = sys.modules.get("torch._C")
        if extension is None or self._covers_torch:
            return
        self._covers_torch = True
        for name in _TORCH_GPU_CALLS:
            if hasattr(extension, name):
                # The removal of a plain function would look like a patch by the script.
                self._replace(extension, name, partial(self._call, getattr(extension, name)))

    def _cover_ctypes(self, method: str, names: re.Pattern[str]) -> None:
        original = getattr(ctypes.CDLL, method)

        def guarded(library: object, name: object, *args: object, **kwargs: object) -> object:
            if names.search(str(name)):
                return self._call(original, library, name, *args, **kwargs)
            return original(library, name, *args, **kwargs)

        self._replace(ctypes.CDLL, method, guarded)

    def _replace(self, owner: object, name: str, replacement: object) -> None:
        self._originals.append((owner, name, getattr(owner, name)))
        setattr(owner, name, replacement)

    def _call(self, original: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        if self._originals:
            self._refuse()
        return original(*args, **kwargs)  # An import has kept a reference to its replacement.

    def remove(self) -> None:
        while self._originals:
            setattr(*self._originals.pop())


def _holds_a_gpu() -> bool:
    for descriptor in _open_descriptors():
        with suppress(OSError):
            if os.readlink(f"/proc/self/fd/{descriptor}").startswith(("/dev/nvidia", "/dev/kfd")):
                return True
    return False


# The process


def _open_descriptors() -> list[int]:
    with suppress(OSError):
        return [int(name) for name in os.listdir("/dev/fd")]
    return []


def _is_alone() -> bool:
    """Whether this process has no socket of its own, and no child."""
    for descriptor in _open_descriptors():
        with suppress(OSError):
            if descriptor > 2 and stat.S_ISSOCK(os.fstat(descriptor).st_mode):
                return False
    try:
        os.waitpid(-1, os.WNOHANG)
    except ChildProcessError:
        return True
    return False


def _resident_bytes() -> int:
    with suppress(OSError), open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    return 0


def _hold_output(free_name: str) -> None:
    """What our imports print belongs to the coming attempt, so keep it in files until then."""
    for number in 1, 2:
        descriptor = os.open(free_name, os.O_RDWR | os.O_CREAT | os.O_EXCL | os.O_APPEND, 0o600)
        os.unlink(free_name)
        os.dup2(descriptor, number)
        os.close(descriptor)


def _replace_output(descriptors: Sequence[int]) -> None:
    for number, descriptor in enumerate(descriptors, 1):
        os.dup2(descriptor, number)
        os.close(descriptor)


def _release_output(descriptors: Sequence[int]) -> None:
    """Take the attempt's streams, and write to them what was held."""
    held = [os.pread(number, _HELD_BYTES, 0) for number in (1, 2)]
    _replace_output(descriptors)
    for number, data in enumerate(held, 1):
        with suppress(OSError), open(number, "wb", closefd=False) as stream:
            stream.write(data)
    if os.isatty(1) and sys.__stdout__ and not sys.__stdout__.write_through:
        sys.__stdout__.reconfigure(line_buffering=True)


class _Background:
    """Keeps us out of the running job's way. `nice` would do, but only root can undo that."""

    def __init__(self) -> None:
        self._score = ""
        self._is_batch = False
        self._slice_began = time.monotonic(), time.process_time()
        with suppress(OSError), open(_OUT_OF_MEMORY_SCORE) as file:
            self._score = file.read()
        append_line(_OUT_OF_MEMORY_SCORE, "1000")  # If memory runs out, the kernel takes us first.
        if sys.platform == "linux":
            with suppress(OSError):
                if os.sched_getscheduler(0) == os.SCHED_OTHER:
                    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                    self._is_batch = True

    def seconds_to_rest(self) -> float:
        """There are some only if we have lately had to wait for the CPU."""
        passed = time.monotonic() - self._slice_began[0]
        worked = time.process_time() - self._slice_began[1]
        if worked < _SLICE_SECONDS:
            return 0
        seconds = 0.0
        if passed > 1.25 * worked:
            seconds = min(passed, 3 * worked)
        self._slice_began = time.monotonic() + seconds, time.process_time()
        return seconds

    def end(self) -> None:
        append_line(_OUT_OF_MEMORY_SCORE, self._score.strip())
        if sys.platform == "linux" and self._is_batch:
            with suppress(OSError):
                for thread in os.listdir("/proc/self/task"):  # An import may have started some.
                    with suppress(ProcessLookupError):
                        os.sched_setscheduler(int(thread), os.SCHED_OTHER, os.sched_param(0))


class _Launcher:
    """Lines of JSON over a socket. The launcher sends a plan, and later our turn."""

    def __init__(self, descriptor: int) -> None:
        self.turn: dict[str, Any] = {}  # The `argv` and `environ` to go on with.
        self.descriptors = array.array("i")  # The standard output and error, which come with it.
        self.socket = socket.socket(fileno=descriptor)
        self.socket.set_inheritable(False)
        self.socket.setblocking(True)
        self._unread = b""
        self._is_listening = _thread.allocate_lock()  # An import's threads may import too.
        self.plan = self._receive()

    def tell(self, what: str, **facts: object) -> None:
        with suppress(OSError):
            self.socket.sendall(json.dumps({"type": what, **facts}).encode() + b"\n")

    def listen(self, seconds: float) -> None:
        """Wait for our turn, for at most that long."""
        poll = select.poll()
        poll.register(self.socket, select.POLLIN)
        with self._is_listening:
            if not self.turn and (self._unread or poll.poll(seconds * 1000)):
                self.turn = self._receive()
                self.tell("Taken")

    def _receive(self) -> Any:
        while b"\n" not in self._unread:
            data, extras, _, _ = self.socket.recvmsg(1 << 16, socket.CMSG_SPACE(2 * 4))
            if not data:
                os._exit(1)
            self._unread += data
            for _, _, descriptors in extras:
                self.descriptors.frombytes(descriptors)
        line, _, self._unread = self._unread.partition(b"\n")
        return json.loads(line)
