"""Checks, and waits that end."""

import threading
import time

# Under emulation and on a busy machine, a pod may take minutes to start.
PATIENCE = 420
# Set when the program ends early, so that every thread's wait ends too.
give_up = threading.Event()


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
        if give_up.wait(interval):
            raise SystemExit
