"""Kubernetes shows what a container leaves in /dev/termination-log, in `kubectl describe`."""

from contextlib import suppress

from trio_replica import printable

from .failure import Failure

PATH = "/dev/termination-log"
_MOST_BYTES = 4096  # The kubelet reads no more.


def write_termination_log(failure: Failure) -> None:
    """Outside Kubernetes there is no such file, and we make none."""
    lines = [failure.message, *failure.details()]
    quoted = "".join(f"| {printable(line)}\n" for line in failure.stderr).encode()
    with suppress(OSError), open(PATH, "r+b") as file:
        theirs = file.read(_MOST_BYTES // 4)  # A child may have left a message of its own.
        room = _MOST_BYTES - len(theirs)
        account = "\n".join(lines).encode(errors="backslashreplace")[: room * 2 // 3] + b"\n"
        text = account + quoted[len(account) - room :]  # A traceback's end says the most.
        file.seek(0)
        file.truncate()
        file.write(text.decode(errors="ignore").encode() + theirs)
