"""What a child is given, and what happens when it cannot start."""

import errno
import io
import math
import os
import signal
import sys
from subprocess import DEVNULL, PIPE, STDOUT

import pytest
import trio

from tests.commands.launcher.harness import alive, python
from tests.library.process.programs import IDLE, output_of, read_all, read_line
from trio_replica import Child, open_child
from trio_replica._process import tree

pytestmark = pytest.mark.usefixtures("nothing_leaks")


async def test_the_handle_is_like_a_trio_process():
    async with open_child(["sh", "-c", "echo $$; read x; exit $x"], stdin=PIPE, stdout=PIPE) as it:
        assert isinstance(it, Child)
        assert (it.returncode, it.stderr) == (None, None)
        assert int(await read_line(it.stdout)) == it.pid == os.getpgid(it.pid)
        assert repr(it) == f"<trio_replica.Child 'sh', pid {it.pid}: running>"
        await it.stdin.send_all(b"7\n")
        assert await it.wait() == it.returncode == 7
        it.terminate()
    it.kill()
    assert await it.wait() == 7
    assert not it.lost_guardian


@pytest.mark.parametrize(
    ("act", "number"), [(Child.terminate, signal.SIGTERM), (Child.kill, signal.SIGKILL)]
)
async def test_a_signal_shows_in_the_returncode(act, number):
    async with open_child(IDLE) as child:
        act(child)
        assert await child.wait() == -number


async def test_the_environment_is_exactly_the_one_given(monkeypatch):
    big = "x" * 100_000  # Together, more than a socket holds.
    env = {"A": "caf\udce9 = \n", **dict.fromkeys("BCDE", big)}
    expected = b"".join(os.fsencode(f"{name}={value}\0") for name, value in env.items())
    assert await output_of(["/usr/bin/env", "-0"], env=env) == expected
    monkeypatch.setenv("INHERITED", "yes")
    assert await output_of(["printenv", "INHERITED"]) == b"yes\n"


async def test_the_program_is_found_from_the_childs_folder_and_path(tmp_path):
    (tmp_path / "here").write_text('#!/bin/sh\necho "$(pwd -P)" "$1"')
    (tmp_path / "here").chmod(0o755)
    expected = f"{tmp_path} {tmp_path}\n".encode()
    assert await output_of(["./here", tmp_path], cwd=tmp_path) == expected
    assert await output_of([b"here", "a"], env={"PATH": str(tmp_path)}) != b""


async def test_streams_go_to_files_descriptors_and_each_other(tmp_path):
    both = ["sh", "-c", "cat; echo out; echo err >&2"]
    assert await output_of(both, stdin=DEVNULL, stderr=STDOUT) == b"out\nerr\n"
    (tmp_path / "in").write_text("in\n")
    with (tmp_path / "in").open() as stdin, (tmp_path / "out").open("w") as out:
        async with open_child(both, stdin=stdin, stdout=out.fileno(), stderr=PIPE) as child:
            assert await read_all(child.stderr) == b"err\n"
    assert (tmp_path / "out").read_text() == "in\nout\n"


async def test_only_passed_files_are_inherited_and_the_guardian_keeps_none_open():
    read_end, write_end = os.pipe()
    os.set_inheritable(read_end, True)
    code = f"""
import os, time
print(*sorted(fd for fd in range(256) if os.path.exists(f"/dev/fd/{{fd}}")))
for fd in 0, 1, {write_end}:
    os.close(fd)
time.sleep(600)
"""
    async with (
        trio.lowlevel.FdStream(read_end) as passed,
        open_child(python(code), stdin=PIPE, stdout=PIPE, pass_fds=[write_end]) as child,
    ):
        os.close(write_end)
        assert await read_all(passed) == b""
        assert await read_all(child.stdout) == b"0 1 2 %d\n" % write_end
        with pytest.raises(trio.BrokenResourceError):
            await child.stdin.send_all(b"x")
        assert alive(child.pid)


async def test_signals_start_unblocked_and_are_ignored_only_on_request():
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    try:
        status = await output_of(["cat", "/proc/self/status"], ignore_signals=[signal.SIGUSR1])
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
    fields = dict(line.split(":", 1) for line in status.decode().splitlines())
    ignored = {number for number in range(1, 32) if int(fields["SigIgn"], 16) >> number - 1 & 1}
    assert int(fields["SigBlk"], 16) == 0
    assert ignored & {signal.SIGUSR1, signal.SIGUSR2, signal.SIGPIPE} == {signal.SIGUSR1}


@pytest.mark.parametrize(
    ("command", "options", "kind", "filename"),
    [
        (["no-such-program"], {}, FileNotFoundError, "no-such-program"),
        (["/etc/passwd"], {}, PermissionError, "/etc/passwd"),
        (["true"], {"cwd": "/no/such/folder"}, FileNotFoundError, "/no/such/folder"),
        (["true"], {"cwd": "/etc/passwd"}, NotADirectoryError, "/etc/passwd"),
    ],
)
async def test_a_failure_to_start_is_a_bare_os_error(command, options, kind, filename):
    with pytest.raises(kind) as caught:
        async with open_child(command, stdin=PIPE, stdout=PIPE, stderr=PIPE, **options):
            pytest.fail("the body ran")
    assert caught.value.filename == filename


@pytest.mark.parametrize(
    ("command", "options", "kind", "words"),
    [
        ("sleep 1", {}, TypeError, "must be a list.*shlex.split"),
        ([], {}, ValueError, "must start with the program"),
        (["sleep", 1], {}, TypeError, r"command\[1\] must be a string"),
        (["a\0b"], {}, ValueError, r"command\[0\] contains a NUL"),
        (["\ud800"], {}, ValueError, "cannot be encoded"),
        (IDLE, {"cwd": "a\0"}, ValueError, "cwd contains a NUL"),
        (IDLE, {"env": {"A": "\0"}}, ValueError, r"env\['A'\] contains a NUL"),
        (IDLE, {"env": {"RANK": 1}}, TypeError, r"env\['RANK'\] must be a string"),
        (IDLE, {"env": {"A=B": ""}}, ValueError, "contain '='"),
        (IDLE, {"env": ["A=B"]}, TypeError, "env must be a dict"),
        (IDLE, {"grace": -1}, ValueError, "grace must be 0 or more"),
        (IDLE, {"grace": math.nan}, ValueError, "grace must be 0 or more"),
        (IDLE, {"grace": "5"}, TypeError, "grace must be a number"),
        (IDLE, {"grace": None}, TypeError, "grace must be a number"),
        (IDLE, {"stdout": STDOUT}, ValueError, "only stderr"),
        (IDLE, {"stdout": "out.log"}, TypeError, "stdout must be None"),
        (IDLE, {"stdout": True}, TypeError, "stdout must be a file descriptor"),
        (IDLE, {"stdin": io.BytesIO()}, TypeError, "stdin must be None"),
        (IDLE, {"stderr": 9999}, OSError, "stderr names file 9999, which is not open"),
        (IDLE, {"pass_fds": [9999]}, OSError, "pass_fds names file 9999"),
        (IDLE, {"pass_fds": 5}, TypeError, "pass_fds must be a list"),
        (IDLE, {"ignore_signals": [signal.SIGKILL]}, ValueError, "cannot be ignored"),
        (IDLE, {"ignore_signals": ["HUP"]}, TypeError, "a signal is a number"),
        (IDLE, {"ignore_signals": [999]}, ValueError, "there is no signal 999"),
    ],
)
async def test_nonsense_is_refused(command, options, kind, words):
    with pytest.raises(kind, match=words):
        async with open_child(command, **options):
            pytest.fail("the body ran")


async def test_a_guardian_that_cannot_run_is_named(monkeypatch):
    monkeypatch.setattr(sys, "executable", "/bin/false")
    with pytest.raises(OSError, match=r"guardian.*/bin/false, exited with 1") as caught:
        async with open_child(IDLE):
            pytest.fail("the body ran")
    assert caught.value.errno == errno.ECHILD


@pytest.mark.parametrize("delay", [0, 0.001, 0.01, 0.03])
async def test_a_cancellation_at_any_point_of_the_start_leaves_no_process(delay):
    read_end, write_end = os.pipe()
    with trio.move_on_after(delay):
        async with open_child(IDLE, stdout=PIPE, pass_fds=[write_end]):
            await trio.sleep_forever()
    os.close(write_end)
    os.set_blocking(read_end, False)
    with open(read_end, "rb", buffering=0) as pipe:  # noqa: ASYNC230
        assert pipe.read() == b""  # It would be `None` if any process still held the other end.


async def test_a_child_whose_start_was_cancelled_too_late_is_asked_and_not_killed(monkeypatch):
    record = tree.GuardedTree._record
    monkeypatch.setattr(tree.GuardedTree, "_record", lambda *args: (scope.cancel(), record(*args)))
    with trio.CancelScope() as scope:
        async with open_child(IDLE) as child:
            await trio.sleep_forever()
    assert child.returncode == -signal.SIGTERM


async def test_a_start_that_hangs_can_be_cancelled(monkeypatch):
    monkeypatch.setattr(tree, "_USUAL_START_SECONDS", 0.01)
    hanging_exec = "import os, time; os.execvpe = lambda *_: time.sleep(600); "
    monkeypatch.setattr(tree, "_RUN_GUARDIAN", hanging_exec + tree._RUN_GUARDIAN)
    with trio.move_on_after(0.1):
        async with open_child(IDLE):
            pytest.fail("the body ran")


async def test_a_child_outlives_the_thread_that_started_it():
    """trio starts processes from a thread, and the kernel reports that thread's end as a death."""

    async def main():
        async with open_child(["cat"], stdin=PIPE, stdout=PIPE) as child:
            await trio.sleep(0.1)
            await child.stdin.send_all(b"still here\n")
            return await read_line(child.stdout)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(trio._core._thread_cache, "IDLE_TIMEOUT", 0.001)
        assert await trio.to_thread.run_sync(trio.run, main) == "still here"
