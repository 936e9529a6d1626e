"""Runs an example's own test_chaos without pytest. docs/examples must be on `sys.path`."""

import contextlib
import importlib
import inspect
import io
import tempfile
from pathlib import Path
from unittest import mock

from trio_replica import testing

SPARES = (0, 1)  # as both tests are parametrized


def failure_of(launcher, seed, spares, *, bug=None, shrink=0):
    """Return what the launcher's test raises with this bug planted, or else `None`."""
    tests = importlib.import_module(f"test_{launcher}")
    module = bug.plant() if bug else importlib.import_module(launcher)

    async def test():
        # Shrinking runs this many times, and no run may find the files of an earlier one.
        with tempfile.TemporaryDirectory() as directory:
            given = {"autojump_clock": None, "spares": spares, "tmp_path": Path(directory)}
            wanted = inspect.signature(tests.test_chaos).parameters
            await tests.test_chaos(*[given[name] for name in wanted])

    with mock.patch.object(tests, launcher, module), contextlib.redirect_stdout(io.StringIO()):
        try:
            testing.run(test, seed=seed, shrink=shrink)
        except Exception as error:
            return error
    return None


def first_line(error):
    while isinstance(error, ExceptionGroup):
        error = error.exceptions[0]
    return f"{type(error).__name__}: {error}".splitlines()[0].removesuffix(": ")
