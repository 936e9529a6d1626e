"""The line on a terminal that shows who assembly is waiting for."""

from typing import NoReturn

import trio

from trio_replica import format_ranks

from .output.console import Console
from .status import NodeStatus

_BAR_WIDTH = 20
_REDRAW_SECONDS = 0.25


async def show_progress(status: NodeStatus, addr: str, console: Console) -> NoReturn:
    while True:
        await status.wait_until_assembling(True)
        began = trio.current_time()
        try:
            while True:
                with trio.move_on_after(_REDRAW_SECONDS):
                    await status.wait_until_assembling(False)
                    break
                seconds = trio.current_time() - began
                console.show_status(f"{seconds:3.0f} s  {_describe(status, addr)}")
        finally:
            console.show_status("")


def _describe(status: NodeStatus, addr: str) -> str:
    if 0 in status.missing:
        return f"dialling the leader at {addr}"
    if not status.nodes_missing:
        return "joined; waiting for the others"
    here = status.nnodes - status.nodes_missing
    bar = ("#" * (_BAR_WIDTH * here // status.nnodes)).ljust(_BAR_WIDTH, ".")
    text = f"[{bar}] {here} of {status.nnodes} nodes"
    if status.nodes_missing != len(status.missing):
        return text  # Some have come without a rank, so we cannot say which are missing.
    return f"{text}; missing {format_ranks(status.missing)}"
