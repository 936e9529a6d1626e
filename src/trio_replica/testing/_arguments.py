"""Checks on what a test passes to the simulation. Each error says what would have been right."""

import math
import re

from ._kernel.cluster import Latency

_HOST_NAME = re.compile(r"[A-Za-z][A-Za-z0-9._-]*")


def is_host_name(name: object) -> bool:
    return isinstance(name, str) and bool(_HOST_NAME.fullmatch(name)) and name != "localhost"


def check_seed(seed: object) -> None:
    if not isinstance(seed, int) or isinstance(seed, bool):
        raise TypeError(f"seed must be an integer, not {seed!r}")


def check_rate(value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
        raise ValueError(
            f"bytes_per_second must be a finite number above 0, not {value!r}. "
            "To let nothing through use partition(), and to lift the limit use heal()"
        )


def latency_range(latency: float | tuple[float, float]) -> Latency:
    match (latency, latency) if isinstance(latency, int | float) else latency:
        case (int() | float() as least, int() | float() as most) if 0 <= least <= most < math.inf:
            return least, most
    raise ValueError(f"latency must be seconds, or (least, most) in seconds, not {latency!r}")
