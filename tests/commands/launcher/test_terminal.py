"""A launcher at a real terminal, under a shell with job control."""

import signal

import pytest
import trio

from tests.commands.launcher.harness import IDLE, alive, eventually, parent, python, shell, stat
from tests.commands.launcher.terminal import CTRL_BACKSLASH, CTRL_C, CTRL_Z, open_terminal
from tests.commands.launcher.test_any_signal import MODULE

pytestmark = pytest.mark.slow


@pytest.fixture
async def terminal(lab):
    async with open_terminal(lab) as terminal:
        yield terminal


async def child_of(terminal):
    return int((await terminal.shows(r"up (\d+)\s"))[1])


def is_stopped(pid):
    return stat(pid)[0] == "T"


async def test_input_getpass_and_the_debugger_read_the_terminal(terminal):
    script = python("""
import getpass, os
print("up", os.getpid())
name = input()
password = getpass.getpass("Password".upper())
breakpoint()
""")
    await terminal.run(*script)
    await child_of(terminal)
    await terminal.type("world\n")
    await terminal.shows("PASSWORD")
    await terminal.type("sesame\n")
    await terminal.shows(r"\(Pdb\)")
    await terminal.type("p name.upper(), password[::-1]\ncontinue\n")
    await terminal.shows("'WORLD', 'emases'")
    assert await terminal.exit_code() == 0
    assert "sesame" not in terminal.screen


async def test_ctrl_z_stops_the_children_too_and_fg_resumes_them(terminal):
    options = ["--local", "--nnodes=2", "--silence-timeout=1.5"]
    await terminal.run(*options, "sh", "-c", "sleep 600 & echo up $!; wait")
    helpers = [await child_of(terminal) for _ in range(2)]
    everyone = [*helpers, *map(parent, helpers)]
    for seconds in 2, 0:  # Local nodes that were stopped together do not find each other silent.
        await terminal.type(CTRL_Z)
        await terminal.shows(r"(?s)Stopped.*prompt> ")
        await eventually(lambda: all(map(is_stopped, everyone)))
        await trio.sleep(seconds)
        await terminal.type("fg\n")
        await eventually(lambda: not any(map(is_stopped, everyone)))
    await terminal.type(CTRL_C)
    assert await terminal.exit_code() == 130


async def test_time_spent_suspended_is_not_taken_from_the_grace(terminal):
    saver = python("""
import os, signal
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, signal.SIGCONT])
print("up", os.getpid())
signal.sigwait([signal.SIGINT])
print("saving".upper())
print(input().upper())
""")
    await terminal.run("--grace=2", *saver)
    child = await child_of(terminal)
    await terminal.type(CTRL_C)
    await terminal.shows("SAVING")
    await terminal.type(CTRL_Z)
    await terminal.shows(r"(?s)Stopped.*prompt> ")
    await eventually(lambda: is_stopped(child))
    await trio.sleep(2)
    await terminal.type("fg\n")
    await eventually(lambda: not is_stopped(child))
    await terminal.type("saved\n")
    await terminal.shows("SAVED")
    assert await terminal.exit_code() == 130
    assert "SIGKILL" not in terminal.screen


async def test_a_suspended_node_warns_and_is_then_lost(lab, terminal):
    leader = await lab.node(0, 2, "--silence-timeout=1.5", *IDLE)
    await terminal.run("--addr", lab.addr, "--rank=1", "--nnodes=2", "--silence-timeout=1.5", *IDLE)
    child = await child_of(terminal)
    await terminal.type(CTRL_Z)
    await terminal.shows(r"(?s)suspended.*lost after --silence-timeout 1.5.*Stopped.*prompt> ")
    assert await leader.exit_code() == 1
    await terminal.type("fg\n")
    assert await terminal.exit_code() == 1
    assert not alive(child)


async def test_a_suspended_job_can_be_ended_with_kill(terminal):
    await terminal.run(*shell("trap 'echo saved $$; exit' TERM"))
    child = await child_of(terminal)
    await terminal.type(CTRL_Z)
    await terminal.shows(r"(?s)Stopped.*prompt> ")
    await terminal.type("kill %1\n")
    await terminal.shows(f"saved {child}")


async def test_children_hear_of_a_new_window_size_and_of_ctrl_backslash(terminal):
    await terminal.run(
        *shell("ulimit -c 0; trap 'stty size' WINCH; trap 'echo $$ quit; exit' QUIT")
    )
    child = await child_of(terminal)
    terminal.resize(31, 101)
    await terminal.shows("31 101")
    await terminal.type(CTRL_BACKSLASH)
    await terminal.shows(f"{child} quit")
    assert await terminal.exit_code() == 128 + signal.SIGQUIT


async def test_a_background_job_that_may_not_write_waits_for_fg(terminal):
    await terminal.type("stty tostop; set -b\n")
    await terminal.run("sh", "-c", "echo up $$ >&2; sleep 0.5", after="&")
    await terminal.shows("Stopped")
    await terminal.type("fg\n")
    await child_of(terminal)
    assert await terminal.exit_code() == 0


async def test_a_job_that_its_own_write_stops_first_is_stopped_only_once(terminal, tmp_path):
    # The thread that writes gets time to stop the launcher, just before that would stop itself.
    (tmp_path / "sitecustomize.py").write_text("""
import signal, time

def set_and_linger(number, handler, real=signal.signal):
    previous = real(number, handler)
    if (number, handler) == (signal.SIGTTOU, signal.SIG_DFL):
        time.sleep(0.2)
    return previous

signal.signal = set_and_linger
""")
    await terminal.type("stty tostop; set -b\n")
    lingering = ["env", f"PYTHONPATH={tmp_path}"]
    await terminal.run("sh", "-c", "echo up $$ >&2; sleep 0.5", before=lingering, after="&")
    await terminal.shows("Stopped")
    await terminal.type("fg\n")
    await child_of(terminal)
    assert await terminal.exit_code() == 0


async def test_with_no_shell_to_resume_us_nothing_is_suspended(lab):
    command = shell("trap 'echo suspended' TSTP; trap 'echo running' WINCH")
    node = await lab.spawn(["env", "--default-signal", "setsid", *MODULE, "run", *command])
    await node.child()
    node.signal(signal.SIGTSTP)
    node.signal(signal.SIGWINCH)
    await node.says("running")
    node.signal(signal.SIGTERM)
    assert await node.exit_code() == 143
    assert "suspended" not in node.out


async def test_closing_the_terminal_ends_the_job(lab):
    async with open_terminal(lab) as terminal:
        await terminal.run("--max-restarts=3", *IDLE)
        child = await child_of(terminal)
        launcher = parent(parent(child))
    await eventually(lambda: not alive(child) and not alive(launcher))


async def test_opening_dev_tty_fails_at_once_but_the_terminal_has_other_names(terminal):
    await terminal.run("sh", "-c", 'cat /dev/tty; read -r word <"$(tty)"; echo got $word')
    await terminal.shows("No such device")
    await terminal.type("this\n")
    await terminal.shows("got this")
