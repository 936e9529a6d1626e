"""A script runs under our hook as it would without it, and the hook reports its exception."""

import os
import subprocess
import sys
import textwrap

import pytest

from tests.commands.launcher.harness import PATIENCE
from trio_replica_commands.launcher.blame.hooked import HookedChild
from trio_replica_commands.launcher.starting import hook_environ

pytestmark = pytest.mark.slow

# The variable is for trying others. The real path is outside our virtual environment.
PYTHON = os.environ.get("OTHER_PYTHON") or os.path.realpath(sys.executable)
HEAD = "import os, signal, sys, time\n"


class Script:
    def __init__(self, folder):
        self.folder = folder
        self.hooked = HookedChild(folder / "evidence")

    def write(self, code):
        (self.folder / "job.py").write_text(HEAD + textwrap.dedent(code))
        return self

    def run(self, *arguments, with_the_hook=True, **environ):
        if with_the_hook:
            environ |= self.hooked.environ() | hook_environ(environ)
        command = [PYTHON, "-B", "-W", "error", *(arguments or ["job.py"])]
        done = subprocess.run(
            command, env=environ, cwd=self.folder, capture_output=True, text=True, timeout=PATIENCE
        )
        return done.returncode, done.stdout, done.stderr

    def compare(self, *arguments, **environ):
        without = self.run(*arguments, with_the_hook=False, **environ)
        assert self.run(*arguments, **environ) == without
        assert (self.folder / "evidence" / "dumps").exists(), "the hook never started"
        return without

    def reported(self):
        [reported] = self.hooked.errors()
        return reported


@pytest.fixture
def script(tmp_path):
    return Script(tmp_path)


def texts(reported):
    return [raised.text for raised in reported.chain]


# The script runs as it would without us


@pytest.mark.parametrize("theirs", [None, "print('theirs ran')", "raise OSError('theirs broke')"])
def test_the_script_sees_what_it_would_without_the_hook(script, tmp_path, theirs):
    (site := tmp_path / "site").mkdir()
    if theirs:
        (site / "sitecustomize.py").write_text(theirs)
    _, out, err = script.write("""
        print(sys.path, sys.modules.get("sitecustomize"), len(sys.meta_path))
        print([name in sys.modules for name in ("trio_replica", "logging", "threading")])
        import faulthandler, threading
        print(faulthandler.is_enabled(), threading.active_count(), os.open(os.devnull, 0))
        print(signal.pthread_sigmask(0, []), sys.excepthook is sys.__excepthook__)
        print(type(sys.stdout), sys.stdout is sys.__stdout__)
    """).compare(PYTHONPATH=str(site))
    assert ("theirs" in out + err) == bool(theirs)


# Each prints "ok" if it has done what it is meant to.
HABITS = {
    "fork": """
        import warnings
        warnings.simplefilter("always")  # Python drops this warning if it is made an error.
        for _ in range(100):
            os.fork() or os._exit(0)
            os.wait()
        print("ok", signal.pthread_sigmask(0, []))
    """,
    "a fork has one thread": """
        if not os.fork():
            print("ok", len(os.listdir("/proc/self/task")))
        else:
            os.wait()
    """,
    "multiprocessing": """
        import multiprocessing, warnings
        warnings.simplefilter("always")
        def work():
            os.fork() or os._exit(0)
            print("ok", os.wait()[1], flush=True)
        if __name__ == "__main__":
            for method in "fork", "spawn", "forkserver":
                for target in work, sys.exit:
                    worker = multiprocessing.get_context(method).Process(target=target)
                    worker.start()
                    worker.join()
                    assert worker.exitcode == 0
    """,
    "preexec_fn": """
        import subprocess
        subprocess.run([sys.executable, "-c", "print('ok')"], preexec_fn=os.setsid)
    """,
    "exec": """
        os.execl("/bin/sh", "sh", "-c", "ls /proc/self/fd; grep SigBlk /proc/self/status; echo ok")
    """,
    "a daemon": """
        import warnings
        warnings.simplefilter("always")
        time.sleep(0.05)
        os.closerange(3, 5000)
        os.fork() and os._exit(0)
        os.setsid()
        os.fork() and os._exit(0)
        print("ok")
    """,
    "unshare": """
        try:
            os.unshare(os.CLONE_VM)  # It needs no rights, and like CLONE_NEWUSER, a single thread.
        except (AttributeError, PermissionError):
            pass
        print("ok")
    """,
    "shutdown": """
        import atexit
        class Late:
            def __del__(self):
                print("ok")
        late = Late()
        atexit.register(print, "at exit")
    """,
    "KeyboardInterrupt": """
        signal.signal(signal.SIGINT, signal.default_int_handler)
        print("ok")
        signal.raise_signal(signal.SIGINT)
    """,
    "a handler that raises during a print": """
        def give_up(*args):
            raise TimeoutError
        signal.signal(signal.SIGALRM, give_up)
        for _ in range(100):
            deadline = time.monotonic() + 10
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.001)
                while time.monotonic() < deadline:
                    try:
                        raise ValueError
                    except ValueError:
                        sys.stdout.write("")
                sys.exit(9)
            except TimeoutError:
                pass
        print("ok")
    """,
    "a signal that the script waits for": """
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        os.kill(os.getpid(), signal.SIGTERM)
        print("ok", signal.sigwait([signal.SIGTERM]))
    """,
    "a broken pipe": """
        print("ok", flush=True)
        reader, writer = os.pipe()
        os.dup2(writer, 1)
        os.close(reader)
        try:
            print("x" * 100_000)
        except BrokenPipeError as error:
            # Before 3.11, a frame cannot take itself out of a traceback.
            print(sys.version_info < (3, 11) or error.__traceback__.tb_next, file=sys.stderr)
        print("never flushed")
    """,
    "recursion": """
        def dive(depth):
            try:
                dive(depth + 1)
            except RecursionError:
                if depth > sys.getrecursionlimit() - 8:
                    raise
                print("ok")
        dive(0)
    """,
    "pickling": """
        import copy, logging, pickle
        for function in sys.exit, os._exit, logging.getLevelName:
            assert pickle.loads(pickle.dumps(function)) is copy.deepcopy(function) is function
            print("ok", function.__name__, function.__doc__)
    """,
    "our wrappers as attributes of a class": """
        class Console:
            write, leave = sys.stdout.write, sys.exit
        Console().write("ok")
        Console().leave(3)
    """,
    "replaced streams": """
        import io
        print("before")
        sys.stdout = io.TextIOWrapper(sys.stdout.detach(), line_buffering=True)
        sys.stderr = None
        print("ok")
        raise ValueError
    """,
    "patching, as gevent and mocks do": """
        import _thread, select
        def refuse(*args, **kwargs):
            raise RuntimeError
        _thread.start_new_thread = _thread.get_ident = time.sleep = select.poll = refuse
        os.replace = refuse
        os.fork() or os._exit(0)
        try:
            int("x")
        except ValueError:
            print("ok")
    """,
    "an exception that is hard to show": """
        class Awkward(Exception):
            def __str__(self):
                raise TypeError
        try:
            raise Awkward
        except Awkward:
            print("ok")
    """,
    "logging": """
        import logging
        logging.basicConfig(format="%(levelname)s %(filename)s:%(lineno)d %(message)s")
        try:
            int("x")
        except ValueError:
            logging.exception("failed", stack_info=True)
        print("ok")
    """,
    "an exception is not kept alive": """
        import gc, weakref
        gc.disable()
        class Tensor:
            pass
        def step(tensor):
            raise MemoryError
        for show in print, sys.exit:
            tensor = Tensor()
            reference = weakref.ref(tensor)
            try:
                try:
                    step(tensor)
                except MemoryError:
                    show("out of memory")
            except SystemExit:
                pass
            del tensor
            assert reference() is None
        print("ok")
    """,
}


@pytest.mark.parametrize("habit", HABITS)
def test_the_script_does_what_it_would_without_the_hook(script, habit):
    _, out, _ = script.write(HABITS[habit]).compare()
    assert "ok" in out


def test_the_script_runs_on_if_the_folder_has_gone(script):
    code, out, err = script.write("""
        import shutil
        shutil.rmtree("evidence")
        os.fork() or os._exit(0)
        sys.exit("no data")
    """).run()
    assert (code, out, err) == (1, "", "no data\n")


# Which exception it reported


@pytest.mark.parametrize("arguments", [["job.py"], ["-m", "job"], ["-c", "import job"]])
@pytest.mark.parametrize(
    ("code", "text"),
    [
        ("raise ValueError('bad')", "ValueError: bad"),
        ("sys.excepthook = lambda *args: None; raise ValueError('bad')", "ValueError: bad"),
        ("1 +* 1", "SyntaxError: invalid syntax"),
    ],
    ids=["plain", "its own excepthook", "syntax"],
)
def test_an_uncaught_exception_is_reported(script, arguments, code, text):
    script.write(code).compare(*arguments)
    assert texts(script.reported()) == [text] and script.reported().uncaught


def test_an_uncaught_exception_is_reported_after_another_in_last_value(script):
    script.write("""
        sys.last_value = ValueError("caught")
        print("going on")
        del sys.last_value  # The next exception may well get its address.
        raise ValueError("bad")
    """).run()
    assert texts(script.reported()) == ["ValueError: bad"] and script.reported().uncaught


def test_an_uncaught_exception_is_reported_while_the_exit_is_blocked(script):
    code, _, _ = script.write("""
        import glob, threading
        def linger():
            while not glob.glob("evidence/*.error"):
                time.sleep(0.01)
            os.kill(os.getpid(), signal.SIGKILL)
        threading.Thread(target=linger).start()
        sys.excepthook = lambda *args: None
        raise ValueError("bad")
    """).run()
    assert code == -9 and script.reported().uncaught and script.reported().exited_at is None


TO_A_FILE = "import logging; logging.basicConfig(filename='log')"
TO_STDOUT = "import logging; logging.basicConfig(stream=sys.stdout)"
IN_A_THREAD = "import threading; threading.Thread(target=main).start(); time.sleep(600)"


@pytest.mark.parametrize(
    ("setup", "handler", "exited_with_it"),
    [
        (TO_STDOUT, "logging.exception('failed'); return 1", False),
        ("pass", "print(error); return 1", False),
        ("import traceback", "traceback.print_exc(); return 1", False),
        (TO_A_FILE, "logging.exception('failed'); return 1", False),
        (TO_A_FILE, "logging.error('failed: %s', error); raise SystemExit(1)", False),
        (TO_A_FILE, "logging.exception('failed'); sys.exit(1)", True),
        ("pass", "os._exit(1)", True),
        (IN_A_THREAD, "os._exit(1)", True),
    ],
)
def test_a_handled_exception_is_reported_however_it_is_shown(
    script, setup, handler, exited_with_it
):
    code, _, _ = script.write(f"""
        def load():
            raise ValueError("bad")
        def main():
            try:
                load()
            except ValueError as error:
                {handler}
        {setup}
        sys.exit(main())
    """).run()
    reported = script.reported()
    assert code == 1 and texts(reported) == ["ValueError: bad"]
    assert reported.chain[0].frames[0][1:] == (4, "load")
    assert (reported.uncaught, reported.exited_with_it) == (False, exited_with_it)
    assert reported.was_fatal() and reported.exited_at


def test_logging_counts_if_it_was_imported_before_the_hook_started(script, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(TO_A_FILE)
    script.write("""
        import logging
        try:
            raise ValueError("bad")
        except ValueError:
            logging.exception("failed")
    """).run(PYTHONPATH=str(tmp_path))
    assert texts(script.reported()) == ["ValueError: bad"]


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_helpers_exception_is_reported_before_its_parents(script, method):
    script.write(f"""
        import multiprocessing
        def work():
            raise ValueError("bad")
        if __name__ == "__main__":
            helper = multiprocessing.get_context({method!r}).Process(target=work)
            helper.start()
            helper.join()
            raise RuntimeError("it did not come up")
    """).run("-W", "ignore", "job.py")  # 3.15 warns as it prints a spawned process's traceback.
    helper, parent = script.hooked.errors()
    assert texts(helper) == ["ValueError: bad"] and helper.was_fatal()
    assert texts(parent) == ["RuntimeError: it did not come up"]
    assert helper.started_at > parent.started_at


def test_an_exception_that_nobody_shows_is_not_reported(script):
    script.write("try:\n    int('x')\nexcept ValueError:\n    pass\nprint(1); sys.exit(1)").run()
    assert script.hooked.errors() == []


@pytest.mark.parametrize(
    "code",
    [
        "def test():\n try: 1 / 0\n except Exception as error: sys.last_value = error\ntest()",
        "try: 1 / 0\nexcept Exception as error: sys.last_value = error",
        "import code; code.InteractiveInterpreter().runsource('1 / 0')",
        "import code; code.InteractiveInterpreter().runsource('1 +* 1')",
    ],
    ids=["as pytest does", "at the top", "a console", "a console's syntax error"],
)
def test_a_caught_exception_in_last_value_is_not_taken_for_uncaught(script, code):
    status, out, _ = script.write(f"{code}\nprint(hasattr(sys, 'last_value'))").run()
    assert (status, out) == (0, "True\n")
    assert not any(reported.uncaught for reported in script.hooked.errors())


def test_the_folder_stays_bounded(script, tmp_path):
    script.write("""
        for number in range(600):
            if not os.fork():
                try:
                    raise ValueError(number)
                except ValueError:
                    os._exit(1)
            os.wait()
    """).run()
    folder = tmp_path / "evidence"
    os.truncate(folder / "dumps", 10**8)  # as after many crashes
    for path in folder.iterdir():
        os.utime(path, (0, path.stat().st_mtime - 10))
    script.hooked.tidy()
    assert len(list(folder.iterdir())) < 50
    assert sum(path.stat().st_size for path in folder.iterdir()) < 10**6
    assert texts(script.hooked.errors()[-1]) == ["ValueError: 599"]


# Which commands get the hook

REPORT = "import sys; print('hooked', '_trio_replica_hook' in sys.modules, '/app' in sys.path)"


@pytest.fixture
def programs(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    for name, text in {
        "outer": "#!/bin/sh\nexec ./inner",
        "inner": f"#!/bin/sh\nexport PYTHONPATH=${{PYTHONPATH:-/app}}\nexec {PYTHON} ./tool",
        "tool": f"#!{PYTHON}\n{REPORT}",
    }.items():
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    return tmp_path


async def test_a_wrapper_runs_by_default_as_it_would_without_us(lab, programs):
    alone = await lab.spawn(["./outer"], cwd=programs)
    launched = await lab.run("./outer", cwd=programs)
    assert (await alone.exit_code(), await launched.exit_code()) == (0, 0)
    assert launched.out == alone.out == "hooked False True\n"


@pytest.mark.parametrize(
    ("arguments", "environ"),
    [
        ([PYTHON, "tool"], {}),
        (["./tool"], {}),
        (["./outer"], {"PYTHONPATH": "/theirs"}),
        (["--hang-timeout=600", "./outer"], {}),
        (["--probe-command=true", "./outer"], {}),
    ],
    ids=["Python", "its first line", "PYTHONPATH", "--hang-timeout", "a probe"],
)
async def test_these_get_the_hook(lab, programs, arguments, environ):
    launched = await lab.run(*arguments, cwd=programs, env=environ)
    assert await launched.says(r"hooked (\w+)") == "True"


@pytest.mark.parametrize("line", ["PYTHONPATH=/app:${PYTHONPATH:-}", "PYTHONPATH=$PYTHONPATH:/app"])
def test_a_wrapper_that_extends_the_path_gives_its_script_the_same_folders(tmp_path, line):
    (elsewhere := tmp_path / "elsewhere").mkdir()
    (elsewhere / "job.py").write_text("import sys; print(sorted(sys.path))")
    command = ["/bin/sh", "-c", f"{line}; export PYTHONPATH; exec {PYTHON} elsewhere/job.py"]
    without, with_it = (
        subprocess.check_output(command, env=environ, cwd=tmp_path)
        for environ in ({}, hook_environ({}))
    )
    assert with_it == without and b"/app" in without
