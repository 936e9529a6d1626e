"""No signal kills the launcher with no word, whichever it is and however early it comes."""

import os
import signal
import sys
import tomllib

import pytest

from tests.commands.launcher.harness import IDLE, exit_codes, parent, python, shell
from tests.docs.pages import ROOT

pytestmark = pytest.mark.slow

ODD_SIGNALS = [signal.SIGUSR2, signal.SIGALRM, signal.SIGXCPU, signal.SIGABRT, signal.SIGRTMIN + 3]

# Python runs this file before anything of ours. It stops the process as trio is about to load.
STOP_IN_THE_IMPORTS = """
import os, signal, sys
def stop(event, args):
    if event == "import" and args[0] == "trio":
        print("importing", os.getpid(), flush=True)
        sys.stdin.readline()
sys.addaudithook(stop)
"""


async def start_slowly(lab, folder, *command):
    """Start a command, and return it with a file whose closing lets its imports go on."""
    (folder / "sitecustomize.py").write_text(STOP_IN_THE_IMPORTS)
    env = {"PYTHONPATH": os.pathsep.join([str(folder), *filter(None, sys.path)])}
    read_end, write_end = os.pipe()
    process = await lab.spawn(["env", "--default-signal", *command], env=env, stdin=read_end)
    os.close(read_end)
    await process.says("importing")
    return process, os.fdopen(write_end, "wb")


MODULE = [sys.executable, "-m", "trio_replica"]
ENTRY_POINT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"]
# What the installed `trio-replica` does.
SCRIPT = [
    sys.executable,
    "-c",
    "from {0} import {1}; {1}()".format(*ENTRY_POINT["trio-replica"].split(":")),
]


@pytest.mark.parametrize(
    ("mode", "number", "code"), [([], signal.SIGUSR2, 140), (["--serve"], signal.SIGTERM, 0)]
)
async def test_a_signal_during_our_imports_means_what_it_would_later(
    lab, tmp_path, mode, number, code
):
    process, gate = await start_slowly(lab, tmp_path, *SCRIPT, "run", *mode, *IDLE)
    with gate:
        process.signal(number)
    assert await process.exit_code() == code
    assert "up " not in process.out
    assert f"got {number.name} before" in process.err


async def test_ctrl_c_ends_our_imports_at_once_with_no_traceback(lab, tmp_path):
    process, gate = await start_slowly(lab, tmp_path, *SCRIPT, "run", *IDLE)
    with gate:
        process.signal(signal.SIGINT)
        assert await process.exit_code() == -signal.SIGINT
    assert process.err == ""


async def test_other_commands_get_their_signals_back(lab, tmp_path):
    process, gate = await start_slowly(lab, tmp_path, *SCRIPT, "status", lab.addr)
    with gate:
        process.signal(signal.SIGTERM)
    assert await process.exit_code() == -signal.SIGTERM


async def test_a_signal_ends_a_launcher_that_is_stuck_reading_its_options(lab, tmp_path):
    os.mkfifo(secret := tmp_path / "secret")
    node = await lab.run("--secret-file", secret, *IDLE)
    writer = await lab.spawn(["sh", "-c", 'exec 3>"$0"; echo opened; exec sleep 600', secret])
    await writer.says("opened")
    node.signal(signal.SIGTERM)
    assert await node.exit_code() == 143
    assert "got SIGTERM" in node.err


@pytest.mark.parametrize(("mode", "code"), [([], 143), (["--serve"], 0)])
async def test_other_signals_are_passed_on_and_the_job_goes_on(lab, mode, code):
    traps = [f"trap 'echo got {number:d}' {number:d}" for number in ODD_SIGNALS]
    node = await lab.run(*mode, *shell("; ".join(["ulimit -c 0", *traps])))
    guardian = parent(await node.child())
    for number in ODD_SIGNALS:
        os.kill(guardian, number)  # A scheduler may signal every process.
        node.signal(number)
        await node.says(f"got {number:d}\n")
    node.signal(signal.SIGTERM)
    assert await node.exit_code() == code
    assert "got SIGTERM" in node.err


async def test_a_server_that_dies_of_a_forwarded_signal_is_restarted(lab):
    node = await lab.run("--serve", "--max-restarts=1", *IDLE)
    await node.child()
    node.signal(signal.SIGUSR2)
    await node.child(2)
    assert "got SIGUSR2; passing it to any running children" in node.err


@pytest.mark.parametrize(
    ("options", "name", "child_gets", "code"),
    [
        ([], "QUIT", "QUIT", 131),
        (["--serve"], "QUIT", "TERM", 0),
        (["--signals-to-handle=SIGUSR2"], "USR2", "USR2", 140),
        (["--signals-to-handle=SIGUSR2", "--serve"], "USR2", "TERM", 0),
    ],
)
async def test_the_signals_to_handle_end_the_job(lab, options, name, child_gets, code):
    ending = "exit 0" if "--serve" in options else ":"  # A job's child is killed after the grace.
    command = shell(f"ulimit -c 0; trap 'echo got {child_gets}; {ending}' {child_gets}")
    node = await lab.run("--grace=1", *options, *command)
    await node.child()
    node.signal(getattr(signal, f"SIG{name}"))
    assert await node.exit_code() == code
    assert f"got {child_gets}\n" in node.out
    assert f"got SIG{name}" in node.err


async def test_an_ignored_signal_stays_ignored_by_us_and_by_the_children(lab):
    node = await lab.spawn(["env", "--ignore-signal=USR2", *MODULE, "run", *IDLE])
    os.kill(await node.child(), signal.SIGUSR2)
    node.signal(signal.SIGUSR2)
    node.signal(signal.SIGTERM)
    assert await node.exit_code() == 143
    assert "SIGUSR2" not in node.err


async def test_a_fault_in_the_launcher_is_named(lab):
    node = await lab.spawn(["prlimit", "--core=0", *MODULE, "run", *IDLE])
    await node.child()
    node.signal(signal.SIGSEGV)
    await node.says("Segmentation fault")


@pytest.mark.parametrize("wrapper", [[], ["sh", "-c", 'trap : USR2; "$@"; exit', "sh"]])
async def test_a_signal_to_save_spares_helpers_that_would_die_of_it(lab, wrapper):
    script = python("""
import os, signal, subprocess as sp, time
loader = sp.Popen(["cat"], stdin=sp.PIPE, stdout=sp.PIPE, text=True)
def save(*_):
    time.sleep(0.2)
    print("saved", loader.communicate("the last batch")[0])
signal.signal(signal.SIGUSR2, save)
sp.run(["sh", "-c", "trap 'echo prepared' USR2; echo up $$; while :; do sleep .2 & wait; done"])
""")
    node = await lab.run(*wrapper, *script)
    await node.child()
    node.signal(signal.SIGUSR2)
    assert await node.says("saved.*\n") == "saved the last batch\n"
    await node.says("prepared\n")


async def test_a_long_save_has_the_time_that_torchrun_would_give_it(lab):
    saver = shell("trap 'sleep 13; echo saved; exit' TERM")
    variable = "TORCH_ELASTIC_SHUTDOWN_TIMEOUT"
    nodes = [await lab.run(*saver, env=env) for env in ({}, {variable: "60"}, {variable: "1"})]
    for node in nodes:
        await node.child()
        node.signal(signal.SIGTERM)
    assert await exit_codes(nodes) == [143] * 3
    assert ["saved" in node.out for node in nodes] == [True, True, False]
    assert "after --grace 1;" in nodes[2].err
