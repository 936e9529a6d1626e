"""The first lines of the `trio-replica` command, which must run before the package's imports.

Those take a noticeable time. Meanwhile Ctrl-C would print a traceback, any other signal would kill
the command with no word, and the kernel would drop every signal to a container's process 1.
"""

import os
import signal
import sys


def main() -> None:
    if sys.platform != "win32":
        _hold_signals()
        if os.getpid() == 1:
            _stay_behind_as_init()
        _let_the_keyboard_through()
    from trio_replica import _cli

    _cli.main()


def _hold_signals() -> None:
    """The kernel keeps a blocked signal, even for process 1. `_cli` unblocks them when ready."""
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())


def _let_the_keyboard_through() -> None:
    """Ctrl-C and Ctrl-Z act at once, in case an import hangs."""
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT, signal.SIGTSTP])


def _stay_behind_as_init() -> None:
    """Fork, and return only in the child. Process 1 reaps orphans and passes signals on.

    Every orphan in a container becomes a child of its process 1, and stays a zombie until that
    reaps it. To do so in the command's own process would also take the exit statuses that trio
    and `subprocess` are waiting for.
    """
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # If it is ignored, exit statuses are discarded.
    if not (command := os.fork()):
        os.setsid()  # Otherwise a Ctrl-C would come twice: from the terminal, and from process 1.
        return
    while True:
        if (number := signal.sigwait(signal.valid_signals())) != signal.SIGCHLD:
            os.kill(command, number)
            continue
        while (dead := os.waitpid(-1, os.WNOHANG))[0]:
            if dead[0] == command:
                code = os.waitstatus_to_exitcode(dead[1])
                os._exit(code if code >= 0 else 128 - code)
