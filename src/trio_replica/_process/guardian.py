"""The parent of one child, which outlives the child's owner just long enough to kill the tree.

A process that gets SIGKILL can clean nothing up, so somebody else has to. The guardian is a small
Python process in a session of its own, out of reach of signals to its owner's group. On Linux it
adopts orphans, so no descendant escapes by changing its session or by forking twice. Elsewhere it
knows only the child's process group. It exits when the tree is gone.

Every child pays for its guardian's start and memory, so this imports next to nothing. It is loaded
as `_process.guardian`, without the rest of the package.

The owner is `tree.py`, at the other end of a socket. It sends 8 bytes of length and a marshalled
`Plan`, and then orders of two bytes each: a kind and a signal. The end of the stream means that
everything must be killed, and so does the owner's death. The guardian answers with lines:

    started PID, or else bad-cwd ERRNO or bad-program ERRNO
    exited RETURNCODE
    gone 0
"""

import _signal as signal  # type: ignore[import-not-found]  # `signal` would bring in `enum`.
import marshal
import os
import select
import sys

from . import procfs

SIGNAL_CHILD, SIGNAL_GROUP, BEGIN_STOPPING = range(3)

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_POLL_MILLISECONDS = 50  # for what the kernel does not tell us, such as a grandchild's exit
# A scheduler may send any signal to every process of a job. What it means is up to the owner.
_FAULTS = {signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL}
_SURVIVED = signal.valid_signals() - _FAULTS - {signal.SIGKILL, signal.SIGSTOP}


class Plan:
    """What to start, and what this machine offers. It travels as `vars(plan)`."""

    def __init__(
        self,
        *,
        argv: list[bytes],
        env: dict[bytes, bytes],
        cwd: bytes | None,
        pass_fds: tuple[int, ...],
        ignore_signals: tuple[int, ...],
        linux: bool,
        has_procfs: bool,
        mark: int | None,
    ) -> None:
        self.argv = argv
        self.env = env
        self.cwd = cwd
        self.pass_fds = pass_fds
        self.ignore_signals = ignore_signals
        self.linux = linux
        self.has_procfs = has_procfs
        self.mark = mark


class _MustKill(Exception):
    """The owner has died, or has told us to kill the tree."""


class Owner:
    """The process that opened the child."""

    def __init__(self, pid: int, socket: int) -> None:
        self._pid = pid
        self.socket = socket
        self._death_wakes_us = False
        os.set_inheritable(socket, False)
        self._wakeup, wake = os.pipe()
        os.set_blocking(wake, False)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)

    def ask_to_hear_of_death(self) -> None:
        # This signal also comes when just the thread that started us ends, so it only wakes us.
        self._death_wakes_us = _prctl(_PR_SET_PDEATHSIG, signal.SIGCHLD)

    def wait(self, *fds: int, briefly: bool = False) -> list[int]:
        """Wait for a signal, an order or one of `fds`. Return the descriptors that are readable."""
        # The socket may not show the owner's death, since its forked children hold it open too.
        if os.getppid() != self._pid:
            raise _MustKill
        patient = self._death_wakes_us and not briefly
        return self.sleep(None if patient else _POLL_MILLISECONDS, self.socket, *fds)

    def sleep(self, milliseconds: int | None, *fds: int) -> list[int]:
        poll = select.poll()
        for fd in (self._wakeup, *fds):
            poll.register(fd, select.POLLIN)
        ready = dict(poll.poll(milliseconds))
        if ready.pop(self._wakeup, None):
            os.read(self._wakeup, 4096)
        return list(ready)

    def read(self, size: int) -> bytes:
        data = b""
        while len(data) < size:
            if self.wait():
                try:
                    more = os.read(self.socket, size - len(data))
                except ConnectionError:
                    more = b""
                if not more:
                    raise _MustKill
                data += more
        return data

    def report(self, what: str, number: int = 0) -> None:
        try:  # noqa: SIM105 - contextlib is slow to import
            os.write(self.socket, f"{what} {number}\n".encode())
        except OSError:
            pass  # The owner is dead, and the tree must still be dealt with.


class Guardian:
    """Only we can reap our own children, so their pids are safe to signal until we have."""

    def __init__(self, owner: Owner, plan: Plan) -> None:
        self._owner = owner
        self._plan = plan
        self._tracks_descendants = False  # If not, we know only the process group.
        self._child = 0  # 0 once it has been reaped
        self._group = 0  # 0 once it is known to be empty, since its number may then be reused
        self._stopping = False
        self._asked: set[int] = set()  # the orphans that have had their SIGTERM

    def run(self) -> None:
        try:
            self._start_child()
            while self._reap():
                stopping_orphans = self._stopping and not self._child
                if stopping_orphans:
                    self._ask_orphans_to_stop()
                only_the_group = not self._child and not self._tracks_descendants
                if self._owner.wait(briefly=stopping_orphans or only_the_group):
                    self._obey(*self._owner.read(2))
        finally:
            self._kill_everything()
            self._owner.report("gone")

    def _start_child(self) -> None:
        if self._plan.linux:
            self._tracks_descendants = adopt_orphans() and self._plan.has_procfs
            self._owner.ask_to_hear_of_death()
        error_in, error_out = os.pipe()  # A successful exec closes it, with nothing written.
        guardian = os.getpid()
        try:
            pid = os.fork()
        except OSError as error:
            self._owner.report("bad-program", error.errno or 0)
            return
        if pid == 0:
            _become_the_child(self._plan, guardian, error_out)
        self._child = self._group = pid
        os.close(error_out)
        _let_go_of(self._plan.pass_fds)
        # An exec can hang on a network file system. An order this early can only be to kill.
        while error_in not in (ready := self._owner.wait(error_in)):
            if ready:
                raise _MustKill
        what, errno = (os.read(error_in, 64) or b"started %d" % pid).split()
        self._owner.report(what.decode(), int(errno))
        os.close(error_in)

    def _reap(self) -> bool:
        """Collect the dead, and return whether any of the tree is left."""
        try:
            while (dead := os.waitpid(-1, os.WNOHANG))[0]:
                pid, status = dead
                self._asked.discard(pid)
                if pid == self._child:
                    self._child = 0
                    self._owner.report("exited", os.waitstatus_to_exitcode(status))
        except ChildProcessError:
            if self._tracks_descendants:
                return False
        if self._tracks_descendants or self._child:
            return True
        if self._group and not send_signal(-self._group, 0):
            self._group = 0
        return bool(self._group)

    def _obey(self, order: int, number: int) -> None:
        if order == SIGNAL_CHILD:
            self._signal_child(number)
        elif order == SIGNAL_GROUP:
            self._signal_group(number)
        else:
            self._stopping = True
            # A suspended process cannot act on the signal that it was sent.
            self._signal_child(signal.SIGCONT)
            self._signal_group(signal.SIGCONT)

    def _signal_child(self, number: int) -> None:
        if self._child:
            send_signal(self._child, number)

    def _signal_group(self, number: int) -> None:
        if self._tracks_descendants and not self._child:
            # The group may have emptied unnoticed, and its number may be a stranger's by now.
            for process in procfs.descendants(os.getpid()):
                if process.group == self._group:
                    process.send_signal(number)
        elif self._group:
            send_signal(-self._group, number)

    def _ask_orphans_to_stop(self) -> None:
        """Signal no process while its parent lives: it may need its helpers to save or drain."""
        orphans = set(procfs.own_children()) if self._tracks_descendants else {-self._group}
        for pid in orphans - self._asked:
            send_signal(pid, signal.SIGTERM)
            send_signal(pid, signal.SIGCONT)
        self._asked |= orphans

    def _kill_everything(self) -> None:
        """Stay for as long as it takes. It is the owner that gives up on a stuck process."""
        pause = 10
        while self._reap():
            self._signal_child(signal.SIGKILL)
            if self._child or not self._tracks_descendants:
                self._signal_group(signal.SIGKILL)
            if self._tracks_descendants:
                for process in procfs.descendants(os.getpid()):
                    process.send_signal(signal.SIGKILL)
            self._owner.sleep(pause)
            pause = min(2 * pause, 1000)


def send_signal(pid: int, number: int) -> bool:
    """Signal a process or, for a negative `pid`, a group. Return whether it could be done."""
    try:
        os.kill(pid, number)
    except (ProcessLookupError, PermissionError):
        return False
    return True


def adopt_orphans(adopt: bool = True) -> bool:
    """Become the parent of every descendant that loses its own. Return whether that worked."""
    return _prctl(_PR_SET_CHILD_SUBREAPER, adopt)


def _prctl(option: int, value: int) -> bool:
    import ctypes

    return bool(ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value), 0, 0, 0) == 0)


def _become_the_child(plan: Plan, guardian: int, errors: int) -> None:
    """Runs after the fork, and never returns."""
    blame = b"bad-program"
    try:
        os.setpgid(0, 0)
        if plan.mark is not None:
            procfs.set_mark(plan.mark)
        if plan.linux:
            _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # in case the owner and the guardian both die
        if os.getppid() != guardian:
            return
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these.
            signal.signal(number, signal.SIG_DFL)
        for number in plan.ignore_signals:
            signal.signal(number, signal.SIG_IGN)
        if plan.cwd is not None:
            blame = b"bad-cwd"
            os.chdir(plan.cwd)
            blame = b"bad-program"
        os.execvpe(plan.argv[0], plan.argv, plan.env)
    except OSError as error:
        os.write(errors, b"%s %d" % (blame, error.errno or 0))
    finally:
        os._exit(127)


def _let_go_of(pass_fds: tuple[int, ...]) -> None:
    """Close our copies of the child's files, so that a pipe ends when the child closes it."""
    null = os.open(os.devnull, os.O_RDWR)
    for fd in (0, 1, 2):
        os.dup2(null, fd)
    for fd in {null, *pass_fds} - {0, 1, 2}:
        os.close(fd)
    os.chdir("/")


def main() -> None:
    for number in _SURVIVED:
        # A handler is not passed on to the child. A signal that the owner ignores is, as usual.
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda *_: None)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    # If the owner had closed a standard stream, keep our own files from taking its number.
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(fd)
    owner = Owner(*map(int, sys.argv[-2:]))
    try:
        plan = Plan(**marshal.loads(owner.read(int.from_bytes(owner.read(8)))))
        Guardian(owner, plan).run()
    except _MustKill:
        pass
    os._exit(0)  # The owner is waiting, and there is nothing to flush.
