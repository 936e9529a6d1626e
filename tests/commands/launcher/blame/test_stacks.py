"""Looking at real Python processes through our hook. `../hook` tests the hook's other duties."""

import contextlib
import os
import signal
import sys
import textwrap

import pytest
import trio

from tests.commands.launcher.harness import IDLE, eventually, stat
from trio_replica_commands.launcher.blame.hooked import HookedChild
from trio_replica_commands.launcher.blame.observer import NO_HOOK
from trio_replica_commands.launcher.blame.stacks import (
    NO_SAFE_LOOK,
    choose_thread,
    describe_place,
    describe_tree,
)
from trio_replica_commands.launcher.starting import hook_environ

pytestmark = pytest.mark.slow

# The variable is for trying others. The real path is outside our virtual environment.
PYTHON = os.environ.get("OTHER_PYTHON") or os.path.realpath(sys.executable)
HEAD = "import ctypes, faulthandler, os, select, signal, subprocess, sys, threading, time\n"
UP = "os.write(1, b'up %d\\n' % os.getpid())"
# The call that says "up" keeps the GIL too, so the hook's thread has no last chance to answer.
HOLD_THE_GIL = (
    "sys.setswitchinterval(600); c = ctypes.PyDLL(None); m = bytes(64); c.pthread_mutex_lock(m); "
    "c.dprintf(1, b'up %d\\n', os.getpid()); c.pthread_mutex_lock(m)"
)


class Bench:
    def __init__(self, lab, folder, stack):
        self.hooked = HookedChild(folder / "evidence")
        self._lab, self._folder, self._stack = lab, folder, stack

    async def start(self, code, *, command=(PYTHON, "job.py")):
        (self._folder / "job.py").write_text(HEAD + textwrap.dedent(code).replace("UP", UP))
        environ = self.hooked.environ() | hook_environ({})
        self.process = await self._lab.spawn(
            command, environ, cwd=self._folder, start_new_session=True
        )
        self._stack.callback(_kill_group, self.process.pid)
        return self.process

    async def start_and_settle(self, code, **options):
        pid = await (await self.start(code, **options)).child()
        await eventually(lambda: stat(pid)[0] in "ST")
        return pid

    async def read(self, *, has_failed=False):
        processes = await self.hooked.look(self.process.pid, has_failed=has_failed)
        self.dump = "\n".join(each.dump for each in processes)
        stacks = [choose_thread(each.threads) if each.threads else () for each in processes]
        return describe_tree(stacks, [])[0] if stacks else NO_HOOK


def _kill_group(pid):
    with contextlib.suppress(ProcessLookupError):
        os.killpg(pid, signal.SIGKILL)


@pytest.fixture
def bench(lab, tmp_path):
    with contextlib.ExitStack() as stack:
        yield Bench(lab, tmp_path, stack)


@pytest.fixture
def signals_sent(monkeypatch):
    sent, kill = [], os.kill

    def note_and_kill(pid, number):
        sent.append(number)
        kill(pid, number)

    monkeypatch.setattr(os, "kill", note_and_kill)
    return sent


@pytest.mark.parametrize(
    "statement",
    [
        "time.sleep(600)",
        "lock = threading.Lock(); lock.acquire(); lock.acquire()",
        "os.read(os.pipe()[0], 1)",
        "os.dup2(os.pipe()[1], 1); print('x' * 10**7)",
        # Any signal would end these three.
        "signal.pause()",
        "ctypes.CDLL(None).sleep(600)",
        "ctypes.CDLL(None).poll(None, 0, -1)",
    ],
)
async def test_it_points_at_the_line_and_the_process_goes_on_waiting(bench, statement):
    await bench.start_and_settle(f"def stuck():\n    UP; {statement}\nstuck(); os._exit(9)")
    for has_failed in False, False, True:
        assert await bench.read(has_failed=has_failed) == "stuck, job.py:3"
    assert bench.process.running and bench.process.err == ""


async def test_a_live_look_neither_runs_nor_displaces_the_scripts_handlers(bench):
    numbers = [signal.SIGURG, signal.SIGUSR1, signal.SIGRTMAX - 6]
    pid = await bench.start_and_settle(f"""
        for number in {list(map(int, numbers))}:
            signal.signal(number, lambda number, _: os.write(1, b"got %d\\n" % number))
        UP; time.sleep(600)
    """)
    assert await bench.read() == "<module>, job.py:5"
    for number in numbers:
        os.kill(pid, number)
        await bench.process.says(f"got {number:d}\n")
    assert bench.process.out.count("got") == len(numbers)


async def test_a_process_that_holds_the_gil_is_signalled_only_after_a_failure(bench, signals_sent):
    await bench.start_and_settle(f"def stuck():\n    {HOLD_THE_GIL}\nstuck()")
    assert await bench.read() == NO_SAFE_LOOK
    assert signals_sent == []
    assert await bench.read(has_failed=True) == "stuck, job.py:3"
    assert len(signals_sent) == 1
    assert bench.process.running and bench.process.err == ""


async def test_every_look_answers_while_threads_come_and_go(bench):
    # A dump from inside a signal handler crashed Python 3.11 in this code once in four times.
    process = await bench.start("""
        def deep(n):
            return sum(x for x in range(3)) + (deep(n - 1) if n else 0)
        def busy():
            while True:
                deep(400)
                exec("def f(): return 1\\nf()")
        def churn():
            while True:
                thread = threading.Thread(target=deep, args=(50,)); thread.start(); thread.join()
        sys.setswitchinterval(0.001)
        for work in busy, churn, churn:
            threading.Thread(target=work).start()
        UP
        busy()
    """)
    await process.child()
    for _ in range(60):
        assert await bench.read() not in (NO_SAFE_LOOK, NO_HOOK)
    assert process.running and process.err == ""


async def test_every_look_answers_while_the_process_forks(bench):
    process = await bench.start("""
        UP
        while True:
            os.fork() or os._exit(0); os.wait()
    """)
    await process.child()
    for _ in range(20):
        await bench.read()
        assert "in <module>" in bench.dump


async def test_it_gets_the_thread_that_has_the_work(bench):
    await bench.start_and_settle("""
        def load():
            time.sleep(0.1); UP; time.sleep(600)
        thread = threading.Thread(target=load); thread.start(); thread.join()
    """)
    assert await bench.read() == "load, job.py:4"
    assert "in join" in bench.dump


async def test_the_users_function_is_named_with_the_librarys(bench):
    await bench.start_and_settle("def fetch():\n    UP; threading.Event().wait()\nfetch()")
    assert await bench.read() == "wait, from fetch, job.py:3"


@pytest.mark.parametrize(
    "wrapper",
    [
        ["sh", "-c", f"{PYTHON} job.py; true"],
        [PYTHON, "-c", f"import subprocess; subprocess.run([{PYTHON!r}, 'job.py'])"],
        [PYTHON, "-c", f"import os; os.execl({PYTHON!r}, {PYTHON!r}, 'job.py')"],
    ],
    ids=["a shell", "Python", "exec"],
)
async def test_it_looks_through_a_wrapper(bench, wrapper):
    await bench.start_and_settle("UP; time.sleep(600)", command=wrapper)
    assert await bench.read() == "<module>, job.py:2"


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
async def test_it_follows_a_parent_to_the_worker_that_it_waits_for(bench, method):
    await bench.start_and_settle(f"""
        def work():
            time.sleep(0.1); UP; time.sleep(600)
        if __name__ == "__main__":
            import multiprocessing
            worker = multiprocessing.get_context({method!r}).Process(target=work)
            worker.start(); worker.join()
    """)
    assert await bench.read() == "work, job.py:4"


async def test_a_forked_helper_is_in_the_dump_but_is_not_the_place(bench):
    await bench.start_and_settle("""
        def helper():
            time.sleep(0.1); UP; time.sleep(600)
        os.fork() or helper(); time.sleep(600)
    """)
    assert await bench.read(has_failed=True) == "<module>, job.py:5"
    assert "line 4 in helper" in bench.dump


@pytest.mark.parametrize(
    ("code", "options"),
    [
        ("os.closerange(3, 5000)", []),
        ("os.execlp('sh', 'sh', '-c', 'echo up $$; sleep 600 & wait')", []),
        ("pass", ["-I"]),
    ],
    ids=["closed", "exec", "isolated"],
)
async def test_a_process_without_the_hook_is_not_signalled(bench, signals_sent, code, options):
    await bench.start_and_settle(
        f"{code}\nUP; time.sleep(600)", command=[PYTHON, *options, "job.py"]
    )
    await eventually(lambda: not bench.hooked.living())
    assert await bench.read(has_failed=True) == NO_HOOK
    assert bench.process.running and signals_sent == []


async def test_a_stopped_process_is_left_stopped(bench):
    pid = await bench.start_and_settle("UP; time.sleep(600)")
    os.kill(pid, signal.SIGSTOP)
    await eventually(lambda: stat(pid)[0] == "T")
    assert await bench.read(has_failed=True) == NO_SAFE_LOOK
    assert stat(pid)[0] == "T"


async def test_a_process_that_never_answers_costs_two_seconds(bench, autojump_clock):
    autojump_clock.autojump_threshold = float("inf")
    await bench.start(f"signal.pthread_sigmask(0, signal.valid_signals()); {HOLD_THE_GIL}")
    await bench.process.child()
    autojump_clock.autojump_threshold, began = 0, trio.current_time()
    assert await bench.read(has_failed=True) == NO_SAFE_LOOK
    assert trio.current_time() - began == pytest.approx(2)
    autojump_clock.autojump_threshold = float("inf")


@pytest.mark.parametrize(
    "setup", ["pass", "faulthandler.enable()", "faulthandler.is_enabled() or faulthandler.enable()"]
)
async def test_a_crash_is_placed_whoever_has_faulthandler(bench, setup):
    no_core = "import resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0))"
    process = await bench.start(f"{no_core}; {setup}\nctypes.memset(0, 0, 1)")
    assert await process.exit_code() == -signal.SIGSEGV
    frames, _ = bench.hooked.read_crash(process.err.splitlines())
    assert describe_place(frames) == "<module>, job.py:3"
    assert ("Segmentation fault" in process.err) == (setup != "pass")


async def test_status_leaves_a_paused_server_running(lab, tmp_path):
    (script := tmp_path / "server.py").write_text(f"{HEAD}{UP}; signal.pause()")
    node = await lab.node(0, 2, PYTHON, script)
    await lab.node(1, 2, *IDLE)
    pid = await node.child()
    for _ in range(2):
        status = await lab.cli("status", "--stacks", lab.addr)
        assert await status.exit_code() == 0
        assert "server.py:2" in status.out
    assert node.running and stat(pid) is not None and node.out.count("up") == 1
