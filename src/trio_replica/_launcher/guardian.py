"""The parent of a node's children, which outlives the launcher just long enough to kill them.

It runs as `python -I -S guardian.py ORDERS_FD REPORTS_FD`, in a session of its own, and imports
next to nothing, since every node pays for its start and its memory. On Linux it adopts orphans,
so no descendant escapes by changing its session.

Orders: 8 bytes of length and a marshalled list of `Guardian._start`'s arguments; then a
byte per signal, with `STOP` set if the whole tree is to end, or `DRAIN` if it is to end from the
top down. End of file, however it comes about, means kill everything. Reports: lines of
`started INDEX PID`, `exited INDEX RETURNCODE` and `unstartable INDEX ERRNO`. The guardian exits
when it has no descendant left.
"""

import _signal as signal  # type: ignore[import-not-found]  # `signal` would bring in `enum`.
import marshal
import os
import select
import sys
import time

STOP, DRAIN = 0x80, 0x40
KILL_SECONDS = 30  # A process stuck in a driver may never die.

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
# A scheduler may send these to every process of a job. What they mean is up to the launcher.
_IGNORED = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        import ctypes

        ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value), 0, 0, 0)


def adopt_orphans() -> None:
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def _children_by_parent() -> dict[int, list[tuple[int, int]]]:
    """Every process's children, as pid and process group. Empty where /proc cannot tell."""
    try:
        if os.readlink("/proc/self") != str(os.getpid()):
            return {}  # It belongs to another pid namespace.
    except OSError:
        return {}
    children: dict[int, list[tuple[int, int]]] = {}
    for name in filter(str.isdigit, os.listdir("/proc")):
        try:
            with open(f"/proc/{name}/stat", "rb", buffering=0) as file:
                _, parent, group = file.read().rpartition(b")")[2].split()[:3]
        except (OSError, ValueError):
            continue
        children.setdefault(int(parent), []).append((int(name), int(group)))
    return children


def descendants() -> dict[int, int]:
    """Map the pid of each descendant to its process group."""
    children = _children_by_parent()
    found = children.pop(os.getpid(), [])
    for pid, _group in found:
        found += children.pop(pid, [])
    return dict(found)


def send_signal(pid: int, number: int) -> bool:
    """Signal a process or, for a negative `pid`, a group. Return whether it could be done."""
    try:
        os.kill(pid, number)
    except (ProcessLookupError, PermissionError):
        return False
    return True


class Guardian:
    def __init__(self, orders: int, reports: int) -> None:
        self._orders = orders
        self._reports = reports
        self._running: dict[int, int] = {}  # pid to index
        self._groups: set[int] = set()  # A group can outlast the child that led it.
        self._stop_signal = 0
        self._drain_signal = 0
        self._draining: set[int] = set()  # those who have had that signal
        self._wakeup, wake = os.pipe()
        os.set_blocking(wake, False)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        for number in (signal.SIGCHLD, *_IGNORED):
            signal.signal(number, lambda *_: None)
        for fd in map(int, os.listdir("/dev/fd")):
            if fd > 2 and os.path.exists(f"/dev/fd/{fd}"):
                os.set_inheritable(fd, False)
        adopt_orphans()

    def run(self) -> None:
        try:
            plan = marshal.loads(self._read(int.from_bytes(self._read(8))))
            for index, child in enumerate(plan):
                self._start(index, *child)
            while self._reap():
                if self._stop_signal and not self._running:
                    self._stop_strays()
                if self._drain_signal:
                    self._drain()
                if self._wait(self._orders):
                    self._obey(self._read(1)[0])
        except EOFError:
            pass
        finally:
            self._kill_everything()

    def _read(self, size: int) -> bytes:
        data = b""
        while len(data) < size:
            if not (more := os.read(self._orders, size - len(data))):
                raise EOFError
            data += more
        return data

    def _wait(self, *fds: int, milliseconds: int | None = None) -> bool:
        """Wait for a signal or for one of `fds`, and return whether one of those is readable."""
        poll = select.poll()
        for fd in (self._wakeup, *fds):
            poll.register(fd, select.POLLIN)
        ready = dict(poll.poll(milliseconds))
        if ready.pop(self._wakeup, None):
            os.read(self._wakeup, 4096)
        return bool(ready)

    def _report(self, what: str, index: int, number: int) -> None:
        try:  # noqa: SIM105 - contextlib is slow to import
            os.write(self._reports, f"{what} {index} {number}\n".encode())
        except BrokenPipeError:
            pass

    def _start(
        self,
        index: int,
        argv: list[bytes],
        env: dict[bytes, bytes],
        ignored: list[int],
        stdout: int,
        stderr: int,
    ) -> None:
        error_in, error_out = os.pipe()  # A successful exec closes it, with nothing written.
        if (pid := os.fork()) == 0:
            try:
                os.setpgid(0, 0)
                _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # in case we and the launcher both die
                for number in (signal.SIGPIPE, signal.SIGXFSZ):
                    signal.signal(number, signal.SIG_DFL)
                for number in ignored:
                    signal.signal(number, signal.SIG_IGN)
                os.dup2(stdout, 1)
                os.dup2(stderr, 2)
                os.execvpe(argv[0], argv, env)
            except OSError as error:
                os.write(error_out, b"%d" % (error.errno or 0))
            finally:
                os._exit(127)
        for fd in {error_out, stdout, stderr} - {1, 2}:
            os.close(fd)
        if errno := os.read(error_in, 16):
            os.waitpid(pid, 0)
            self._report("unstartable", index, int(errno))
        else:
            self._running[pid] = index
            self._groups.add(pid)
            self._report("started", index, pid)
        os.close(error_in)

    def _reap(self) -> bool:
        """Collect the dead, and return whether anyone is left."""
        try:
            while (dead := os.waitpid(-1, os.WNOHANG))[0]:
                pid, status = dead
                if pid in self._running:
                    code = os.waitstatus_to_exitcode(status)
                    self._report("exited", self._running.pop(pid), code)
            any_child = True
        except ChildProcessError:
            any_child = False
        # An empty group's number may be reused by a stranger.
        self._groups = {group for group in self._groups if send_signal(-group, 0)}
        return any_child

    def _obey(self, order: int) -> None:
        if order & DRAIN:
            self._drain_signal = order & ~DRAIN
            return
        self._signal_groups(order & ~STOP)
        if order & STOP:
            self._signal_groups(signal.SIGCONT)  # A suspended process cannot act on the signal.
            self._stop_signal = order & ~STOP

    def _signal_groups(self, number: int) -> None:
        for group in self._groups:
            send_signal(-group, number)

    def _stop_strays(self) -> None:
        """Send SIGTERM to whoever has not had it, now that no child is left to do so."""
        had_it = self._groups if self._stop_signal == signal.SIGTERM else set()
        self._stop_signal = 0
        for pid, group in descendants().items():
            if group not in had_it:
                send_signal(pid, signal.SIGTERM)
                send_signal(pid, signal.SIGCONT)

    def _drain(self) -> None:
        """Signal no process while its parent lives: a server needs its helpers as it drains."""
        targets = set(self._running)
        if not targets:
            adopted = {pid for pid, _group in _children_by_parent().get(os.getpid(), [])}
            targets = adopted or {-group for group in self._groups}
        for target in targets - self._draining:
            send_signal(target, self._drain_signal)
            send_signal(target, signal.SIGCONT)
        self._draining |= targets

    def _kill_everything(self) -> None:
        deadline = time.monotonic() + KILL_SECONDS
        self._signal_groups(signal.SIGKILL)
        while self._reap() and time.monotonic() < deadline:
            for pid in {*self._running, *descendants()}:
                send_signal(pid, signal.SIGKILL)
            self._wait(milliseconds=1000)


if __name__ == "__main__":
    Guardian(*map(int, sys.argv[1:])).run()
    os._exit(0)  # The launcher is waiting, and there is nothing to flush.
