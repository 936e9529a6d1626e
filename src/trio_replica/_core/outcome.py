"""Carrying the body's exception around the nursery, which would wrap it in a group."""

from types import TracebackType

import trio

from .._events import EndingKind
from .._protocol.limits import MAX_DETAIL_CHARS
from .._protocol.messages import Leave
from .._util.text import clip, describe_exception
from .log import LOGGER


class Outcome:
    """Holds the one exception that the block will raise."""

    def __init__(self) -> None:
        self.error: BaseException | None = None

    def catch(self, *, cancellation: bool = True) -> "_Catch":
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
            LOGGER.error("another exception came out of the block instead of this", exc_info=error)

    def as_cause(self) -> Leave:
        """What to tell the other ranks."""
        if self.error is None:
            return Leave(EndingKind.LEFT, "its block ended while others were still working")
        if (error := _real_part(self.error)) is None:
            return Leave(EndingKind.CANCELLED, "a scope around its block was cancelled")
        return Leave(EndingKind.RAISED, clip(describe_exception(error), MAX_DETAIL_CHARS))

    def raise_if(self, kind: type[BaseException]) -> None:
        if isinstance(self.error, kind):
            context = self.error.__context__
            try:
                raise self.error
            finally:
                self.error.__context__ = context  # Raising it again has overwritten this.
                self.error = None  # The traceback refers to us: make no cycle.


class _Catch:
    def __init__(self, outcome: Outcome, cancellation: bool) -> None:
        self._outcome = outcome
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
        self._outcome.keep(error)
        return True


def _holds_cancellation(error: BaseException) -> bool:
    if isinstance(error, BaseExceptionGroup):
        return error.subgroup(trio.Cancelled) is not None
    return isinstance(error, trio.Cancelled)


def _real_part(error: BaseException) -> BaseException | None:
    if isinstance(error, BaseExceptionGroup):
        return error.split(trio.Cancelled)[1]
    return None if isinstance(error, trio.Cancelled) else error
