"""Lets `trio-replica run` see where this process is. `--no-stacks` turns it off.

The launcher's `stacks/reader.py` is the other side, and explains the three signals.

All the processes of one RANK append to one file, when they are asked and when they crash. A process
says that it will answer by locking the byte whose offset is its pid. The kernel drops the lock if
the process exits, execs or closes the descriptor, so the launcher never acts on a promise that no
longer holds.
"""

import _signal  # type: ignore[import-not-found]  # `signal` takes milliseconds to import.
import faulthandler
import os
import sys
from time import sleep

_HIGHEST_DESCRIPTOR = 4095
_HOLD_SECONDS = 3


def start(path: str) -> None:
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
    taken: set[str] = set()  # What the script has taken over for itself.

    def answer(signalnum: int, frame: object) -> None:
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

    def renew_promise() -> None:
        # A fork inherits no lock. It needs a position of its own in the file to take one.
        try:
            if "signal" not in taken and _identify(descriptor) == our_file:
                _open_as(descriptor, path)
                _lock(descriptor)
        except OSError:
            pass

    def note_handler(signalnum: object = None, *args: object, **kwargs: object) -> None:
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


def _identify(descriptor: int) -> "tuple[int, int] | None":
    try:
        status = os.fstat(descriptor)
    except OSError:
        return None
    return status.st_dev, status.st_ino


def _open_as(descriptor: int, path: str) -> None:
    opened = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_NOFOLLOW)
    try:
        os.dup2(opened, descriptor, inheritable=False)
    finally:
        os.close(opened)


def _lock(descriptor: int) -> None:
    os.lseek(descriptor, os.getpid(), os.SEEK_SET)
    os.lockf(descriptor, os.F_TLOCK, 1)


def _after(module: object, name: str, callback: object) -> None:
    """Give `callback` the arguments of each successful call of a module's function."""
    function = getattr(module, name)

    def wrapper(*args: object, **kwargs: object) -> object:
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
