"""What `trio-replica run` adds to the start of each Python under it.

This folder is first on the children's PYTHONPATH, so Python imports this file before any script.
That may be any Python, with none of our packages. So the files here use only the standard library,
and the syntax of 3.8. This one can even be parsed by Python 2.
"""

import os
import sys


def _leave_the_path():  # type: () -> None
    folder = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != folder]
    sys.path_importer_cache.pop(folder, None)
    # Where PYTHONPATH was empty, a wrapper's `PYTHONPATH=$PYTHONPATH:/more` left an empty entry,
    # which means the working directory. Scripts rely on that, and our folder has filled the gap.
    if os.environ.get("TRIO_REPLICA_PATH_WAS_EMPTY") and os.pathsep in os.getenv("PYTHONPATH", ""):
        sys.path.append(os.getcwd())


def _start(part, argument):  # type: (str, str | None) -> bool
    """Return whether that part has started."""
    if not argument or sys.version_info < (3, 8):
        return False
    try:
        __import__("_trio_replica_hook." + part, fromlist=["start"]).start(argument)
    except Exception:
        return False  # Its file may have gone, or be another user's. The script runs without it.
    return True


def _main():  # type: () -> None
    standby = os.environ.pop("TRIO_REPLICA_STANDBY", None)
    try:
        try:
            __import__("_trio_replica_hook")  # It finds its own parts from now on.
        finally:
            _leave_the_path()
        # Now import the `sitecustomize` that we hid. Whatever that raises, `site` treats as it
        # would have without us, and so it ignores the ImportError that says that there is none.
        ourselves = sys.modules.pop("sitecustomize")  # noqa: F841  # Python 2 would wipe us.
        __import__("sitecustomize")
    finally:
        if standby and not _start("standby", standby):
            os._exit(1)  # Going on would run the script before its time.
        _start("evidence", os.environ.get("TRIO_REPLICA_EVIDENCE_FOLDER"))
        _start("imports", os.environ.pop("TRIO_REPLICA_IMPORTS_FILE", None))


if __name__ == "sitecustomize":
    _main()
