"""Checking the arguments of `run_replica`, before anything is opened."""

from collections.abc import Mapping
from typing import Any

import trio

from .._util.callbacks import check_callback, is_plain_function
from .._util.seconds import check_seconds
from .._wire.messages import MAX_RESTARTS_KEY


def check_arguments(
    body: object,
    max_restarts: object,
    stable_after: object,
    stop: object,
    options: Mapping[str, Any],
) -> None:
    """`open_replica` checks the rest, but it sees only our versions of `config` and `on_event`."""
    if not callable(body):
        raise TypeError(f"body must be an async function that takes the replica, not {body!r}")
    if isinstance(max_restarts, bool) or not isinstance(max_restarts, int):
        raise TypeError(f"max_restarts must be a whole number, not {max_restarts!r}")
    if max_restarts < 0:
        raise ValueError(f"max_restarts must be 0 or more, not {max_restarts}")
    if not is_plain_function(stable_after):
        check_seconds("stable_after", stable_after, may_be_zero=True, may_be_infinite=True)
    if not isinstance(stop, trio.Event | None):
        raise TypeError(f"stop must be a trio.Event, not {stop!r}")
    check_callback("on_event", options.get("on_event"))
    if not isinstance(config := options.get("config"), Mapping | None):
        raise TypeError(f"config must be a mapping, not {type(config).__name__}")
    if MAX_RESTARTS_KEY in (config or {}):
        raise ValueError(
            f"the config key {MAX_RESTARTS_KEY!r} is run_replica's own; choose another"
        )
