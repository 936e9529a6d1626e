"""The errors for a block that is entered outside trio. Each names the adapter to use instead."""

from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager
from typing import NoReturn, ParamSpec, TypeVar

from trio.lowlevel import enable_ki_protection, in_trio_task

from .unwinding import Protected, protected_context_manager

P = ParamSpec("P")
T = TypeVar("T")


def trio_context_manager(
    generator_fn: Callable[P, AsyncIterator[T]],
) -> Callable[P, AbstractAsyncContextManager[T]]:
    return protected_context_manager(generator_fn, _TrioOnly)


class _TrioOnly(Protected[T]):
    @enable_ki_protection
    async def __aenter__(self) -> T:
        if not in_trio_task():
            raise RuntimeError(
                "trio_replica.open_replica() runs under trio. "
                "Under asyncio, use `async with trio_replica.aio.open_replica(...)`."
            )
        return await super().__aenter__()

    def __enter__(self) -> NoReturn:
        raise TypeError(
            "trio_replica.open_replica() needs `async with`, under trio. "
            "Without an event loop, use `with trio_replica.blocking.open_replica(...)`."
        )

    def __exit__(self, *exc_info: object) -> None:
        """Without this, Python would raise an error of its own and not call `__enter__`."""
