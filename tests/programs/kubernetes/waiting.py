"""Checks, and waits that end."""

import time

# In this machine's seconds. Under emulation and on a busy machine, a step may take minutes.
PATIENCE = 420


class Failure(Exception):
    pass


def expect(condition, complaint):
    if not condition:
        raise Failure(complaint)


def wait_until(what, look, interval=0.1):
    """Return the first true value that `look` gives."""
    deadline = time.monotonic() + PATIENCE
    while True:
        found = look()
        if found:
            return found
        expect(time.monotonic() < deadline, f"waited {PATIENCE} s in vain until {what}")
        time.sleep(interval)
