"""Which simulated process the running code belongs to. Its tasks and threads inherit that."""

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import TYPE_CHECKING, NamedTuple, NoReturn

if TYPE_CHECKING:
    from ._kernel.debt import Debt
    from ._signals import Handlers
    from ._threads import Threads


class Resident(NamedTuple):
    environ: Mapping[str, str]
    handlers: "Handlers"
    refuse: Callable[[str], NoReturn]
    debt: "Debt"
    threads: "Threads"
    record: Callable[[str, str], None]


resident: ContextVar[Resident | None] = ContextVar("resident", default=None)
