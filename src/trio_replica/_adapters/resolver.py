"""Name lookups that leave no thread behind. trio's own keep theirs for ten seconds, for reuse."""

import contextlib
import socket
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar

import trio

T = TypeVar("T")


class Resolver(trio.abc.HostnameResolver):
    async def getaddrinfo(self, *args: Any, **kwargs: Any) -> Any:
        return await _in_a_new_thread(partial(socket.getaddrinfo, *args, **kwargs))

    async def getnameinfo(self, *args: Any, **kwargs: Any) -> Any:
        return await _in_a_new_thread(partial(socket.getnameinfo, *args, **kwargs))


async def _in_a_new_thread(look_up: Callable[[], T]) -> T:
    """Nothing can interrupt a lookup. If this is cancelled, the thread ends when it is answered."""
    token, done = trio.lowlevel.current_trio_token(), trio.Event()
    answer: Future[T] = Future()

    def run() -> None:
        try:
            answer.set_result(look_up())
        except Exception as error:
            answer.set_exception(error)
        with contextlib.suppress(trio.RunFinishedError):
            token.run_sync_soon(done.set)

    thread = threading.Thread(target=run, name="trio-replica lookup", daemon=True)
    thread.start()
    await done.wait()
    thread.join()
    return answer.result()
