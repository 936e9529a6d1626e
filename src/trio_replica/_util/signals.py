"""Naming a signal for a person, and knowing which signals end a process."""

import signal

# By name, since not every system has them all.
_UNCATCHABLE = ("SIGKILL", "SIGSTOP")
_FAULTS = ("SIGSEGV", "SIGBUS", "SIGFPE", "SIGILL")  # After a handler, the fault would repeat.
_HARMLESS = ("SIGCHLD", "SIGCONT", "SIGURG", "SIGWINCH", "SIGINFO", "SIGTSTP", "SIGTTIN", "SIGTTOU")


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def fatal_signals() -> list[int]:
    """The signals that this process can catch, and that would otherwise end it.

    Those that it was started ignoring, as under `nohup`, are left out. So are those that C code
    handles, such as a profiler's.
    """
    return [
        number
        for number in signal.valid_signals()
        if signal_name(number) not in _UNCATCHABLE + _FAULTS + _HARMLESS
        and signal.getsignal(number) not in (signal.SIG_IGN, None)
    ]
