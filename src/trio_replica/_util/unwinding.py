"""An `asynccontextmanager` that Ctrl-C cannot cut in half."""

from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import wraps
from typing import Any, Generic, ParamSpec, TypeVar

from trio.lowlevel import enable_ki_protection

P = ParamSpec("P")
T = TypeVar("T")


def protected_context_manager(
    generator_fn: Callable[P, AsyncIterator[T]],
) -> Callable[P, AbstractAsyncContextManager[T]]:
    """Protecting the generator is not enough, since contextlib's own frames come first.

    A Ctrl-C during a long C call that ends the body is raised just there, and would abandon
    the generator with its nursery open.
    """
    make = asynccontextmanager(generator_fn)

    @wraps(generator_fn)
    def make_protected(*args: P.args, **kwargs: P.kwargs) -> AbstractAsyncContextManager[T]:
        return _Protected(make(*args, **kwargs))

    return make_protected


class _Protected(Generic[T]):
    def __init__(self, manager: AbstractAsyncContextManager[T]) -> None:
        self._manager = manager

    @enable_ki_protection
    async def __aenter__(self) -> T:
        return await self._manager.__aenter__()

    @enable_ki_protection
    async def __aexit__(self, *exc_info: Any) -> bool | None:
        return await self._manager.__aexit__(*exc_info)
