"""Replacing functions in the whole interpreter while a simulation is open.

Each replacement asks whose code is running, and outside a node it calls the real function.
Changing `time.sleep` alone would miss a module that has said `from time import sleep` before, so
the other places that hold such a function are searched for, and changed too.
"""

import contextlib
import gc
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from types import CellType, FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

from ._runner import resident

# An object, the name of an attribute, and a function that makes the new value from the old one.
Wrapping = tuple[object, str, Callable[[Any], object]]

# These measure the test run, or are what the simulation itself is made of.
_KEEP_THE_REAL_FUNCTIONS = ("_pytest", "_thread", "pytest_timeout", "trio._core", "trio_replica")


class StandIn:
    """Takes the place of the function `name` of `module`.

    On a node it calls `simulate(process, ...)`, which may return `NotImplemented` to have the real
    function called after all. Like a built-in function, it does not become a method in a class.
    """

    def __init__(self, module: ModuleType, name: str, simulate: Callable[..., Any]) -> None:
        self.module = module
        self.real = getattr(module, name)
        self.__name__ = self.__qualname__ = name
        self._simulate = simulate

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if process := resident.get():
            result = self._simulate(process, *args, **kwargs)
            if result is not NotImplemented:
                return result
        return self.real(*args, **kwargs)

    # `shutil` looks for the real function in sets, such as `os.supports_follow_symlinks`.

    def __eq__(self, other: object) -> bool:
        return other is self or other is self.real

    def __hash__(self) -> int:
        return hash(self.real)


def on_nodes(simulate: Callable[..., object]) -> Callable[[Any], object]:
    """For a `Wrapping`: on a node, `simulate(process, ...)` is called in the original's place."""

    def wrap(original: Callable[..., object]) -> object:
        def call(*args: Any, **kwargs: Any) -> object:
            if process := resident.get():
                return simulate(process, *args, **kwargs)
            return original(*args, **kwargs)

        return call

    return wrap


class _Place(NamedTuple):
    """Somewhere that holds a function, or a tuple of default arguments."""

    get: Callable[[], object]
    set: Callable[[Any], object]


class Patches:
    """All the replacements. Simulations may overlap, and the last to end takes them out."""

    def __init__(
        self, stand_ins: list[StandIn], wrappings: list[Callable[[], Iterable[Wrapping]]]
    ) -> None:
        self._stand_ins = stand_ins
        self._wrappings = wrappings
        self._sleep = next(each for each in stand_ins if each.real is time.sleep)
        self._places: list[_Place] = []
        self._searched_at = 0, 0
        self._simulations = 0
        self._undo = contextlib.ExitStack()

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        self._simulations += 1
        try:
            if self._simulations == 1:
                self._install()
            yield
        finally:
            self._simulations -= 1
            if not self._simulations:
                self._undo.close()

    def _install(self) -> None:
        for wrappings in self._wrappings:
            for owner, name, wrapper in wrappings():
                self._wrap(owner, name, wrapper)
        self._undo.callback(self._restore)
        self._replace()
        # A search takes many milliseconds, so it is repeated only if there may be more to find.
        if self._searched_at != (len(sys.modules), self._real_sleeps()):
            self._restore()
            self._places = list(_search(self._stand_ins, self._sleep))
            self._replace()
            self._searched_at = len(sys.modules), self._real_sleeps()
        # No search can change a tuple or a local variable. A profiler sees a call through one.
        if self._real_sleeps() and sys.getprofile() is None:
            for set_profile in sys.setprofile, threading.setprofile:
                set_profile(self._refuse_real_sleep)
                self._undo.callback(set_profile, None)

    def _wrap(self, owner: object, name: str, wrapper: Callable[[Any], object]) -> None:
        original = getattr(owner, name)
        is_inherited = name not in getattr(owner, "__dict__", [name])
        setattr(owner, name, wrapper(original))
        if is_inherited:
            self._undo.callback(delattr, owner, name)
        else:
            self._undo.callback(setattr, owner, name, original)

    def _replace(self) -> None:
        self._swap({id(each.real): each for each in self._stand_ins})

    def _restore(self) -> None:
        self._swap({id(each): each.real for each in self._stand_ins})

    def _swap(self, replacements: dict[int, object]) -> None:
        for place in self._places:
            value = place.get()
            if type(value) is tuple:
                place.set(tuple(replacements.get(id(each), each) for each in value))
            elif id(value) in replacements:
                place.set(replacements[id(value)])

    def _real_sleeps(self) -> int:
        """How many references to the real `time.sleep` are left, besides ours and the argument."""
        return sys.getrefcount(self._sleep.real) - 2

    def _refuse_real_sleep(self, frame: FrameType, event: str, function: object) -> None:
        if function is not self._sleep.real or event != "c_call" or frame.f_globals is globals():
            return
        if process := resident.get():
            raise process._fail(
                "called the real time.sleep, which a tuple or a local variable has held since "
                "before the simulation opened. Write time.sleep where it is needed"
            )


def _search(stand_ins: list[StandIn], sleep: StandIn) -> Iterator[_Place]:
    """Find the real functions in the globals of modules, in closures and in default arguments.

    `time.sleep` is also looked for in objects. Those keep the others, since trio's own clock is
    an object that holds `time.perf_counter`.
    """
    functions = [each.real for each in stand_ins]
    wanted = set(map(id, functions))
    yield from (_attribute(each.module, each.__name__) for each in stand_ins)
    for name, module in list(sys.modules.items()):
        if type(module) is ModuleType and not name.startswith(_KEEP_THE_REAL_FUNCTIONS):
            yield from _entries(vars(module), wanted)

    holders = gc.get_referrers(*functions)
    for holder in holders:
        if type(holder) is CellType:
            yield _attribute(holder, "cell_contents")
        elif holder is not functions and holder is not sleep and holder is not vars(sleep):
            yield from _in_object(holder, sleep.real)

    # Default arguments are in a tuple or a dict, and so are the attributes of a class.
    containers = [each for each in holders if type(each) in (tuple, dict)]
    for owner in gc.get_referrers(*(each for each in containers if not _is_globals(each))):
        if type(owner) is FunctionType:
            yield _attribute(owner, "__defaults__")
            yield from _entries(owner.__kwdefaults__ or {}, wanted)
        elif isinstance(owner, type):
            yield from (_attribute(owner, k) for k, v in vars(owner).items() if v is sleep.real)


def _in_object(holder: Any, function: object) -> Iterator[_Place]:
    if type(holder) is partial and holder.func is function:
        yield _Place(lambda: holder.func, partial(_set_function, holder))
    elif type(holder) is list:
        for index in (index for index, value in enumerate(holder) if value is function):
            yield _Place(partial(_item_of, holder, index), partial(holder.__setitem__, index))
    elif not isinstance(holder, type):
        names = holder if isinstance(holder, dict) else getattr(holder, "__dict__", {})
        if "__module__" not in names:  # A class caches its attributes, so only `setattr` will do.
            yield from _entries(names, {id(function)})


def _set_function(holder: Any, function: object) -> None:
    holder.__setstate__((function, holder.args, holder.keywords, vars(holder)))


def _is_globals(container: Any) -> bool:
    return type(container) is dict and "__name__" in container


def _item_of(holder: list[object], index: int) -> object:
    return holder[index] if index < len(holder) else None


def _entries(names: dict[Any, object], wanted: set[int]) -> Iterator[_Place]:
    for key in [key for key, value in names.items() if id(value) in wanted]:
        yield _Place(partial(names.get, key), partial(names.__setitem__, key))


def _attribute(owner: object, name: str) -> _Place:
    def get() -> object:
        with contextlib.suppress(AttributeError, ValueError):  # deleted, or an empty cell
            return getattr(owner, name)
        return None

    return _Place(get, partial(setattr, owner, name))
