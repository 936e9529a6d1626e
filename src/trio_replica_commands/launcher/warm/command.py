"""Whether a command will stop in our hook. One that did not would run the job before its time."""

import os
import re
import subprocess
from collections.abc import Mapping, Sequence

import trio

from trio_replica import open_child

STANDBY_VARIABLE = "TRIO_REPLICA_STANDBY"

_PYTHON = re.compile(r"python[\d.]*t?")
_SKIPS_THE_HOOK = re.compile(r"-[bBdiOPqRsuvx]*[IES]")
_ENDS_THE_OPTIONS = re.compile(r"[^-]|--?$|-[bBdiOPqRsuvx]*[cm]")
_TAKES_A_VALUE = re.compile(r"-[bBdiOPqRsuvx]*[WX]$|--check-hash-based-pycs$")
_PROBE_SECONDS = 10
_OWN_SITECUSTOMIZE = 3  # The hook's exit code for that.


async def why_not_warm(argv: Sequence[str], environ: Mapping[str, str]) -> str | None:
    if not _PYTHON.fullmatch(os.path.basename(argv[0])):
        return f"{argv[0]} is not Python; give a script that ends in .py, or -m and a module"
    words = iter(argv[1:])
    for word in words:
        if _SKIPS_THE_HOOK.match(word):
            return f"Python's {word} keeps our hook out"
        if _ENDS_THE_OPTIONS.match(word):
            break
        if _TAKES_A_VALUE.match(word):
            next(words, None)
    else:
        return "the command names no script or module"

    # A program of that name may be a wrapper that replaces PYTHONPATH.
    quiet = subprocess.DEVNULL
    try:
        async with open_child(
            [argv[0], "-c", "raise SystemExit(1)"],
            env={**environ, STANDBY_VARIABLE: "probe"},
            stdin=quiet,
            stdout=quiet,
            stderr=quiet,
            grace=0,
        ) as probe:
            with trio.move_on_after(_PROBE_SECONDS):
                if (code := await probe.wait()) == 0:
                    return None
                if code == _OWN_SITECUSTOMIZE:
                    return "a sitecustomize of your own is on the path, and must not run early"
    except OSError as error:
        return f"{argv[0]} could not be started: {error.strerror}"
    return f"{argv[0]} does not run our hook; it must be Python 3.8 or later, and heed PYTHONPATH"
