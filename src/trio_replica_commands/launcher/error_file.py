"""The launcher's own TORCHELASTIC_ERROR_FILE, from which whoever started it reads why it failed."""

import logging
import os
import time
from contextlib import suppress

import trio

from .failure import Failure

logger = logging.getLogger("trio_replica.run")

_LAUNCHED_AT = time.time()
_PATIENCE_SECONDS = 5  # The file may be on a shared file system that has stopped answering.


async def write_error_file(failure: Failure) -> None:
    """Write it in the form that torchrun does, if the variable is set."""
    if not (path := os.environ.get("TORCHELASTIC_ERROR_FILE")):
        return
    import json

    extra = {"py_callstack": "\n".join(failure.stderr), "timestamp": str(int(time.time()))}
    error = {"message": failure.message, "extraInfo": extra, "errorCode": failure.exit_code}

    def write() -> None:
        # The children inherit the variable, and what `@record` wrote says more than we could.
        with suppress(FileNotFoundError):
            if (found := os.stat(path)).st_size and found.st_mtime >= _LAUNCHED_AT:
                return
        with open(path, "w") as file:
            json.dump({"message": error}, file)

    try:
        with trio.fail_after(_PATIENCE_SECONDS):
            await trio.to_thread.run_sync(write, abandon_on_cancel=True)
    except (OSError, trio.TooSlowError) as problem:
        cause = problem.strerror if isinstance(problem, OSError) else "it takes too long"
        logger.warning(f"cannot write TORCHELASTIC_ERROR_FILE {path!a}: {cause}")
