"""Lets `trio-replica run` see where this process is. `--no-stacks` turns it off.

Every Python under the launcher imports this file as it starts, since this folder is first on
PYTHONPATH. That may be any Python, so the file uses only the standard library, and only syntax that
Python 2 can parse. `../reader.py` is the other side, and explains the three signals.

All the processes of one RANK append to one file, when they are asked and when they crash. A process
says that it will answer by locking the byte whose offset is its pid. The kernel drops the lock if
the process exits, execs or closes the descriptor, so the launcher never acts on a promise that no
longer holds.
"""

import os
import sys

_HIGHEST_DESCRIPTOR = 4095
_HOLD_SECONDS = 3


def _install(path):  # type: (str) -> None
    import _signal  # type: ignore[import-not-found]  # `signal` takes milliseconds to import.
    import faulthandler
    from time import sleep

    # The kernel hands out the lowest free number. So a script that closes our descriptor does not
    # get the same number for a file of its own, into which a crash would then be written.
    descriptor = min(os.sysconf("SC_OPEN_MAX") - 1, _HIGHEST_DESCRIPTOR)
    while _identify(descriptor):
        descriptor -= 1
    _open_as(descriptor, path)
    our_file = _identify(descriptor)
    our_signals = [_signal.SIGURG]
    if sys.platform.startswith("linux"):
        our_signals += [_signal.SIGRTMAX - 5, _signal.SIGRTMAX - 6]
    taken = set()  # type: set[str]  # What the script has taken over for itself.

    def answer(signalnum, frame):  # type: (int, object) -> None
        if _identify(descriptor) != our_file:
            return
        try:
            faulthandler.dump_traceback(descriptor, all_threads=True)
            os.write(descriptor, b"End\n")
        except OSError:
            return  # An exception would come out in the script.
        # Our signal ends a sleep in C. If that was the hang, going on at once would release the
        # other RANKs before they have said where they were waiting.
        if os.path.exists(path + ".hold"):
            sleep(_HOLD_SECONDS)

    def renew_promise():  # type: () -> None
        # A fork inherits no lock. It needs a position of its own in the file to take one.
        try:
            if "signal" not in taken and _identify(descriptor) == our_file:
                _open_as(descriptor, path)
                _lock(descriptor)
        except OSError:
            pass

    def note_handler(signalnum=None, *args, **kwargs):  # type: (object, object, object) -> None
        if signalnum in our_signals:
            taken.add("signal")
            if _identify(descriptor) == our_file:
                os.close(os.dup(descriptor))  # Closing any copy drops the lock.

    if not faulthandler.is_enabled():
        faulthandler.enable(descriptor, all_threads=True)
        # A script may enable it only if nobody has, and must still get its own report.
        is_enabled = faulthandler.is_enabled
        faulthandler.is_enabled = lambda: "crashes" in taken and is_enabled()
        _after(faulthandler, "enable", lambda *args, **kwargs: taken.add("crashes"))

    if all(_signal.getsignal(number) == _signal.SIG_DFL for number in our_signals):
        _signal.signal(_signal.SIGURG, answer)
        _signal.siginterrupt(_signal.SIGURG, False)  # A library's `read` may not expect EINTR.
        for number in our_signals[1:]:
            faulthandler.register(number, descriptor, all_threads=number == our_signals[2])
        _after(_signal, "signal", note_handler)
        _after(faulthandler, "register", note_handler)
        os.register_at_fork(after_in_child=renew_promise)
        _lock(descriptor)


def _identify(descriptor):  # type: (int) -> tuple[int, int] | None
    try:
        status = os.fstat(descriptor)
    except OSError:
        return None
    return status.st_dev, status.st_ino


def _open_as(descriptor, path):  # type: (int, str) -> None
    opened = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_NOFOLLOW)
    try:
        os.dup2(opened, descriptor, inheritable=False)
    finally:
        os.close(opened)


def _lock(descriptor):  # type: (int) -> None
    os.lseek(descriptor, os.getpid(), os.SEEK_SET)
    os.lockf(descriptor, os.F_TLOCK, 1)


def _after(module, name, callback):  # type: (object, str, object) -> None
    """Give `callback` the arguments of each successful call of a module's function."""
    function = getattr(module, name)

    def wrapper(*args, **kwargs):  # type: (object, object) -> object
        try:
            result = function(*args, **kwargs)
        except BaseException as error:
            # This keeps our frame out of the script's traceback.
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
            raise
        callback(*args, **kwargs)  # type: ignore[operator]
        return result

    wrapper.__name__, wrapper.__doc__ = name, function.__doc__
    setattr(module, name, wrapper)


def _leave_the_path():  # type: () -> None
    folder = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != folder]
    sys.path_importer_cache.pop(folder, None)
    # Where PYTHONPATH was empty, a wrapper's `PYTHONPATH=$PYTHONPATH:/more` left an empty entry,
    # which means the working directory. Scripts rely on that, and our folder has filled the gap.
    if os.environ.get("TRIO_REPLICA_STACKS_ALONE") and os.pathsep in os.environ["PYTHONPATH"]:
        sys.path.append(os.getcwd())


def _main():  # type: () -> None
    try:
        _leave_the_path()
        if sys.version_info >= (3, 8):  # noqa: UP036
            _install(os.environ["TRIO_REPLICA_STACKS_FILE"])
    except Exception:
        pass  # The file may have gone, or belong to another user. The script runs without us.

    # Now import the `sitecustomize` that we hid. Whatever that raises, `site` treats as it would
    # have without us, and so it ignores the ImportError that says that there is none.
    ourselves = sys.modules.pop("sitecustomize")  # noqa: F841  # Python 2 wipes an unused module.
    __import__("sitecustomize")


if __name__ == "sitecustomize":
    _main()
