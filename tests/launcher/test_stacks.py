"""Reading the stacks of real Python processes, and what the hook does to them."""

import contextlib
import os
import signal
import subprocess
import sys
import textwrap

import pytest
import trio

from tests.launcher.harness import eventually, stat
from trio_replica_commands.launcher.stacks.groups import STOPPED
from trio_replica_commands.launcher.stacks.places import describe_place
from trio_replica_commands.launcher.stacks.reader import NO_HOOK, StackReader
from trio_replica_commands.launcher.starting import hook_environ

pytestmark = pytest.mark.slow

PYTHON = os.path.realpath(sys.executable)  # Outside our virtual environment, if we are in one.
HEAD = "import ctypes, faulthandler, os, signal, subprocess, sys, threading, time\n"
UP = "print('up', os.getpid(), flush=True)"


class Bench:
    def __init__(self, lab, folder, stack):
        (folder / "stacks").mkdir()
        self.reader = StackReader(folder / "stacks")
        self._lab, self._folder, self._stack = lab, folder, stack

    async def start(self, code, *, command=(PYTHON, "job.py"), **environ):
        (self._folder / "job.py").write_text(HEAD + textwrap.dedent(code).replace("UP", UP))
        environ |= self.reader.environ(0) | hook_environ(environ, command)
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
        stack, self.dump = await self.reader.read(0, self.process.pid, has_failed=has_failed)
        return stack.problem or describe_place(stack.frames)


def _kill_group(pid):
    with contextlib.suppress(ProcessLookupError):
        os.killpg(pid, signal.SIGKILL)


@pytest.fixture
def bench(lab, tmp_path):
    with contextlib.ExitStack() as stack:
        yield Bench(lab, tmp_path, stack)


@pytest.mark.parametrize(
    "statement",
    [
        "time.sleep(600)",
        "lock = threading.Lock(); lock.acquire(); lock.acquire()",
        "os.read(os.pipe()[0], 1)",
        # This one holds the GIL, and goes on waiting after a signal.
        "c = ctypes.PyDLL(None); m = bytes(64); c.pthread_mutex_lock(m); c.pthread_mutex_lock(m)",
    ],
)
async def test_it_points_at_the_line_and_the_process_goes_on_waiting(bench, statement):
    await bench.start_and_settle(f"def stuck():\n    UP; {statement}\nstuck()")
    assert [await bench.read(), await bench.read()] == ["stuck, job.py:3"] * 2
    assert bench.process.running and bench.process.err == ""


async def test_a_busy_process_survives_any_number_of_looks(bench):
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
        for work in busy, churn:
            threading.Thread(target=work).start()
        UP
        busy()
    """)
    await process.child()
    for _ in range(60):
        assert await bench.read() not in ("no answer", NO_HOOK)
    assert process.running


async def test_a_failed_attempt_gets_the_thread_that_has_the_work(bench):
    await bench.start_and_settle("""
        def load():
            UP; time.sleep(600)
        thread = threading.Thread(target=load); thread.start(); thread.join()
    """)
    assert await bench.read(has_failed=True) == "load, job.py:4"
    assert "in join" in bench.dump


async def test_a_sleep_in_c_that_our_signal_ends_does_not_run_on(bench):
    await bench.start_and_settle("UP; ctypes.PyDLL(None).sleep(600)\nos._exit(9)")
    assert await bench.read(has_failed=True) == "<module>, job.py:2"
    assert await bench.read(has_failed=True) == "<module>, job.py:2"


@pytest.mark.parametrize(
    "wrapper",
    [
        ["sh", "-c", f"{PYTHON} job.py; true"],
        [PYTHON, "-c", f"import subprocess; subprocess.run([{PYTHON!r}, 'job.py'])"],
    ],
    ids=["a shell", "Python"],
)
async def test_it_looks_through_a_wrapper(bench, wrapper):
    await bench.start_and_settle("UP; time.sleep(600)", command=wrapper)
    assert await bench.read() == "<module>, job.py:2"


async def test_a_forked_helper_is_in_the_dump_but_is_not_the_place(bench):
    await bench.start_and_settle("""
        def helper():
            UP; time.sleep(600)
        os.fork() or helper(); time.sleep(600)
    """)
    assert await bench.read(has_failed=True) == "<module>, job.py:5"
    assert "line 4 in helper" in bench.dump


@pytest.mark.parametrize(
    ("code", "command"),
    [
        ("signal.signal(signal.SIGURG, lambda *_: os._exit(9))", [PYTHON, "job.py"]),
        ("os.closerange(3, 5000)", [PYTHON, "job.py"]),
        ("os.execlp('sh', 'sh', '-c', 'trap exit URG; echo up $$; sleep 600 & wait')", None),
        ("signal.signal(signal.SIGURG, lambda *_: os._exit(9))", [PYTHON, "-I", "job.py"]),
    ],
    ids=["its own handler", "closed", "exec", "isolated"],
)
async def test_only_a_process_that_has_promised_is_signalled(bench, code, command):
    await bench.start_and_settle(
        f"{code}\nUP; time.sleep(600)", command=command or [PYTHON, "job.py"]
    )
    assert await bench.read(has_failed=True) == NO_HOOK
    assert bench.process.running


async def test_a_stopped_process_is_left_stopped(bench):
    pid = await bench.start_and_settle("UP; time.sleep(600)")
    os.kill(pid, signal.SIGSTOP)
    await eventually(lambda: stat(pid)[0] == "T")
    assert await bench.read(has_failed=True) == STOPPED
    assert stat(pid)[0] == "T"


async def test_a_process_that_never_answers_costs_two_seconds(bench, autojump_clock):
    autojump_clock.autojump_threshold = float("inf")
    await bench.start("signal.pthread_sigmask(0, signal.valid_signals()); UP; time.sleep(600)")
    await bench.process.child()
    autojump_clock.autojump_threshold, began = 0, trio.current_time()
    assert await bench.read(has_failed=True) == "no answer"
    assert trio.current_time() - began == pytest.approx(2)
    autojump_clock.autojump_threshold = float("inf")


@pytest.mark.parametrize("setup", ["pass", "faulthandler.enable()"])
async def test_a_crash_is_placed_whoever_has_faulthandler(bench, setup):
    no_core = "import resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0))"
    process = await bench.start(f"{no_core}; {setup}\nctypes.memset(0, 0, 1)")
    assert await process.exit_code() == -signal.SIGSEGV
    frames, _ = bench.reader.read_crash(0, process.err.splitlines())
    assert describe_place(frames) == "<module>, job.py:3"
    assert ("Segmentation fault" in process.err) == (setup != "pass")


@pytest.mark.parametrize("theirs", [None, "print('theirs ran')", "raise OSError('theirs broke')"])
def test_the_script_sees_what_it_would_without_the_hook(tmp_path, theirs):
    (site := tmp_path / "site").mkdir()
    if theirs:
        (site / "sitecustomize.py").write_text(theirs)
    code = (
        "import sys, faulthandler, threading\n"
        "print(sys.path, sys.modules.get('sitecustomize'), faulthandler.is_enabled())\n"
        "print(threading.active_count(), 'trio_replica' in sys.modules)"
    )
    plain = {"PYTHONPATH": str(site)}
    hooked = plain | StackReader(tmp_path).environ(0) | hook_environ(plain, [PYTHON])
    without, with_it = (
        subprocess.run([PYTHON, "-c", code], env=environ, capture_output=True, text=True)
        for environ in (plain, hooked)
    )
    assert (with_it.stdout, with_it.stderr) == (without.stdout, without.stderr)
    assert ("theirs" in without.stdout + without.stderr) == bool(theirs)


@pytest.mark.parametrize(
    "line",
    [
        "PYTHONPATH=${PYTHONPATH:-/app}",
        '[ -z "$PYTHONPATH" ] && PYTHONPATH=/app',
        "PYTHONPATH=${PYTHONPATH:+$PYTHONPATH:}/app",
        "PYTHONPATH=$PYTHONPATH:/app",
        "PYTHONPATH=/app:${PYTHONPATH:-}",
    ],
)
def test_a_wrapper_gives_its_script_the_same_folders_as_without_the_hook(tmp_path, line):
    (wrapper := tmp_path / "run.sh").write_text(
        f"{line}; export PYTHONPATH; exec {PYTHON} -P -c 'import sys; print(sorted(sys.path))'"
    )
    command = ["/bin/sh", str(wrapper)]
    without, with_it = (
        subprocess.check_output(command, env=environ, cwd=tmp_path)
        for environ in ({}, hook_environ({}, command))
    )
    assert with_it == without and b"/app" in without
