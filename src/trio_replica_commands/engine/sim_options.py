"""The engine's `--sim-` options, whose values may be aimed at some ranks: `VALUE[@RANKS]`."""

import math
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

import click

from trio_replica_commands.click_options import Command, Seconds

from .faults import Faults

T = TypeVar("T")
D = TypeVar("D")

_PREFIX = "TRIO_REPLICA_SIM_"
_RANKS = re.compile(r"([0-9]{1,9})(?:-([0-9]{1,9}))?")

_SECONDS = Seconds(zero=True, forever=True)
_COUNT = click.IntRange(min=1)
_PER_RANK: dict[str, tuple[Any, str]] = {
    "load-time": (_SECONDS, "How long loading takes.  [default: 0]"),
    "token-time": (_SECONDS, "How long a decoding step takes.  [default: 0.02]"),
    "never-join": (click.BOOL, "Keep running, but never join."),
    "crash-after": (_SECONDS, "Exit abruptly this long after assembly."),
    "crash-after-requests": (_COUNT, "Exit abruptly once this many requests are answered."),
    "crash-code": (click.IntRange(0, 255), "A crash's exit code.  [default: 1]"),
    "freeze-after": (_SECONDS, "Stop responding this long after assembly."),
    "freeze-after-requests": (_COUNT, "Stop responding once this many requests are answered."),
    "hang-on-loss": (click.BOOL, "Keep running after another rank is lost."),
    "kill-after-drain": (click.BOOL, "End a drain with SIGKILL, as SGLang 0.5.5 to 0.5.16 do."),
    "silence-timeout": (Seconds(), "When a silent rank is lost.  [default: 10]"),
    "bind": (click.STRING, "Where the leader listens, if not at the rendezvous address."),
}
_METAVARS = {"boolean": "true", "integer range": "N", "seconds": "SECONDS", "text": "ADDR"}


@dataclass(frozen=True)
class Aimed(Generic[T]):
    value: T
    ranks: list[range]  # empty for every rank


@dataclass(frozen=True, kw_only=True)
class SimOptions:
    """Every value that each option was given, in order."""

    sim_load_time: tuple[Aimed[float], ...]
    sim_token_time: tuple[Aimed[float], ...]
    sim_never_join: tuple[Aimed[bool], ...]
    sim_crash_after: tuple[Aimed[float], ...]
    sim_crash_after_requests: tuple[Aimed[int], ...]
    sim_crash_code: tuple[Aimed[int], ...]
    sim_freeze_after: tuple[Aimed[float], ...]
    sim_freeze_after_requests: tuple[Aimed[int], ...]
    sim_hang_on_loss: tuple[Aimed[bool], ...]
    sim_kill_after_drain: tuple[Aimed[bool], ...]
    sim_silence_timeout: tuple[Aimed[float], ...]
    sim_bind: tuple[Aimed[str], ...]
    sim_once: Path | None


class _PerRank(click.ParamType):  # type: ignore[type-arg,unused-ignore]
    name = "value[@ranks]"

    def __init__(self, inner: Any) -> None:
        self._inner = inner

    def convert(
        self, value: Any, param: click.Parameter | None, ctx: click.Context | None
    ) -> Aimed[Any]:
        text, at, listed = value.partition("@")
        if self._inner is click.BOOL and at and not text:
            text = "true"
        ranks = []
        for part in listed.split(",") if at else ():
            match = _RANKS.fullmatch(part.strip())
            span = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
            if not span:
                self.fail(f"after @ come ranks, as in @2 or @1,3-5, not {listed!a}", param, ctx)
            ranks.append(span)
        return Aimed(self._inner.convert(text, param, ctx), ranks)


def _variable(name: str) -> str:
    return _PREFIX + name.upper().replace("-", "_")


def sim_options(command: Command) -> Command:
    command = click.option(
        "--sim-once",
        type=click.Path(file_okay=False, writable=True, path_type=Path),
        metavar="DIR",
        envvar=_variable("once"),
        show_envvar=True,
        help="Fire each rank's faults only once, remembering them in this directory.",
    )(command)
    for name, (kind, meaning) in reversed(_PER_RANK.items()):
        bare: dict[str, Any] = {"is_flag": False, "flag_value": "true"}
        command = click.option(
            f"--sim-{name}",
            type=_PerRank(kind),
            metavar=f"{_METAVARS[kind.name]}[@RANKS]",
            multiple=True,
            envvar=_variable(name),
            show_envvar=True,
            help=meaning,
            **(bare if kind is click.BOOL else {}),
        )(command)
    return command


def check_sim_options(given: SimOptions, nnodes: int) -> None:
    known = [_variable(name) for name in (*_PER_RANK, "once")]
    for variable, text in os.environ.items():
        if variable.startswith(_PREFIX) and text and variable not in known:
            raise click.UsageError(f"{variable} means nothing; try one of {', '.join(known)}")

    for name in _PER_RANK:
        for aimed in getattr(given, f"sim_{name.replace('-', '_')}"):
            if (highest := max((span[-1] for span in aimed.ranks), default=0)) >= nnodes:
                raise click.UsageError(
                    f"--sim-{name} (or {_variable(name)}) is aimed at rank {highest}, "
                    f"but the last rank is {nnodes - 1}"
                )

    if given.sim_once is not None:
        try:
            given.sim_once.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise click.UsageError(f"--sim-once needs a directory to write in: {error}") from None


def value_for(ranks: tuple[int, ...], values: tuple[Aimed[T], ...], default: D) -> T | D:
    """The last of `values` that applies to one of this process's ranks."""
    for aimed in reversed(values):
        if not aimed.ranks or any(rank in span for span in aimed.ranks for rank in ranks):
            return aimed.value
    return default


def faults_for(ranks: tuple[int, ...], given: SimOptions) -> Faults:
    return Faults(
        ranks[0],
        never_join=value_for(ranks, given.sim_never_join, False),
        crash_after=value_for(ranks, given.sim_crash_after, math.inf),
        crash_after_requests=value_for(ranks, given.sim_crash_after_requests, math.inf),
        crash_code=value_for(ranks, given.sim_crash_code, 1),
        freeze_after=value_for(ranks, given.sim_freeze_after, math.inf),
        freeze_after_requests=value_for(ranks, given.sim_freeze_after_requests, math.inf),
        hang_on_loss=value_for(ranks, given.sim_hang_on_loss, False),
        once=given.sim_once,
    )
