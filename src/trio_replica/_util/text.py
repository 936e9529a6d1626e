"""Turning ranks, exceptions and other people's text into words that are safe to show."""

from collections.abc import Iterable

_SHOWN_RANGES = 32

# The detail of a loss in which the peer's kernel closed the connection, and nobody reset it.
CLOSED_IN_ORDER = "the connection ended without a goodbye"


class ExceptionText(str):
    """A detail for `fail()` that describes an exception, so that the others are told "raised".

    An adapter's body runs in another thread than the block, which never sees its exception.
    """


def printable(text: str) -> str:
    """Return `text` with whatever is not printable escaped, as in a Python literal.

    It can then neither forge a line nor drive a terminal. Fields such as `detail` and `host` are
    as a peer sent them, so pass them through this before you show them.
    """
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def sentence(start: str, detail: str) -> str:
    """`detail` may come from a peer, so it may be unsafe, empty or have a full stop of its own."""
    detail = printable(detail).strip()
    text = f"{start}: {detail}" if detail else start
    return text if text.endswith((".", "!", "?")) else f"{text}."


def clip(text: str, limit: int) -> str:
    """Make `text` fit for the wire: valid Unicode, at most `limit` characters."""
    text = text[: limit + 1].encode(errors="backslashreplace").decode()
    return text if len(text) <= limit else text[: limit - 3] + "..."


def to_ranges(ranks: Iterable[int]) -> list[tuple[int, int]]:
    """Pack ranks as each run's first and last: `[7, 1, 2]` gives `[(1, 2), (7, 7)]`."""
    ranges: list[tuple[int, int]] = []
    for rank in sorted(ranks):
        if ranges and rank <= ranges[-1][1] + 1:
            ranges[-1] = (ranges[-1][0], rank)
        else:
            ranges.append((rank, rank))
    return ranges


def from_ranges(ranges: Iterable[tuple[int, int]]) -> tuple[int, ...]:
    """Undo `to_ranges`. Ranges may overlap. If a peer sent them, check their bounds first."""
    ranks: list[int] = []
    for first, last in sorted(ranges):
        # Skipping overlaps bounds the result, whatever a peer sent.
        ranks.extend(range(max(first, ranks[-1] + 1) if ranks else first, last + 1))
    return tuple(ranks)


def format_ranks(ranks: Iterable[int]) -> str:
    """Write ranks as sorted ranges: `[7, 1, 2, 3]` gives `"1-3, 7"`.

    After 32 ranges the remaining ranks are only counted, as in `" and 40 more"`.
    """
    ranges = to_ranges(ranks)
    text = ", ".join(f"{a}" if a == b else f"{a}-{b}" for a, b in ranges[:_SHOWN_RANGES])
    unshown = sum(last - first + 1 for first, last in ranges[_SHOWN_RANGES:])
    return f"{text} and {unshown} more" if unshown else text


def name_ranks(ranks: Iterable[int]) -> str:
    ranks = list(ranks)
    return f"rank{'' if len(ranks) == 1 else 's'} {format_ranks(ranks)}"


def name_process(rank: int, host: str, pid: int) -> str:
    return f"rank {rank} ({printable(host)}, pid {pid})"


def describe_exception(error: BaseException) -> str:
    if isinstance(error, BaseExceptionGroup):
        others = len(error.exceptions) - 1
        return describe_exception(error.exceptions[0]) + (f" (and {others} more)" if others else "")
    try:
        text = str(error)
    except Exception:
        text = "<str() failed>"
    return f"{type(error).__name__}: {text}" if text else type(error).__name__
