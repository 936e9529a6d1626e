"""Checking a user's callback. An async one would be called and never awaited."""

import inspect
from typing import TypeVar

T = TypeVar("T")


def is_plain_function(thing: object) -> bool:
    return callable(thing) and not inspect.iscoroutinefunction(thing)


def check_callback(name: str, callback: T) -> T:
    if callback is not None and not is_plain_function(callback):
        raise TypeError(f"{name} must be a plain function, not {callback!r}")
    return callback


def check_handler(handler: object) -> None:
    """A lambda may return an awaitable, so an async function cannot be told from a plain one."""
    if not callable(handler):
        raise TypeError(f"handler must be a function that takes the question, not {handler!r}")
