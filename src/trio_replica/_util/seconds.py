"""Checking a number of seconds that a caller gave."""

import math


def check_seconds(
    name: str, value: object, *, may_be_zero: bool = False, may_be_infinite: bool = False
) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise TypeError(f"{name} must be a number of seconds, not {value!r}")
    # NaN fails both comparisons.
    if not (value > 0 or (may_be_zero and value == 0)):
        least = "0 or more" if may_be_zero else "more than 0"
        raise ValueError(f"{name} must be {least} seconds, not {value!r}")
    if value == math.inf and not may_be_infinite:
        raise ValueError(f"{name} must be a finite number of seconds, not {value!r}")
    return value
