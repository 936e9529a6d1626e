"""Private temporary folders, for the files through which a node watches its children.

They are apart from `--log-dir`, which may be slow, shared, or absent.

A launcher that gets SIGKILL can remove nothing, so each folder has a guardian of its own. That is a
shell which waits for the end of a pipe that only we hold. A child's guardian would not do, since it
exits with its child, and a node may then wait hours for the others.
"""

import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

# A scheduler may send any of these signals to every process of a job. The children die when we do,
# but one may still add a file while the first `rm` is at work.
_GUARDIAN = """
trap '' HUP INT QUIT TERM USR1 USR2 ALRM XCPU
read nothing
command -p rm -rf -- "$1" || { command -p sleep 1; command -p rm -rf -- "$1"; }
"""


@contextmanager
def open_scratch() -> Iterator[Path]:
    """Raises `OSError` in a container that has nowhere to write."""
    folder = Path(tempfile.mkdtemp(prefix="trio-replica-")).absolute()
    with ExitStack() as stack:
        with suppress(OSError):  # An image with no shell takes its temporary files with it.
            guardian = subprocess.Popen(
                ["/bin/sh", "-c", _GUARDIAN, "trio-replica-scratch", folder],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                cwd="/",
                env={},
                start_new_session=True,
            )
            stack.enter_context(guardian)
            stack.callback(guardian.kill)
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        yield folder
