"""`--warm`: a warm child is like a cold one, or else the launcher steps aside and says why."""

import json
import os
import re
import shutil
import signal
import sys
from pathlib import Path

import pytest
import trio

from tests.launcher.harness import alive, eventually, exit_codes
from tests.launcher.terminal import open_terminal
from trio_replica_commands.launcher.warm.standby import Standby

pytestmark = pytest.mark.slow

# It lacks our package, if we run in a virtual environment. The variable is for trying others.
PYTHON = os.environ.get("OTHER_PYTHON") or os.path.realpath(sys.executable)
READY = "the next start is warm"
HEAVY = """
import random, sys, threading, time
print("heavy says hello", file=sys.stderr)
generator = random.Random()
threading.Thread(target=time.sleep, args=(600,), name="helper", daemon=True).start()
"""
# It says what was there before it imported anything, and what `odd` saw.
SCRIPT = """
import os, sys, time
print("had", [name for name in ("heavy", "odd", "mine") if name in sys.modules])
{before}
import odd, heavy
print("saw", getattr(odd, "saw", None))
print("up", os.getpid())
time.sleep(600)
"""


class Project:
    def __init__(self, lab, folder):
        self._lab, self.folder = lab, folder
        self.environ = {"PYTHONPATH": str(folder / "site-packages"), "PYTHON_EXEC": PYTHON}
        self.install("heavy", HEAVY)
        self.install("odd", "")
        self.write("train.py", SCRIPT.format(before=""))

    def write(self, name, text):
        (path := self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)

    def install(self, name, text):
        self.write(f"site-packages/{name}.py", text)

    async def run(self, *arguments, warm=("--warm", "--max-restarts=3")):
        return await self._lab.run(*warm, *arguments, env=self.environ, cwd=self.folder)


@pytest.fixture
def project(lab, tmp_path):
    return Project(lab, tmp_path)


async def restart(node, times=1, *, when=READY):
    """Return what the next child had, and what `odd` saw in it."""
    pid = await node.child(times)
    await node.says(when, times if when == READY else 1)
    os.kill(pid, signal.SIGKILL)
    await node.child(times + 1)
    return await node.says(r"had (.*)\n", times + 1), await node.says(r"saw (.*)\n", times + 1)


@pytest.mark.parametrize(
    "command", [["portrait.py"], ["-m", "portrait"], [PYTHON, "-W", "ignore", "portrait.py"]]
)
async def test_a_warm_child_is_like_a_cold_one(project, command):
    shutil.copy(Path(__file__).with_name("self_portrait.py"), project.folder / "portrait.py")
    node = await project.run("--no-restart-on=7", *command, "{master_port}", "café")
    pids = [await node.child()]
    await node.says(READY)
    os.kill(pids[0], signal.SIGKILL)
    pids.append(await node.child(2))
    await node.says(READY, 2)
    os.kill(pids[1], signal.SIGUSR1)
    assert await node.exit_code() == 7

    cold, warm = map(json.loads, re.findall(r"portrait (.*)", node.out))
    assert (cold["was warm"], warm["was warm"]) == (False, True)
    assert warm["same"] == cold["same"]
    assert "helper" in warm["same"]["threads"] and warm["same"]["spawn"] == [4, 9]
    assert all(a != b for a, b in zip(cold["random"], warm["random"], strict=True))
    before, after = cold["environ"], warm["environ"]
    assert after.keys() == before.keys()
    assert {name for name in after if after[name] != before[name]} | {"MASTER_PORT"} <= {
        "MASTER_PORT",
        "TORCHELASTIC_ERROR_FILE",
        "TORCHELASTIC_RESTART_COUNT",
        *(f"TRIO_REPLICA_{name}" for name in ("ADDR", "NAME", "PROGRESS_FILE", "STACKS_FILE")),
    }
    assert after["TORCHELASTIC_RESTART_COUNT"] == "1"
    assert warm["arguments"] == [warm["inherited"], "café"] == [after["MASTER_PORT"], "café"]
    assert f"pid {pids[1]}) exited with code 7" in node.last_words()
    assert not alive(warm["daemon"])
    # Once for each attempt, and once for each attempt's spawned worker.
    assert len(re.findall(r"(?m)^heavy says hello", node.err)) == 4
    assert "starting cold" not in node.err and "leaves out" not in node.err


async def test_a_warm_childs_traceback_and_stack_are_its_own(project):
    node = await project.run("--health-addr=127.0.0.1:0", "--no-restart-on=130", "train.py")
    assert await restart(node) == ("['heavy', 'odd']", "None")
    assert (await node.get("/stacks"))[1] == (
        f"RANK 0: <module>, train.py:8\n    {project.folder}/train.py:8 in <module>\n"
    )
    os.kill(await node.child(2), signal.SIGINT)
    assert await node.exit_code() == 130
    assert node.last_words().count("File ") == 1


async def test_on_a_terminal_it_has_the_terminal(lab, project):
    project.write("train.py", SCRIPT.format(before="print('tty', sys.stdout.isatty())"))
    setting = ["env", "-C", str(project.folder), f"PYTHONPATH={project.environ['PYTHONPATH']}"]
    async with open_terminal(lab) as terminal:
        await terminal.run("--warm", "--max-restarts=1", PYTHON, "train.py", before=setting)
        await terminal.shows(READY)
        os.kill(int(re.search(r"up (\d+)", terminal.screen)[1]), signal.SIGKILL)
        await terminal.shows(r"had \['heavy', 'odd'\]\s+tty True")


async def test_lazy_imports_are_learnt_and_the_users_own_code_is_read_afresh(project):
    project.install("odd", "def optimizer():\n    import lazy")
    project.install("lazy", "")
    project.install("unused", "raise SystemExit")
    project.write("mine.py", "import odd, importlib.util; odd.optimizer(); odd.saw = 'old'")
    project.write(
        "train.py", SCRIPT.format(before="import mine; mine.importlib.util.find_spec('unused')")
    )
    node = await project.run("train.py")
    await node.says(f"{READY}: odd, lazy, heavy imported, in \\d+ MiB")
    project.write("mine.py", "import odd; import importlib.util; odd.saw = 'newer'")
    assert await restart(node) == ("['heavy', 'odd']", "newer")
    assert "leaves out" not in node.err


FAKE_TORCH = "import sys, types; sys.modules['torch.cuda'] = c = types.ModuleType('c')"


@pytest.mark.parametrize(
    ("odd", "before", "why", "saw"),
    [
        pytest.param(
            "import os; saw = os.getenv('TORCHELASTIC_RESTART_COUNT')",
            "",
            "it reads TORCHELASTIC_RESTART_COUNT as it is imported",
            "1",
            id="a variable of the attempt",
        ),
        pytest.param(
            "import os; copy = os.environ.copy(); saw = copy.get('TORCHELASTIC_RESTART_COUNT')",
            "",
            "it keeps a copy of the environment",
            "1",
            id="all the variables",
        ),
        pytest.param(
            "import os; saw = os.getenv('MODE')",
            "os.environ.update(MODE='try ' + os.getenv('TORCHELASTIC_RESTART_COUNT'))",
            "the script sets MODE before importing it",
            "try 1",
            id="a variable of the script",
        ),
        pytest.param(
            "import _ssl, _hashlib",  # These load OpenSSL, which reads that variable in C.
            "os.environ.update(OPENSSL_CONF=os.devnull)",
            "the script sets OPENSSL_CONF before importing it",
            "None",
            id="a variable that C reads",
        ),
        pytest.param(
            f"{FAKE_TORCH}; c.is_initialized = lambda: True",
            "",
            "initialises CUDA",
            "None",
            id="CUDA",
        ),
        pytest.param(
            "import mine; saw = 1", "", "mine.py, which must be read afresh", "1", id="mine"
        ),
        pytest.param(
            "import __main__; saw = __main__.time.__name__",
            "",
            "importing it raised AttributeError",
            "time",
            id="an exception",
        ),
        pytest.param(
            "import os, __main__; hasattr(__main__, 'time') or os.abort()",
            "",
            "has died",
            "None",
            id="a crash",
        ),
    ],
)
async def test_a_package_that_is_not_safe_is_left_out(project, odd, before, why, saw):
    project.install("odd", odd)
    project.write("mine.py", "")
    project.write("train.py", SCRIPT.format(before=before))
    node = await project.run("train.py")
    assert await restart(node) == ("['heavy']", saw)
    await node.says(READY, 2)
    assert len(re.findall(f"--warm leaves out odd: .*{why}", node.err)) == 1


@pytest.mark.parametrize(
    ("file", "text", "why", "saw"),
    [
        ("site-packages/odd.py", "saw = 'upgraded'", "odd.py has changed", "upgraded"),
        ("odd.py", "saw = 'mine'", "odd.py has the name of a module", "mine"),
        ("train.py", SCRIPT.format(before="os.environ['MODE'] = 'b'"), "sets MODE", "b"),
    ],
    ids=["an upgrade", "a file of the same name", "an edit"],
)
async def test_a_change_at_the_last_moment_makes_the_start_cold(project, file, text, why, saw):
    project.install("odd", "import os; saw = os.getenv('MODE')")
    node = await project.run("train.py")
    await node.says(READY)
    project.write(file, text)
    assert await restart(node) == ("[]", saw)
    await node.says(why)


@pytest.mark.parametrize(
    ("number", "why"), [(signal.SIGKILL, "has died"), (signal.SIGSTOP, "does not answer")]
)
async def test_a_standby_that_is_lost_costs_only_the_warmth(project, number, why):
    project.install("odd", "import os; open('pids', 'a').write(f'{os.getpid()} ')")
    node = await project.run("train.py")
    await node.says(READY)
    standby = int((project.folder / "pids").read_text().split()[1])
    assert os.sched_getscheduler(standby) == os.SCHED_BATCH
    os.kill(standby, number)
    assert await restart(node) == ("[]", "None")
    assert why in node.err and not alive(standby)
    assert await restart(node, 2) == ("['heavy', 'odd']", "None")


# In a standby, the first import of this takes until the file `go` is there.
SLOW_IN_A_STANDBY = """
import __main__, os, time
if not hasattr(__main__, "time") and not os.path.exists("pid"):
    open("new", "w").write(str(os.getpid())); os.rename("new", "pid")
    while not os.path.exists("go"): time.sleep(0.01)
"""


async def test_a_kill_from_outside_is_not_blamed_on_the_package_under_way(project):
    project.install("odd", SLOW_IN_A_STANDBY)
    node = await project.run("train.py")
    await eventually((project.folder / "pid").exists)
    os.kill(int((project.folder / "pid").read_text()), signal.SIGKILL)
    assert await restart(node, when="starting cold: .* has died") == ("[]", "None")
    await node.says(f"{READY}: odd, heavy")
    assert "leaves out" not in node.err


async def test_a_standby_that_exits_as_its_turn_comes_is_not_waited_for(autojump_clock):
    ours, theirs = trio.socket.socketpair()
    with ours, theirs:
        standby = Standby(None, ours)

        async def follow():
            assert [news async for news in standby.news()] == []

        async with trio.open_nursery() as nursery:
            nursery.start_soon(follow)
            theirs.shutdown(trio.socket.SHUT_WR)
            assert not await standby.give_its_turn(["python"], {}, None, None)
    assert trio.current_time() == 0


@pytest.mark.parametrize(
    ("before", "why", "saw"),
    [
        ("os.environ.update(MODE='b')", "the script sets MODE", "b"),
        ("sys.path.insert(0, os.path.abspath('vendor'))", "the script puts .*vendor", "vendored"),
    ],
)
async def test_a_script_that_prepares_for_a_preloaded_import_is_warned(project, before, why, saw):
    project.install("odd", "import os; saw = os.getenv('MODE')")
    project.write("vendor/odd.py", "saw = 'vendored'")
    project.write("train.py", SCRIPT.format(before=before))
    node = await project.run("--preload=odd", "train.py")
    await node.says(f"odd was imported ahead of time, but {why}")
    await node.says(f"leaves out odd: {why}")
    assert await restart(node, when=f"{READY}: heavy") == ("['heavy']", saw)


@pytest.mark.parametrize("command", [["train.py"], ["-m", "train"]])
async def test_a_plain_assignment_is_found_before_the_first_start(project, command):
    project.install("odd", "import os; saw = os.getenv('MODE')")
    project.write("train.py", SCRIPT.format(before="os.environ['MODE'] = 'b'"))
    node = await project.run("--preload=odd", *command)
    assert await node.says(r"saw (.*)\n") == "b"


async def test_the_users_own_sitecustomize_never_runs_in_a_standby(project):
    project.write("own/sitecustomize.py", "")
    project.environ["PYTHONPATH"] += f":{project.folder / 'own'}"
    node = await project.run("train.py")
    assert await restart(node, when="a sitecustomize of your own") == ("[]", "None")


async def test_no_standby_outlives_a_launcher_that_is_killed(project):
    project.install("odd", "import os; open('pids', 'a').write(f'{os.getpid()} ')")
    node = await project.run("--nproc-per-node=2", "train.py")
    await node.says(READY)
    pids = list(map(int, (project.folder / "pids").read_text().split()))
    assert len(pids) == 4 and all(map(alive, pids))
    await node.kill()
    await eventually(lambda: not any(map(alive, pids)))


async def test_a_package_that_is_the_whole_program_is_never_run_early(project):
    project.install("odd", "import heavy, os, time; print('up', os.getpid()); time.sleep(600)")
    project.write("train.py", "import heavy, odd")
    node = await project.run("train.py")
    await node.says(f"{READY}: heavy imported")
    os.kill(await node.child(), signal.SIGKILL)
    await node.child(2)
    await node.says(f"{READY}: heavy imported", 2)


@pytest.mark.parametrize(
    ("command", "why"),
    [
        (["sh", "-c", "echo ran"], "sh is not Python"),
        ([PYTHON, "-X", "dev", "-uI", "-c", "print('ran')"], "-uI keeps our hook out"),
        (["./python", "-c", "print('ran')"], "does not run our hook"),
    ],
    ids=["a shell", "isolated", "a wrapper"],
)
async def test_a_command_that_would_not_wait_is_never_started_early(project, command, why):
    project.write("python", f'#!/bin/sh\nPYTHONPATH= exec {PYTHON} "$@"')
    (project.folder / "python").chmod(0o755)
    node = await project.run("--preload=heavy", *command)
    assert await node.exit_code() == 0
    assert node.out == "ran\n" and node.err.count(why) == 1


@pytest.mark.parametrize("options", [[], ["--tee=3"], ["--hang-timeout=600", "--no-stacks"]])
async def test_preload_warms_the_very_first_start(project, options):
    code = "import sys; print(sorted({'heavy', 'odd'} & {*sys.modules}))"
    node = await project.run(*options, PYTHON, "-c", code, warm=["--preload=heavy, odd"])
    assert await node.exit_code() == 0
    assert "['heavy', 'odd']" in node.out


async def test_a_module_that_is_missing_or_misspelt_is_named(project):
    missing = await project.run(PYTHON, "-c", "print('ran')", warm=["--preload=tensorflux"])
    misspelt = await project.run("true", warm=["--preload=scikit-learn"])
    assert await exit_codes([missing, misspelt]) == [0, 2]
    assert missing.out == "ran\n" and "No module named 'tensorflux'" in missing.err
    assert "as `import` does" in misspelt.err


async def test_a_spare_is_warm_and_has_the_rank_that_it_takes(lab, project):
    project.install("odd", "import os; saw = os.getenv('RANK')")
    options = ["--addr", lab.addr, "--nnodes=2", "--preload=odd", "--preload=heavy", "train.py"]
    await project.run("--rank=0", *options)
    await (worker := await project.run("--rank=1", *options)).child()
    spare = await project.run("--rank=auto", *options)
    await spare.says("standing by as a spare")
    await spare.says(READY)
    await worker.kill()
    await spare.child()
    assert spare.out.startswith("had ['heavy']\nsaw 1\n")
