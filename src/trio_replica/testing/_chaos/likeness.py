"""Whether two failures are the same one.

A smaller plan may well fail for another reason, and showing that would send the reader after the
wrong bug. But ranks, pids, times and values change from run to run, and must not count.
"""

import re
import traceback

from ..._util.groups import leaves
from .script import FILENAME

# These are between a test and its failure in one run, and not in the next.
_MACHINERY = re.compile(
    r"(trio_replica\.testing|_trio_replica_pytest|_pytest|pluggy|pytest_trio|trio|outcome)(\.|$)"
)
_NUMBER = re.compile(r"-?\d+(\.\d+)?")
_DETAILS = re.compile(r"""[:\n'"(\[{<].*""", re.DOTALL)


def likeness(error: BaseException) -> frozenset[object]:
    """Equal for errors of one type, raised by the same lines, whose messages begin alike."""
    return frozenset(
        (type(leaf), _lines(leaf), _opening_words(leaf), str(getattr(leaf, "reason", "")))
        for leaf in leaves(error)
    )


def _lines(error: BaseException) -> tuple[tuple[str, int], ...]:
    return tuple(
        (frame.f_code.co_filename, line)
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_code.co_filename != FILENAME
        and not _MACHINERY.match(frame.f_globals.get("__name__", ""))
    )


def _opening_words(error: BaseException) -> str:
    return _NUMBER.sub("#", _DETAILS.sub("", str(error)))
