"""The children's output, on its way to our own streams and to log files.

This file has the options. `routing` decides where each stream goes, and a `relay` takes it there,
through `lines` if it needs a prefix. The `console` holds every destination, and flushes them at the
end.
"""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from ...options import flag
from ...plumbing import quoted

_STREAMS = {"0": (), "1": ("stdout",), "2": ("stderr",), "3": ("stdout", "stderr")}


@dataclass(frozen=True)
class Streams:
    """The value of --tee or --redirects: one code for all local ranks, or a code for some."""

    for_all: str = "0"
    by_local_rank: Mapping[int, str] | None = None

    def of(self, local_rank: int) -> tuple[str, ...]:
        return _STREAMS[(self.by_local_rank or {}).get(local_rank, self.for_all)]


def _parse_streams(text: str) -> Streams:
    compact = "".join(text.split())
    if compact in _STREAMS:
        return Streams(compact)
    if re.fullmatch(r"[0-9]{1,9}:[0-3](,[0-9]{1,9}:[0-3])*", compact):
        pairs = re.findall("([0-9]+):(.)", compact)
        return Streams(by_local_rank={int(local_rank): code for local_rank, code in pairs})
    raise ValueError(
        f"give 0, 1 (stdout), 2 (stderr), 3 (both), or a map such as 0:3,1:2, not {quoted(text)}"
    )


def _check_log_dir(text: str) -> str:
    """The folder is made only once the job runs, so look at the nearest one that is there."""
    path = Path(text).absolute()
    nearest = next(each for each in (path, *path.parents) if os.path.lexists(each))
    if text == os.devnull or (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        return text
    raise ValueError(
        f"{quoted(str(nearest))} is not a folder that we may write in; choose another place"
    )


def _parse_local_ranks(text: str) -> frozenset[int]:
    try:
        return frozenset(map(int, text.split(",")))
    except ValueError:
        raise ValueError(f"give local ranks, as in 0,1, not {quoted(text)}") from None


def _parse_filters(text: str) -> tuple[str, ...]:
    """Commas separate them, and two commas stand for one."""
    return tuple(item.replace(",,", ",") for item in re.findall("(?:,,|[^,])+", text))


@dataclass(frozen=True, kw_only=True)
class OutputOptions:
    log_dir: str | None = flag(
        None,
        _check_log_dir,
        "DIR",
        "Also keep each child's output, and a report, in this folder. With /dev/null, nothing is "
        "kept or redirected.",
    )
    tee: Streams = flag(
        Streams(),
        _parse_streams,
        "N",
        "Show with a prefix: 1 is stdout, 2 stderr and 3 both. By local rank: 0:3,1:2.",
        aliases=["-t"],
    )
    redirects: Streams = flag(
        Streams(),
        _parse_streams,
        "N",
        "Keep in files alone. It takes the values of --tee, which wins over it.",
        aliases=["-r"],
    )
    local_ranks_filter: frozenset[int] | None = flag(
        None,
        _parse_local_ranks,
        "N,...",
        "Show only these local ranks' output. The others' is discarded, unless it is teed or "
        "redirected, or there is a --log-dir.",
    )
    duplicate_stdout_filters: tuple[str, ...] = flag(
        (),
        _parse_filters,
        "TEXT,...",
        "Copy teed lines that contain any TEXT to filtered_stdout.log. Write a comma as two.",
    )
    duplicate_stderr_filters: tuple[str, ...] = flag(
        (), _parse_filters, "TEXT,...", "The same, for filtered_stderr.log."
    )
    log_line_prefix_template: str | None = flag(
        None,
        str,
        "TEXT",
        "The prefix, where there is one. It may use ${rank}, ${local_rank}, ${role_name} and "
        "${hostname}. [default: $TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE]",
    )

    @property
    def keeps_logs(self) -> bool:
        return self.log_dir not in (None, os.devnull)

    def is_redirected(self, stream: str, local_rank: int) -> bool:
        """Whether it goes to a file alone. --tee wins over --redirects."""
        return stream in self.redirects.of(local_rank) and stream not in self.tee.of(local_rank)

    def is_shown(self, local_rank: int) -> bool:
        return self.local_ranks_filter is None or local_rank in self.local_ranks_filter

    def filters(self, stream: str) -> list[bytes]:
        texts = {"stdout": self.duplicate_stdout_filters, "stderr": self.duplicate_stderr_filters}
        return list(map(os.fsencode, texts[stream]))
