"""`open_child`, its handle, and the rules for stopping a tree of processes.

Nothing here touches the machine. That is the job of a `Tree`, which is real or simulated.
"""

import math
import signal
import sys
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence

import trio
from trio.lowlevel import enable_ki_protection

from .._errors import ReplicaError
from .._util.groups import leaves
from .._util.seconds import check_seconds
from .._util.text import printable
from .._util.unwinding import protected_context_manager
from .arguments import Redirection, Word, check_command, check_signal
from .seam import Command, Tree, simulated_start

STUCK_SECONDS = 30.0  # How long a process may take to die of SIGKILL.


class ChildStuck(ReplicaError):
    """Raised while a child is being stopped, if some process of its tree outlives SIGKILL by 30 s.

    Such a process is usually stuck in a driver or a file system, and may still hold its devices
    and ports, so do not start another in its place. Look at `/proc/PID/stack` and the kernel's
    log. The host may need a reboot.

    Attributes:
        pids: The processes that are still there, sorted.
    """

    def __init__(self, message: str, *, pids: tuple[int, ...]) -> None:
        super().__init__(message)
        self.pids = pids


@protected_context_manager
@enable_ki_protection
async def open_child(
    command: Sequence[Word],
    *,
    env: Mapping[str, str] | None = None,
    cwd: Word | None = None,
    stdin: Redirection = None,
    stdout: Redirection = None,
    stderr: Redirection = None,
    pass_fds: Iterable[int] = (),
    ignore_signals: Iterable[int] = (),
    grace: float = 10,
) -> AsyncIterator["Child"]:
    """Run a program for the length of a block, and leave none of its processes behind.

    For example::

        async with open_child(["vllm", "serve", "my-model"], grace=30) as child:
            print("the engine exited with", await child.wait())

    Leaving the block does what `Child.stop` does, shielded from cancellation. So a cancelled block
    may take `grace` to end. The processes also go if this one is killed. The child's exit does not
    end the block, and an exception from the body comes out as it is, in no group.

    The child has a process group of its own and no terminal, so Ctrl-C does not reach it, and it
    cannot prompt on `/dev/tty`. While the block is being left, Ctrl-C waits until the processes
    are gone. A second one kills them at once, if the block is in trio's main task.

    A child that logs as it stops does not block on a pipe that nobody reads. The last MiB of
    unread output is kept, and can be read after the block too.

    The child's parent is a guardian process, so this one needs no signal handler and adopts no
    orphans, and trio may run on any thread. On Linux each descendant carries a mark, by which it
    is found if the guardian dies. That is a huge value for the limit on file locks (`ulimit -x`),
    which Linux does not enforce. If that limit has a hard ceiling, only the process group is found
    then. Without a `/proc` of this pid namespace, only the group is ever stopped.

    In a simulation, `sim.program` supplies the program. Do not run a real child under an
    autojumping clock, where `grace` would pass at once.

    Args:
        command: The program and its arguments. No shell is involved.
        env, cwd, stdin, stdout, stderr, pass_fds: As for `subprocess.Popen`. So `env` is the
            child's whole environment.
        ignore_signals: Signals that the child starts out ignoring, as `nohup` does for SIGHUP.
        grace: Seconds between SIGTERM and SIGKILL. 0 and `math.inf` are allowed.

    Raises:
        OSError: The program could not be started, as in `FileNotFoundError`.
        ChildStuck: Some process was still there 30 s after SIGKILL. This takes the place of any
            exception from the body.
        NotImplementedError: On Windows.
    """
    grace = check_seconds("grace", grace, may_be_zero=True, may_be_infinite=True)
    checked = check_command(
        command,
        env=env,
        cwd=cwd,
        stdin=stdin,
        stdout=stdout,
        stderr=stderr,
        pass_fds=pass_fds,
        ignore_signals=ignore_signals,
    )
    await trio.lowlevel.checkpoint_if_cancelled()
    tree = await _start(checked)
    child = Child(tree, checked.argv[0], grace)
    interrupted = False
    try:
        yield child
    except BaseException as error:
        interrupted = any(isinstance(leaf, KeyboardInterrupt) for leaf in leaves(error))
        raise
    finally:
        try:
            await _stop_whatever_happens(child, interrupted)
        finally:
            tree.close()


async def _start(command: Command) -> Tree:
    if start := simulated_start.get():
        return await start(command)
    if sys.platform == "win32":
        raise NotImplementedError("open_child needs Unix; on Windows, use trio.run_process")
    from .tree import start_tree  # Programs that have no child need not load this.

    return await start_tree(command)


async def _stop_whatever_happens(child: "Child", interrupted: bool) -> None:
    """No shield keeps Ctrl-C out, so hold it until the tree is gone. A second one kills at once."""
    interrupt = None
    grace = None
    with trio.CancelScope(shield=True):
        while True:
            try:
                await child.stop(grace=grace)
                break
            except KeyboardInterrupt as error:
                if interrupted:
                    grace = 0
                interrupt, interrupted = error, True
    if interrupt:
        raise interrupt


class Child:
    """A running program, as `open_child` gives it. It is used like a `trio.Process`.

    Attributes:
        pid: The program's process id.
        stdin, stdout, stderr: A stream for each that was `subprocess.PIPE`, and otherwise `None`.
    """

    def __init__(self, tree: Tree, program: str, grace: float) -> None:
        self.pid = tree.pid
        self.stdin = tree.stdin
        self.stdout = tree.stdout
        self.stderr = tree.stderr
        self._tree = tree
        self._program = program
        self._grace = grace
        self._asked_to_stop = False
        self._kill_at = math.inf
        self._give_up_at = math.inf
        self._waiting_out_grace: list[trio.CancelScope] = []  # one for each task in `stop`

    def __repr__(self) -> str:
        state = "running" if self.returncode is None else f"exited with {self.returncode}"
        return f"<trio_replica.Child {self._program!r}, pid {self.pid}: {state}>"

    @property
    def returncode(self) -> int | None:
        """`None` while the child runs. Then its exit code, or minus the signal that killed it."""
        return self._tree.returncode

    @property
    def lost_guardian(self) -> bool:
        """Whether somebody killed the guardian, which is the process that watches over the child.

        The child and its descendants are then killed too, and `wait` gives -9.
        """
        return self._tree.lost_guardian

    async def wait(self) -> int:
        """Wait for the child to exit, and return `returncode`. Its descendants may still run.

        Cancelling the wait leaves the child running.
        """
        await self._tree.wait_exited()
        assert self._tree.returncode is not None
        return self._tree.returncode

    def send_signal(self, sig: int, *, group: bool = False) -> None:
        """Send a signal to the child. It is no error if the child has exited.

        Args:
            sig: A signal's number, such as `signal.SIGHUP`.
            group: Signal its whole process group, as a terminal does.
        """
        self._tree.send_signal(check_signal(sig), group=group)

    def terminate(self) -> None:
        """Send SIGTERM to the child alone. `stop()` also waits, and stops its descendants."""
        self.send_signal(signal.SIGTERM)

    def kill(self) -> None:
        """Send SIGKILL to the child alone. `stop(grace=0)` kills its descendants too."""
        self.send_signal(signal.SIGKILL)

    @enable_ki_protection
    async def stop(self, *, grace: float | None = None, terminate: bool = True) -> None:
        """Stop the child and all of its descendants, and return when they are gone.

        The child gets SIGTERM. Each descendant gets it once its own parent has exited, so a
        process keeps its helpers while it saves its state. After `grace`, all get SIGKILL.

        It may be cancelled, repeated, and called by several tasks. Only the first call sends
        SIGTERM, since a second signal could interrupt the saving. The earliest SIGKILL counts,
        but is sent only while some task is in `stop`, or as the block is left.

        Args:
            grace: In place of the block's. 0 kills at once, and `math.inf` never does.
            terminate: False spares the child the SIGTERM, if you have asked it in another way.

        Raises:
            ChildStuck: Some process was still there 30 s after SIGKILL.
        """
        grace = (
            self._grace
            if grace is None
            else check_seconds("grace", grace, may_be_zero=True, may_be_infinite=True)
        )
        await trio.lowlevel.checkpoint_if_cancelled()
        if not self._asked_to_stop:
            self._asked_to_stop = True
            if terminate:
                self.terminate()
            self._tree.begin_stopping()
        if await self._goes_within(grace):
            return
        self._tree.kill()
        self._give_up_at = min(self._give_up_at, trio.current_time() + STUCK_SECONDS)
        with trio.move_on_at(self._give_up_at):
            await self._tree.wait_gone()
        if pids := self._tree.pids():
            raise self._stuck(pids)

    async def _goes_within(self, grace: float) -> bool:
        self._kill_at = min(self._kill_at, trio.current_time() + grace)
        with trio.CancelScope() as scope:
            self._waiting_out_grace.append(scope)
            for each in self._waiting_out_grace:
                each.deadline = self._kill_at
            try:
                await self._tree.wait_gone()
            finally:
                self._waiting_out_grace.remove(scope)
        return not scope.cancelled_caught

    def _stuck(self, pids: tuple[int, ...]) -> ChildStuck:
        named = ("pid " if len(pids) == 1 else "pids ") + ", ".join(map(str, pids))
        return ChildStuck(
            f"{printable(self._program)} could not be stopped: {named} outlived SIGKILL by "
            f"{STUCK_SECONDS:g} s. Such a process is usually stuck in a driver or a file system, "
            "and may still hold its devices and ports. See `ps` and `dmesg`; the host may need a "
            "reboot.",
            pids=pids,
        )
