"""What a package takes from its surroundings as it is imported, and so would get wrong if early."""

from __future__ import annotations

import mmap
import os
import sys
from collections.abc import Callable
from contextlib import suppress

# Python's copy of a variable's value is a new object each time. Ours for this one is not, so its
# count of references shows whether somebody has kept a copy of the whole environment.
MARKER = "TRIO_REPLICA_STANDING_BY"
_MARKERS_VALUE = f"pid {os.getpid()}"

SET_BY_THE_SCRIPT = "the script sets {} before importing it; set that outside the script"


class Captures:
    """A `with` block around one import."""

    def __init__(self, on_read: Callable[[str], None]) -> None:
        self.variables: set[str] = set()  # Those that Python code asked for by name.
        self.modules: set[str] = set()  # All that the import loaded.
        self.kept_the_environment = False
        self._on_read = on_read
        self._libraries: set[str] = set()
        self._searched: dict[str, bool] = {}

    def __enter__(self) -> None:
        self.modules = set(sys.modules)
        self._libraries = _mapped_libraries()
        self._references = sys.getrefcount(_MARKERS_VALUE)
        self._get = get = os._Environ.__getitem__

        def get_and_note(environ: os._Environ[str], key: str) -> str:
            value_is_ours = key == MARKER
            caller = sys._getframe(1).f_code
            # A copy or a loop reads every variable, but says nothing about which of them matter.
            if isinstance(key, (str, bytes)) and caller.co_name not in ("__iter__", "copy"):
                self.variables.add(os.fsdecode(key))
                self._on_read(os.fsdecode(key))
            return _MARKERS_VALUE if value_is_ours else get(environ, key)

        os._Environ.__getitem__ = get_and_note  # type: ignore[method-assign,assignment]

    def __exit__(self, *exception: object) -> None:
        os._Environ.__getitem__ = self._get  # type: ignore[method-assign]
        self.modules = set(sys.modules) - self.modules
        self._libraries = _mapped_libraries() - self._libraries
        self.kept_the_environment = sys.getrefcount(_MARKERS_VALUE) > self._references

    def may_have_read(self, variable: str) -> bool:
        """We cannot see C code's reads, so it counts if a library so much as contains the name."""
        if variable not in self.variables and variable not in self._searched:
            word = os.fsencode(variable) + b"\0"
            self._searched[variable] = any(_contains(file, word) for file in self._libraries)
        return variable in self.variables or self._searched[variable]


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


def has_opened_a_gpu() -> bool:
    cuda = sys.modules.get("torch.cuda")
    if cuda is not None and cuda.is_initialized():
        return True
    for descriptor in os.listdir("/proc/self/fd") if sys.platform == "linux" else ():
        with suppress(OSError):
            if os.readlink(f"/proc/self/fd/{descriptor}").startswith(("/dev/nvidia", "/dev/kfd")):
                return True
    return False
