"""A private folder for the files through which a node watches its children, in one attempt.

It is apart from `--log-dir`, which may be slow, shared, or absent.
"""

import logging
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from .job import Job

logger = logging.getLogger("trio_replica.run")


@dataclass(frozen=True)
class Scratch:
    """Both are `None` in a container that has nowhere to write."""

    stacks: Path | None = None
    progress: Path | None = None


@contextmanager
def open_scratch(job: Job) -> Iterator[Scratch]:
    folder, scratch = None, Scratch()
    try:
        folder = Path(tempfile.mkdtemp(prefix="trio-replica-")).absolute()
        (stacks := folder / "stacks").mkdir()
        (progress := folder / "progress").mkdir()
        scratch = Scratch(stacks, progress)
    except OSError as error:
        if job.hang_timeout is not None:
            logger.warning(
                f"cannot make a temporary folder: {error.strerror}. Stacks and progress files "
                "will not work on this node; set TMPDIR to a folder that can be written"
            )
    try:
        yield scratch
    finally:
        if folder:
            shutil.rmtree(folder, ignore_errors=True)
