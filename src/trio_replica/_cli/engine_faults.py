"""The engine's `--sim-` options, whose values may be aimed at some ranks: `VALUE[@RANKS]`."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

from .options import Command, Seconds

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
    "silence-timeout": (Seconds(), "When a silent rank is lost.  [default: 10]"),
    "bind": (click.STRING, "Where the leader listens, if not at the rendezvous address."),
}
_METAVARS = {"boolean": "true", "integer range": "N", "seconds": "SECONDS", "text": "ADDR"}


@dataclass(frozen=True)
class _Aimed:
    value: Any
    ranks: list[range]  # empty for every rank


class _PerRank(click.ParamType):  # type: ignore[type-arg,unused-ignore]
    name = "value[@ranks]"

    def __init__(self, inner: Any) -> None:
        self._inner = inner

    def convert(
        self, value: Any, param: click.Parameter | None, ctx: click.Context | None
    ) -> _Aimed:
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
        return _Aimed(self._inner.convert(text, param, ctx), ranks)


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


def sim_values(params: Mapping[str, Any], rank: int, nnodes: int) -> dict[str, Any]:
    """What applies to this rank, by option name without `sim_`. The last match wins."""
    known = [_variable(name) for name in (*_PER_RANK, "once")]
    for variable, text in os.environ.items():
        if variable.startswith(_PREFIX) and text and variable not in known:
            raise click.UsageError(f"{variable} means nothing; try one of {', '.join(known)}")

    values = {}
    for name in _PER_RANK:
        key = name.replace("-", "_")
        for aimed in params[f"sim_{key}"]:
            if (highest := max((span[-1] for span in aimed.ranks), default=0)) >= nnodes:
                raise click.UsageError(
                    f"--sim-{name} (or {_variable(name)}) is aimed at rank {highest}, "
                    f"but the last rank is {nnodes - 1}"
                )
            if not aimed.ranks or any(rank in span for span in aimed.ranks):
                values[key] = aimed.value

    if (once := params["sim_once"]) is not None:
        try:
            once.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise click.UsageError(f"--sim-once needs a directory to write in: {error}") from None
        values["once"] = once
    return values
