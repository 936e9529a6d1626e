"""Replacing a function even for code that has said `from time import sleep` or the like before."""

import contextlib
import functools
import gc
import sys
import time
from collections.abc import Callable, KeysView
from types import CellType, FunctionType, ModuleType
from typing import Any

Swap = Callable[[object, object], None]  # puts the second in one place, if the first is there

# These measure the test run itself.
_KEEP_REAL_TIME = ("_pytest", "pytest_timeout", "trio", "trio_replica")


class ImportedNames:
    """Finds the globals that hold certain objects, in modules other than Python's, trio's and ours.

    Searching takes milliseconds, so it is done again only after more has been imported.
    """

    def __init__(self) -> None:
        self._found: list[tuple[ModuleType, str]] = []
        self._modules_seen = 0

    def find(self, ids: KeysView[int]) -> list[tuple[ModuleType, str]]:
        if len(sys.modules) != self._modules_seen:
            self._modules_seen = len(sys.modules)
            skipped = sys.stdlib_module_names.union(_KEEP_REAL_TIME)
            self._found = [
                (module, key)
                for name, module in list(sys.modules.items())
                if type(module) is ModuleType and name.partition(".")[0] not in skipped
                if not ids.isdisjoint(map(id, vars(module).values()))
                for key, value in vars(module).items()
                if id(value) in ids
            ]
        return self._found


class Rebinding:
    """Replaces a function of `time` in the globals of every module, and in default arguments."""

    def __init__(self, name: str, make: Callable[[Any], Callable[..., Any]]) -> None:
        self.real = getattr(time, name)
        # Like a built-in function, a `partial` does not become a method when a class holds it.
        self.stand_in = functools.partial(make(self))
        vars(self.stand_in).update(__name__=name, __qualname__=name, __doc__=self.real.__doc__)
        self._places: list[Swap] = []
        self._searched_at: object = None
        self._in_functions: list[Swap] = []
        self._references = 0

    def replace(self) -> None:
        self._swap(self.real, self.stand_in)
        # Searching takes milliseconds, so it is done only if the references that are left differ.
        if self._strays() != self._searched_at:
            self.restore()
            self._places.clear()
            self._places = self._search()
            self._swap(self.real, self.stand_in)
            self._searched_at = self._strays()

    def restore(self) -> None:
        self._swap(self.stand_in, self.real)

    def _swap(self, old: object, new: object) -> None:
        for place in self._places:
            place(old, new)

    def _strays(self) -> object:
        return len(sys.modules)

    def _search(self) -> list[Swap]:
        # This search is the slowest, and most imports add no reference to the function.
        if (references := sys.getrefcount(self.real)) != self._references:
            self._references, self._in_functions = references, self._search_functions()
        return self._search_globals() + self._in_functions

    def _search_functions(self) -> list[Swap]:
        """As in `def wait(clock=time.monotonic)`. A dataclass keeps its factories in cells."""
        holders = gc.get_referrers(self.real)
        cells = [each for each in holders if type(each) is CellType]
        places: list[Swap] = [
            functools.partial(_swap_attribute, cell, "cell_contents") for cell in cells
        ]
        tuples = [each for each in holders if type(each) is tuple]
        keywords = [each for each in holders if type(each) is dict and "__name__" not in each]
        for owner in gc.get_referrers(*tuples, *keywords) if tuples or keywords else ():
            if type(owner) is FunctionType:
                places.append(functools.partial(_swap_default, owner))
        return places

    def _search_globals(self) -> list[Swap]:
        return [
            functools.partial(_swap_item, vars(module), key)
            for name, module in list(sys.modules.items())
            if type(module) is ModuleType and name.partition(".")[0] not in _KEEP_REAL_TIME
            if id(self.real) in map(id, vars(module).values())
            for key, value in vars(module).items()
            if value is self.real
        ]


class ThoroughRebinding(Rebinding):
    """Also in attributes, containers and `partial` objects.

    A local variable or a tuple cannot be changed. If one holds the function, a profiler looks out
    for calls of the real one, and tells `on_real_call`.
    """

    def __init__(
        self,
        name: str,
        make: Callable[[Any], Callable[..., Any]],
        on_real_call: Callable[[], None],
    ) -> None:
        super().__init__(name, make)
        self._on_real_call = on_real_call

    def replace(self) -> None:
        super().replace()
        self.watch_this_thread()

    def watch_this_thread(self) -> None:
        if self._strays() and sys.getprofile() is None:
            sys.setprofile(self._profile)

    def restore(self) -> None:
        if sys.getprofile() == self._profile:
            sys.setprofile(None)
        super().restore()

    def _profile(self, frame: object, event: str, function: object) -> None:
        if function is self.real and event == "c_call":
            self._on_real_call()

    def _strays(self) -> object:
        return sys.getrefcount(self.real) - 2  # our own, and the argument

    def _search(self) -> list[Swap]:
        places = self._search_functions()
        for holder in gc.get_referrers(self.real):
            if holder is self or holder is vars(self):
                continue
            if type(holder) is functools.partial:
                places.append(functools.partial(_swap_partial, holder))
            elif type(holder) is list:
                places.append(functools.partial(_swap_in_list, holder))
            else:
                places += self._search_names(holder)
        return places

    def _search_names(self, holder: object) -> list[Swap]:
        names = holder if isinstance(holder, dict) else getattr(holder, "__dict__", {})
        keys = [key for key, value in names.items() if value is self.real]
        if "__module__" in names:  # A class caches its attributes, so it must be told.
            for owner in gc.get_referrers(names):
                if isinstance(owner, type):
                    return [functools.partial(_swap_attribute, owner, key) for key in keys]
        return [functools.partial(_swap_item, names, key) for key in keys]


def _swap_item(holder: dict[Any, object], key: object, old: object, new: object) -> None:
    if holder.get(key) is old:
        holder[key] = new


def _swap_attribute(holder: object, name: str, old: object, new: object) -> None:
    with contextlib.suppress(ValueError):  # an empty cell
        if getattr(holder, name, None) is old:
            setattr(holder, name, new)


def _swap_in_list(holder: list[object], old: object, new: object) -> None:
    holder[:] = [new if each is old else each for each in holder]


def _swap_default(function: FunctionType, old: object, new: object) -> None:
    if defaults := function.__defaults__:
        function.__defaults__ = tuple(new if each is old else each for each in defaults)
    for name in (keywords := function.__kwdefaults__ or {}):
        _swap_item(keywords, name, old, new)


def _swap_partial(holder: Any, old: object, new: object) -> None:
    if holder.func is old:
        holder.__setstate__((new, holder.args, holder.keywords, vars(holder)))
