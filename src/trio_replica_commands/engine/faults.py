"""The `--sim-` flags: how slow one rank is, and the ways in which it can be told to go wrong.

Each is also a variable, and a value may be aimed at some ranks: `VALUE[@RANKS]`. `read_faults`
picks the values that are meant for this process, so nothing else deals with that.
"""

import logging
import math
import os
import re
import threading
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from pathlib import Path

import trio

from ..options import Given, UsageError, any_seconds, flag, seconds, whole_number
from ..plumbing import quoted

logger = logging.getLogger("trio_replica.engine")

_RANKS = re.compile(r"([0-9]{1,9})(?:-([0-9]{1,9}))?")


def true_or_false(text: str) -> bool:
    word = text.strip().lower()
    if word in ("true", "t", "yes", "y", "on", "1"):
        return True
    if word in ("false", "f", "no", "n", "off", "0", ""):
        return False
    raise ValueError(f"give true or false, not {quoted(text)}")


def _writable_directory(text: str) -> str:
    try:
        os.makedirs(text, exist_ok=True)
    except OSError as error:
        raise ValueError(f"needs a directory to write in: {error}") from None
    if not os.access(text, os.W_OK):
        raise ValueError(f"needs a directory to write in, and {quoted(text)} is read-only")
    return text


@dataclass(frozen=True, kw_only=True)
class Faults:
    rank: int = 0
    sim_load_time: float = flag(
        0, any_seconds, "SECONDS", "How long loading takes, after assembly. inf never ends."
    )
    sim_token_time: float = flag(
        0.02, any_seconds, "SECONDS", "How long a decoding step takes. The slowest rank decides."
    )
    sim_never_join: bool = flag(False, true_or_false, "[true]", "Keep running, but never join.")
    sim_crash_after: float = flag(
        math.inf, any_seconds, "SECONDS", "Exit abruptly this long after assembly."
    )
    sim_crash_after_requests: float = flag(
        math.inf, whole_number(1), "N", "Exit abruptly once this many requests are answered."
    )
    sim_crash_code: int = flag(1, whole_number(0, 255), "N", "A crash's exit code.")
    sim_freeze_after: float = flag(
        math.inf, any_seconds, "SECONDS", "Ignore peers, HTTP and SIGTERM this long after assembly."
    )
    sim_freeze_after_requests: float = flag(
        math.inf, whole_number(1), "N", "Stop responding once this many requests are answered."
    )
    sim_hang_on_loss: bool = flag(
        False,
        true_or_false,
        "[true]",
        "As vLLM does: the leader says 200 after losing a worker, and workers outlive the leader. "
        "A step then fails after 300 s, or $VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS.",
    )
    sim_kill_after_drain: bool = flag(
        False, true_or_false, "[true]", "End a drain with SIGKILL, as SGLang 0.5.5 to 0.5.16 do."
    )
    sim_silence_timeout: float = flag(
        10, seconds, "SECONDS", "When a silent rank is lost. Raise it to make a freeze last."
    )
    sim_bind: str | None = flag(
        None, str, "ADDR", "Where the leader listens, if not at the rendezvous address."
    )
    sim_once: str | None = flag(
        None,
        _writable_directory,
        "DIR",
        "Fire each rank's faults only once, remembering them in this directory, which must "
        "outlive the rebuild. Takes no @RANKS.",
    )

    def keeps_from_joining(self) -> bool:
        return self.sim_never_join and self._fires("never-join")

    def hangs(self) -> bool:
        return self.sim_hang_on_loss and self._fires("hang-on-loss")

    async def fire_on_time(self) -> None:
        began = trio.current_time()
        timed = [(self.sim_crash_after, self._crash), (self.sim_freeze_after, self._freeze)]
        for delay, fire in sorted(timed, key=lambda pair: pair[0]):
            await trio.sleep_until(began + delay)
            fire()

    def fire_on_requests(self, before: int, now: int) -> None:
        """The number of requests answered has gone from `before` to `now`."""
        if before < self.sim_crash_after_requests <= now:
            self._crash()
        if before < self.sim_freeze_after_requests <= now:
            self._freeze()

    # Neither signals itself: a container's first process is immune to its own SIGKILL and SIGSTOP.

    def _crash(self) -> None:
        if self._fires("crash"):
            os._exit(self.sim_crash_code)

    def _freeze(self) -> None:
        if self._fires("freeze"):
            threading.Event().wait()  # blocks the event loop: no heartbeat, HTTP or SIGTERM

    def _fires(self, fault: str) -> bool:
        if self.sim_once is not None:
            marker = Path(self.sim_once, f"rank-{self.rank}-{fault}")
            try:
                marker.touch(exist_ok=False)
            except FileExistsError:
                logger.info(f"rank {self.rank}: the simulated {fault} has fired before")
                return False
        logger.warning(f"rank {self.rank}: simulated {fault}", extra={"fault": fault})
        return True


_FIELDS = {"--" + each.name.replace("_", "-"): each for each in fields(Faults) if each.metadata}
_VARIABLES = {name: f"TRIO_REPLICA_{field.name.upper()}" for name, field in _FIELDS.items()}
FAULT_SWITCHES = [name for name, field in _FIELDS.items() if field.type is bool]


def read_faults(flags: Mapping[str, list[str]], ranks: tuple[int, ...], nnodes: int) -> Faults:
    """Take each flag's last value that applies to one of `ranks`. Raises `UsageError`."""
    known = _VARIABLES.values()
    for variable, text in os.environ.items():
        if variable.startswith("TRIO_REPLICA_SIM_") and text and variable not in known:
            raise UsageError(f"{variable} means nothing; try one of {', '.join(known)}")

    faults = Faults(rank=ranks[0])
    for name, field in _FIELDS.items():
        source = name if name in flags else _VARIABLES[name]
        for text in flags.get(name) or _values_of_variable(name):
            value_text, aim = _split_off_ranks(name, text, source, nnodes)
            # A value that is meant for another rank is checked too, so that all ranks refuse it.
            given = Given({})
            given.put(name, [value_text], source=source)
            value = getattr(given.read(Faults), field.name)
            if any(rank in span for span in aim for rank in ranks):
                faults = replace(faults, **{field.name: value})
    return faults


def _values_of_variable(name: str) -> list[str]:
    text = os.environ.get(_VARIABLES[name], "")
    if text and name == "--sim-once":  # A path may have spaces.
        return [text]
    return text.split()


def _split_off_ranks(name: str, text: str, source: str, nnodes: int) -> tuple[str, list[range]]:
    value, at, listed = text.partition("@")
    if not at or name == "--sim-once":
        return text, [range(nnodes)]
    if not value and name in FAULT_SWITCHES:
        value = "true"
    aim = []
    for part in listed.split(","):
        match = _RANKS.fullmatch(part.strip())
        span = range(int(match[1]), int(match[2] or match[1]) + 1) if match else None
        if not span:
            raise UsageError(
                f"{source}: after @ come ranks, as in @2 or @1,3-5, not {quoted(listed)}"
            )
        if span[-1] >= nnodes:
            raise UsageError(
                f"{source} is aimed at rank {span[-1]}, but the last rank is {nnodes - 1}"
            )
        aim.append(span)
    return value, aim
