"""The limit on open files, whose usual 1,024 is too few for a server."""

import contextlib
import math
import sys

_SPARE = 512  # For strangers, and for the program's own files.


def make_room_for(connections: int) -> float:
    """Raise the soft limit on open files, if it is too low for that many more.

    It is raised as far as is allowed. Returns the hard limit, which may be `math.inf`.
    """
    if sys.platform == "win32":
        return math.inf
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    most = math.inf if hard == resource.RLIM_INFINITY else hard
    if soft != resource.RLIM_INFINITY and soft < connections + _SPARE:
        wanted = int(min(soft + connections + _SPARE, most))
        with contextlib.suppress(ValueError, OSError):  # macOS allows less than it reports.
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    return most
