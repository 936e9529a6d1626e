"""What it takes to leave a block that holds a nursery cleanly, whatever is raised and when.

A nursery wraps every exception in a group, and unwrapping that afterwards goes wrong: it strips a
group of the user's own, and it changes the exit code of `sys.exit` and Ctrl-C. `HeldError` carries
the exception round the nursery instead. `protected_context_manager` keeps Ctrl-C from landing
where it would leave the nursery open.
"""

import inspect
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import wraps
from types import GenericAlias, TracebackType
from typing import Any, Generic, ParamSpec, TypeVar, get_args

import trio
from trio.lowlevel import enable_ki_protection

from .logs import log

P = ParamSpec("P")
T = TypeVar("T")


class HeldError:
    """Holds the one exception that the block will raise."""

    def __init__(self) -> None:
        self.error: BaseException | None = None

    def catch(self, *, cancellation: bool = True) -> "_Catch":
        """A context manager that swallows any exception, and keeps it."""
        return _Catch(self, cancellation)

    def keep(self, error: BaseException, *, unless_taken: bool = False) -> None:
        """Any error beats a cancellation, and Ctrl-C beats any error."""
        earlier = self.error
        if earlier is None or _real_part(earlier) is None:
            self.error = error
        elif _real_part(error) is not None and error is not earlier:
            interrupt = isinstance(error, KeyboardInterrupt)
            if interrupt or not (unless_taken or isinstance(earlier, KeyboardInterrupt)):
                self.error, error = error, earlier
            text = "another exception came out of the block instead of this"
            log(logging.getLogger("trio_replica"), logging.ERROR, text, error=error)

    def error_besides_cancellation(self) -> BaseException | None:
        return None if self.error is None else _real_part(self.error)

    def raise_if(self, kind: type[BaseException]) -> None:
        if isinstance(self.error, kind):
            context = self.error.__context__
            try:
                raise self.error
            finally:
                self.error.__context__ = context  # Raising it again has overwritten this.
                self.error = None  # The traceback refers to us: make no cycle.


class _Catch:
    def __init__(self, held: HeldError, cancellation: bool) -> None:
        self._held = held
        self._cancellation = cancellation

    def __enter__(self) -> None:
        pass

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool:
        if error is None or (not self._cancellation and _holds_cancellation(error)):
            return False
        self._held.keep(error)
        return True


def _holds_cancellation(error: BaseException) -> bool:
    if isinstance(error, BaseExceptionGroup):
        return error.subgroup(trio.Cancelled) is not None
    return isinstance(error, trio.Cancelled)


def _real_part(error: BaseException) -> BaseException | None:
    if isinstance(error, BaseExceptionGroup):
        return error.split(trio.Cancelled)[1]
    return None if isinstance(error, trio.Cancelled) else error


class Protected(Generic[T]):
    def __init__(self, manager: AbstractAsyncContextManager[T]) -> None:
        self._manager = manager

    @enable_ki_protection
    async def __aenter__(self) -> T:
        return await self._manager.__aenter__()

    @enable_ki_protection
    async def __aexit__(self, *exc_info: Any) -> bool | None:
        return await self._manager.__aexit__(*exc_info)


def protected_context_manager(
    generator_fn: Callable[P, AsyncIterator[T]], wrapper: type[Protected[T]] = Protected
) -> Callable[P, AbstractAsyncContextManager[T]]:
    """An `asynccontextmanager` that Ctrl-C cannot cut in half.

    Protecting the generator is not enough, since contextlib's own frames come first. A Ctrl-C
    during a long C call that ends the body is raised just there, and would abandon the generator
    with its nursery open.
    """
    make = asynccontextmanager(generator_fn)

    @wraps(generator_fn)
    def make_protected(*args: P.args, **kwargs: P.kwargs) -> AbstractAsyncContextManager[T]:
        return wrapper(make(*args, **kwargs))

    # `wraps` has copied the generator's signature, so `help()` would promise an `AsyncIterator`.
    signature = inspect.signature(generator_fn)
    yielded = get_args(signature.return_annotation)[:1] or (Any,)
    returns = GenericAlias(AbstractAsyncContextManager, yielded)
    make_protected.__annotations__ = generator_fn.__annotations__ | {"return": returns}
    vars(make_protected)["__signature__"] = signature.replace(return_annotation=returns)
    return make_protected


@protected_context_manager
async def call_after(
    wait: Callable[[], Awaitable[object]], callback: Callable[[], object]
) -> AsyncIterator[None]:
    """Call `callback` if `wait()` returns during this block. Exceptions come out bare."""

    @enable_ki_protection
    async def watch() -> None:
        with watching:
            await wait()
            callback()

    held, watching = HeldError(), trio.CancelScope(shield=True)
    try:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(watch)
            with held.catch():
                yield
            watching.cancel()
    except BaseExceptionGroup as group:  # Only a Ctrl-C that landed as the nursery closed.
        held.keep(group.exceptions[0])
    held.raise_if(BaseException)
