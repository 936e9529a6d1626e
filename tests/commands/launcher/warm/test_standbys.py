"""`--warm`: a warm child is like a cold one, or else the launcher steps aside and says why.

The children run in a virtual environment of the test's own, in which `numpy`, `pandas` and `torch`
are a few lines each. Those names are on the list of what may be imported early, and `odd` is not.
"""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import msgspec
import pytest
import trio

from tests.commands.launcher.harness import alive, eventually, exit_codes
from tests.commands.launcher.terminal import open_terminal
from trio_replica_commands.launcher.warm.standbys import Standby

pytestmark = pytest.mark.slow

PYTHON = os.environ.get("OTHER_PYTHON") or sys.executable  # The variable is for trying others.
READY = "the next start is warm"
BOTH, NUMPY, NEITHER = "['numpy', 'pandas']", "['numpy']", "[]"
FAKE_NUMPY = """
import random, sys, threading, time
print("numpy says hello", file=sys.stderr)
generator = random.Random()
threading.Thread(target=time.sleep, args=(600,), name="helper", daemon=True).start()
def add(): return "real"
"""
# It says what was there before it imported anything, and what `pandas` saw.
SCRIPT = """
import os, sys, time
print("had", [name for name in ("numpy", "pandas", "odd") if name in sys.modules])
import numpy
{before}
import pandas
print("saw", getattr(pandas, "saw", None))
print("up", os.getpid())
time.sleep(600)
"""
READS_MODE = "import os; saw = os.getenv('MODE')"
TRIES_EXTRA = "try:\n    from extra import saw\nexcept ImportError:\n    saw = 'no extra'"


class Project:
    def __init__(self, lab, folder):
        self._lab, self.folder = lab, folder
        subprocess.run([PYTHON, "-m", "venv", "--without-pip", folder / "venv"], check=True)
        self.python = str(folder / "venv/bin/python")
        [self.site] = folder.glob("venv/lib/*/site-packages")
        (folder / "tmp").mkdir()
        self.environ = {
            "PYTHON_EXEC": self.python,
            "PYTHONPATH": str(folder / "path"),
            "TMPDIR": str(folder / "tmp"),
        }
        self.install("numpy", FAKE_NUMPY)
        self.install("pandas", "")
        self.script()

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)

    def install(self, name, text):
        self.write(self.site / f"{name}.py", text)

    def script(self, before=""):
        self.write("train.py", SCRIPT.format(before=before))

    async def run(self, *arguments, warm=("--warm", "--max-restarts=3")):
        return await self._lab.run(*warm, *arguments, env=self.environ, cwd=self.folder)


@pytest.fixture
def project(lab, tmp_path):
    return Project(lab, tmp_path)


async def restart(node, attempt=1, *, when=f"{READY}: numpy, pandas", count=1):
    """Kill a child once the launcher has said `when`. Return what the next had, and what it saw."""
    pid = await node.child(attempt)
    await node.says(when, count)
    os.kill(pid, signal.SIGKILL)
    await node.child(attempt + 1)
    return re.findall(r"had (.*)\n", node.out)[-1], re.findall(r"saw (.*)\n", node.out)[-1]


# A warm child is an ordinary one


@pytest.mark.parametrize(
    "command",
    [["portrait.py"], ["-m", "portrait"], ["venv/bin/python", "-W", "ignore", "portrait.py"]],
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
        *(f"TRIO_REPLICA_{name}" for name in ("ADDR", "NAME", "PROGRESS_FILE", "EVIDENCE_FOLDER")),
    }
    assert after["TORCHELASTIC_RESTART_COUNT"] == "1"
    assert warm["arguments"] == [warm["inherited"], "café"] == [after["MASTER_PORT"], "café"]
    assert f"pid {pids[1]}) exited with code 7" in node.last_words()
    assert not alive(warm["daemon"])
    # Once for each attempt, and once for each attempt's spawned worker.
    assert len(re.findall(r"(?m)^numpy says hello", node.err)) == 4
    assert "starting cold" not in node.err and "leaves out" not in node.err


async def test_a_warm_childs_traceback_and_stack_are_its_own(project):
    node = await project.run("--health-addr=127.0.0.1:0", "--no-restart-on=130", "train.py")
    assert await restart(node) == (BOTH, "None")
    assert (await node.get("/stacks"))[1] == (
        f"RANK 0: <module>, train.py:9\n    {project.folder}/train.py:9 in <module>\n"
    )
    os.kill(await node.child(2), signal.SIGINT)
    assert await node.exit_code() == 130
    assert node.last_words().count("File ") == 1


async def test_on_a_terminal_it_has_the_terminal(lab, project):
    project.script("print('tty', sys.stdout.isatty())")
    setting = ["env", "-C", str(project.folder)]
    async with open_terminal(lab) as terminal:
        await terminal.run("--warm", "--max-restarts=1", project.python, "train.py", before=setting)
        await terminal.shows(f"{READY}: numpy, pandas")
        os.kill(int(re.search(r"up (\d+)", terminal.screen)[1]), signal.SIGKILL)
        await terminal.shows(r"had \['numpy', 'pandas'\][^[]+tty True")


# What is imported early


async def test_only_listed_modules_that_the_job_used_are_imported_early(project):
    project.install("odd", "def optimizer():\n    import datasets")
    project.install("datasets", "")
    project.install("transformers", "raise SystemExit")
    project.script("import odd, importlib.util as u; odd.optimizer(); u.find_spec('transformers')")
    node = await project.run("train.py")
    ready = f"{READY}: numpy, datasets, pandas imported, in \\d+ MiB"
    assert await restart(node, when=ready) == (BOTH, "None")
    assert await restart(node, 2, when=ready, count=2) == (BOTH, "None")
    assert "leaves out" not in node.err and "starting cold" not in node.err


async def test_a_listed_module_is_found_under_a_package_that_is_the_whole_program(project):
    project.install("odd", "import numpy, os, time; print('up', os.getpid()); time.sleep(600)")
    project.write("train.py", "import odd")
    node = await project.run("train.py")
    await node.says(f"{READY}: numpy imported")
    os.kill(await node.child(), signal.SIGKILL)
    await node.child(2)
    await node.says(f"{READY}: numpy imported", 2)


async def test_a_module_of_the_users_with_a_listed_name_is_read_afresh(project):
    project.write("pandas.py", "saw = 'old'")
    node = await project.run("train.py")
    await node.says(READY)
    project.write("pandas.py", "saw = 'newer'")
    assert await restart(node, when=READY) == (NUMPY, "newer")


async def test_what_the_job_writes_and_harmless_preparations_leave_it_warm(project):
    project.script(
        "import builtins, random; random.seed(0); os.environ['UNREAD'] = '1'\n"
        "builtins.input = lambda: None; sys.path.append('nowhere'); os.chdir('tmp')"
    )
    node = await project.run("train.py")
    await node.says(READY)
    for name in "out/checkpoint-1/model.pt", "checkpoint.pt", "path/log.txt", "__pycache__/a.pyc":
        project.write(name, "")
    assert await restart(node) == (BOTH, "None")
    assert "cold" not in node.err


@pytest.mark.parametrize("patcher", ["odd", "datasets"], ids=["unlisted", "listed"])
async def test_an_import_that_is_deleted_from_the_script_patches_nothing(project, patcher):
    project.install(patcher, "import pandas; pandas.saw = 'patched'")
    project.script(f"import {patcher}")
    node = await project.run("train.py")
    assert await node.says(r"saw (.*)\n") == "patched"
    await node.says(f"{READY}: numpy, pandas")
    project.script()
    assert await restart(node) == (NEITHER, "None")
    await node.says("starting cold: .*train.py has changed")
    # The next standby learns from the edited script alone.
    ready_again = f"(?s)starting cold.*{READY}: numpy, pandas imported"
    assert await restart(node, 2, when=ready_again) == (BOTH, "None")


# A change on disk


@pytest.mark.parametrize(
    ("file", "text", "why", "saw"),
    [
        ("{site}/pandas.py", "saw = 'upgraded'", "pandas.py has changed", "upgraded"),
        ("{site}/extra.py", "saw = 'extra'", "installed packages have changed", "extra"),
        ("{site}/extra.pth", "{folder}/moved", "installed packages have changed", "moved"),
        ("{site}/other-1.dist-info/RECORD", "", "installed packages have changed", "no extra"),
        ("path/pandas.py", "saw = 'hiding'", "pandas would now find .*path/pandas.py", "hiding"),
        ("path/extra.py", "saw = 'extra'", "extra would now find .*path/extra.py", "extra"),
        ("pandas.py", "saw = 'mine'", "pandas would now find", "mine"),
        ("vendor/pandas.py", "saw = 'vendored'", "pandas is .*vendor/pandas.py", "vendored"),
        ("mine.py", "import pandas; pandas.saw = 'edited'", "mine.py has changed", "edited"),
    ],
    ids=[
        "an upgrade",
        "an optional dependency",
        "an editable install that moves",
        "any other package",
        "a file on PYTHONPATH that hides a module",
        "an optional dependency on PYTHONPATH",
        "a file beside the script",
        "a file on the script's own path",
        "a module of the user's",
    ],
)
async def test_a_change_on_disk_makes_the_start_cold(project, file, text, why, saw):
    project.install("pandas", TRIES_EXTRA)
    project.write(project.site / "extra.pth", str(project.folder / "editable"))
    for name in "editable/unused.py", "vendor/unused.py", "path/unused.py", "mine.py":
        project.write(name, "")
    project.write("moved/extra.py", "saw = 'moved'")
    project.script("sys.path.insert(0, os.path.abspath('vendor')); import mine")
    node = await project.run("train.py")
    await node.says(f"{READY}: numpy, pandas")
    project.write(file.format(site=project.site), text.format(folder=project.folder))
    assert await restart(node) == (NEITHER, saw)
    await node.says(why)
    assert len(re.findall("starting cold|leaves out", node.err)) == 1


# What the script does before an import

# What `pandas` does as it is imported, what the script does first, the reason, and a cold result.
PREPARATIONS = {
    "a variable": (READS_MODE, "os.environ.update(MODE='b')", "the script sets MODE", "b"),
    "a variable that C reads": (
        "import _ssl, _hashlib",  # These load OpenSSL, which reads that variable.
        "os.putenv('OPENSSL_CONF', os.devnull)",
        "the script sets OPENSSL_CONF",
        "None",
    ),
    "a variable that a loop finds": (
        "from tqdm import saw",
        "os.environ.update(TQDM_DELAY='1')",
        "the script sets TQDM_DELAY",
        "['1']",
    ),
    "a seed that the import draws from": (
        "import random; random.random()",
        "import random; random.seed(0); import pandas; pandas.saw = round(random.random(), 3)",
        "importing it uses random's generator",
        "0.758",
    ),
    "a seed that the import replaces": (
        "import random; random.seed(0)",
        "import random; random.seed(1); import pandas; pandas.saw = round(random.random(), 3)",
        "importing it uses random's generator",
        "0.844",
    ),
    "a patch": (
        "from numpy import add; saw = add()",
        "numpy.add = lambda: 'patched'",
        "the script replaces numpy.add",
        "patched",
    ),
    "a patch by another package": (
        "from numpy import add; saw = add()",
        "import patcher",
        "the script replaces numpy.add",
        "patched",
    ),
    "a module that is blocked": (
        "try:\n    from tqdm import saw\nexcept ImportError:\n    saw = 'blocked'",
        "sys.modules['tqdm'] = None",
        "the script replaces the module tqdm",
        "blocked",
    ),
    "the path": (
        TRIES_EXTRA,
        "sys.path.append('vendor')",
        "the script changes sys.path, so that extra is .*vendor",
        "vendored",
    ),
}


def prepare(project, pandas, before):
    project.install("pandas", pandas)
    project.install("tqdm", "import os; saw = [v for k, v in os.environ.items() if 'TQDM_' in k]")
    project.install("reader", READS_MODE)
    project.install("patcher", "import numpy; numpy.add = lambda: 'patched'")
    project.write("vendor/extra.py", "saw = 'vendored'")
    project.write("mine.py", "")
    project.script(before)


UNSAFE = {
    **PREPARATIONS,
    "a patch of the standard library": (
        "from time import asctime; saw = asctime()",
        "time.asctime = lambda: 'patched'",
        "the script replaces time.asctime",
        "patched",
    ),
    "a variable that is set for one import": (
        "from reader import saw",
        "os.environ['MODE'] = 'b'; import reader; del os.environ['MODE']",
        "the script sets MODE",
        "b",
    ),
    "a path that is set for one import": (
        TRIES_EXTRA,
        "sys.path.append('vendor'); import extra; sys.path.pop()",
        "the script replaces the module extra",
        "vendored",
    ),
    "a variable of the attempt": (
        "import os; saw = os.getenv('TORCHELASTIC_RESTART_COUNT')",
        "",
        "it reads TORCHELASTIC_RESTART_COUNT as it is imported",
        "1",
    ),
    "all the variables": (
        "import os; saw = os.environ.copy().get('TORCHELASTIC_RESTART_COUNT')",
        "",
        "pandas reads the whole environment",
        "1",
    ),
    "the user's code": ("import mine; saw = 1", "", "it imports .*mine.py, which must be", "1"),
    "an exception": (
        "import __main__; saw = __main__.time.__name__",
        "",
        "importing it raised AttributeError",
        "time",
    ),
}


@pytest.mark.parametrize(("pandas", "before", "why", "saw"), UNSAFE.values(), ids=UNSAFE)
async def test_an_import_that_could_differ_is_left_to_the_script(project, pandas, before, why, saw):
    prepare(project, pandas, before)
    node = await project.run("train.py")
    ready_without_it = f"(?s)leaves out pandas.*{READY}: numpy imported"
    assert await restart(node, when=ready_without_it) == (NUMPY, saw)
    await node.says(f"(?s)restart 1.*{READY}: numpy imported")
    assert len(re.findall(f"--warm leaves out pandas: {why}", node.err)) == 1
    assert "ahead of time" not in node.err


@pytest.mark.parametrize(
    ("pandas", "before", "why", "saw"), PREPARATIONS.values(), ids=PREPARATIONS
)
async def test_a_script_that_prepares_for_a_preloaded_import_starts_again(
    project, pandas, before, why, saw
):
    prepare(project, pandas, before)
    node = await project.run("train.py", warm=["--preload=numpy,pandas"])
    await node.child()
    assert re.findall(r"(?:had|saw) (.*)\n", node.out) == [BOTH, NEITHER, saw]
    await node.says(
        f"starting the script again, cold: pandas was imported ahead of time, but {why}"
    )


async def test_a_warm_child_that_takes_another_course_and_has_peers_fails_its_attempt(project):
    project.install("pandas", READS_MODE)
    project.script(
        "import socket; peer = socket.socket()\n"
        "if os.environ['TORCHELASTIC_RESTART_COUNT'] != '0': os.environ['MODE'] = 'resuming'"
    )
    node = await project.run("train.py")
    had, saw = await restart(node)
    assert "pandas" not in had and saw == "resuming"
    assert re.findall(r"saw (.*)\n", node.out) == ["None", "resuming"]
    assert "failing this attempt: pandas was imported ahead of time" in node.err
    assert "restart 2 of 3" in node.err and "restart 3" not in node.err


# What the script does around an import, and must find the same warm as cold: the code of
# `pandas`, what the script does first, and what it then prints.
EFFECTS = {
    "a variable that the import sets": (
        "import os; os.environ.setdefault('CACHE', 'default')",
        "early = os.getenv('CACHE')",
        "early, os.getenv('CACHE')",
        "None default",
    ),
    "a filter of warnings": (
        "import warnings; warnings.simplefilter('ignore', BytesWarning)",
        "import warnings; warnings.simplefilter('error')",
        "warnings.warn('harmless', BytesWarning)",
        "None",
    ),
    "a logger": (
        "import logging; log = logging.getLogger('pandas'); log.setLevel(logging.ERROR)",
        "import logging.config; logging.config.dictConfig({'version': 1})\n"
        "logging.getLogger('pandas').setLevel(logging.INFO)",
        "pandas.log.disabled, pandas.log.level",
        "False 40",
    ),
}


@pytest.mark.parametrize(("pandas", "before", "shown", "saw"), EFFECTS.values(), ids=EFFECTS)
async def test_an_imports_effects_come_when_the_script_reaches_it(
    project, pandas, before, shown, saw
):
    project.install("pandas", pandas)
    script = SCRIPT.format(before=before).replace('getattr(pandas, "saw", None)', shown)
    project.write("train.py", script)
    node = await project.run("train.py")
    assert await restart(node) == (BOTH, saw)
    assert re.findall(r"saw (.*)\n", node.out) == [saw, saw]


@pytest.mark.skipif(sys.platform != "linux", reason="it pins a process")
async def test_a_library_is_not_loaded_before_the_script_has_chosen_its_cpus(project):
    if len(os.sched_getaffinity(0)) < 2:
        pytest.skip("there is no choice of CPUs")
    shutil.copy(msgspec._core.__file__, project.site / "threads.so")
    library = f"ctypes.CDLL({str(project.site / 'threads.so')!r})"
    project.install("pandas", f"import ctypes, os; {library}; saw = len(os.sched_getaffinity(0))")
    project.script("os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])")
    node = await project.run("train.py")
    ready_without_it = f"(?s)leaves out pandas: the script chooses its CPUs.*{READY}: numpy imp"
    assert await restart(node, when=ready_without_it) == (NUMPY, "1")


# The script prepares nothing wrongly in these, so no restart may be lost to a false alarm.
HARMLESS = {
    "a change after a submodule was reached as an attribute": (
        "import torch; torch._dynamo.saw; os.environ['MODE'] = 'b'; import torch._dynamo"
    ),
    "a patch of a package that a later import does not use": (
        "import torch._dynamo\nif resuming: torch.add = lambda: 'patched'"
    ),
    "a change that matters only to an import that is not repeated": (
        "if not resuming: import datasets\nos.environ['OFFLINE'] = '1'; import torch._dynamo"
    ),
}


@pytest.mark.parametrize("before", HARMLESS.values(), ids=HARMLESS)
async def test_a_warm_child_with_peers_raises_no_false_alarm(project, before):
    lazy = "def __getattr__(name):\n    if name != '_dynamo': raise AttributeError(name)\n"
    lazy += "    return __import__('importlib').import_module('torch._dynamo')\ndef add(): pass"
    project.install("torch/__init__", lazy)
    project.install("torch/_dynamo", READS_MODE)
    project.install("datasets", "import os; os.getenv('OFFLINE')")
    project.script(
        "import socket; peer = socket.socket()\n"
        f"resuming = os.environ['TORCHELASTIC_RESTART_COUNT'] != '0'\n{before}"
    )
    node = await project.run("train.py")
    assert await restart(node, when=f"{READY}: .*torch._dynamo, pandas") == (BOTH, "None")
    assert "ahead of time" not in node.err and "restart 2" not in node.err


async def test_a_submodule_or_a_dependent_import_is_checked_too(project):
    project.install("numpy", READS_MODE)
    project.install("odd/__init__", "from numpy import saw; from . import part")
    project.install("odd/part", "from numpy import saw")
    code = "import os; os.environ['MODE'] = 'b'; from odd.part import saw; print('saw', saw)"
    node = await project.run(project.python, "-c", code, warm=["--preload=numpy,odd"])
    assert await node.exit_code() == 0
    assert node.out == "saw b\n"


async def test_a_change_after_an_import_by_way_of_another_package_is_no_alarm(project):
    project.install("numpy", READS_MODE)
    project.install("odd", "import numpy")
    project.install("pandas", "import odd")
    script = SCRIPT.replace("import numpy", "import odd").format(before="os.environ['MODE'] = 'b'")
    project.write("train.py", script)
    node = await project.run("train.py")
    assert await restart(node) == ("['numpy', 'pandas', 'odd']", "None")


async def test_the_value_of_a_variable_that_the_script_sets_is_written_nowhere(project):
    project.script("os.environ['HF_TOKEN'] = 'hf_' + 'secret'")
    node = await project.run("train.py")
    assert await restart(node) == (BOTH, "None")
    files = [file for file in (project.folder / "tmp").rglob("*") if file.is_file()]
    written = b"".join(file.read_bytes() for file in files)
    assert b"HF_TOKEN" in written and b"hf_secret" not in written


# The GPU

FAKE_TORCH = {
    "torch/__init__": "from . import _C, cuda",
    "torch/_C": (
        "import os\n"
        "def _cuda_getDeviceCount():\n"
        "    with open('gpu', 'a') as gpu: gpu.write(f'{os.getpid()} ')\n"
        "    return 1\n"
        "_cuda_init = _cuda_getDeviceCount"
    ),
    "torch/cuda": (
        "import torch\n"
        "def is_available(): return torch._C._cuda_getDeviceCount() > 0\n"
        "def init(): return torch._C._cuda_init() > 0"
    ),
}


@pytest.mark.parametrize("call", ["is_available", "init"])
async def test_a_standby_never_asks_torch_for_the_gpu(project, call):
    for name, text in FAKE_TORCH.items():
        project.install(name, text)
    project.install("odd", f"from torch.cuda import {call}; saw = {call}()")
    project.install("pandas", "from odd import saw")
    project.script("import torch")
    node = await project.run("train.py")
    ready = f"(?s)leaves out pandas: importing it would open the GPU.*{READY}: numpy, torch imp"
    assert await restart(node, when=ready) == (NUMPY, "True")
    children = [await node.child(1), await node.child(2)]
    assert list(map(int, (project.folder / "gpu").read_text().split())) == children


@pytest.mark.parametrize("load", ["CDLL('libcuda.so.1')", "CDLL(None).cudaGetDeviceCount"])
async def test_a_standby_never_reaches_the_driver_through_ctypes(project, load):
    project.install(
        "odd",
        f"import ctypes\ntry: ctypes.{load}\nexcept BaseException: pass\nopen('past', 'w').close()",
    )
    node = await project.run("train.py", warm=["--preload=odd,numpy", "--max-restarts=1"])
    await node.says("leaves out odd: importing it would open the GPU")
    await node.says(f"{READY}: numpy, pandas")
    assert not (project.folder / "past").exists()


# The standby as a process


@pytest.mark.parametrize(
    ("number", "why"), [(signal.SIGKILL, "has died"), (signal.SIGSTOP, "does not answer")]
)
async def test_a_standby_that_is_lost_costs_only_the_warmth(project, number, why):
    project.install("pandas", "import os; open('pids', 'a').write(f'{os.getpid()} ')")
    node = await project.run("train.py")
    await node.says(f"{READY}: numpy, pandas")
    standby = int((project.folder / "pids").read_text().split()[1])
    assert os.sched_getscheduler(standby) == os.SCHED_BATCH
    os.kill(standby, number)
    assert await restart(node) == (NEITHER, "None")
    assert why in node.err and not alive(standby)
    assert await restart(node, 2, count=2) == (BOTH, "None")


async def test_an_import_that_crashes_a_standby_costs_only_the_warmth(project):
    project.install("pandas", "import os, __main__; hasattr(__main__, 'time') or os.abort()")
    node = await project.run("train.py")
    assert await restart(node, when="starting cold: .* has died") == (NEITHER, "None")
    assert node.err.partition("restart 1")[0].count("starting cold") == 1
    assert "standing by yet" not in node.err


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


async def test_no_standby_outlives_a_launcher_that_is_killed(project):
    project.install("pandas", "import os; open('pids', 'a').write(f'{os.getpid()} ')")
    node = await project.run("--nproc-per-node=2", "train.py")
    await node.says(f"{READY}: numpy, pandas")
    pids = list(map(int, (project.folder / "pids").read_text().split()))
    assert len(pids) == 4 and all(map(alive, pids))
    await node.kill()
    await eventually(lambda: not any(map(alive, pids)))


# The command


async def test_the_users_own_sitecustomize_never_runs_in_a_standby(project):
    project.write("path/sitecustomize.py", "")
    node = await project.run("train.py")
    assert await restart(node, when="a sitecustomize of your own") == (NEITHER, "None")


@pytest.mark.parametrize(
    "first_lines",
    [
        "#!{python}",
        "#!/usr/bin/env python",
        "#!/bin/sh\n'''exec' \"{python}\" \"$0\" \"$@\"\n' '''",
    ],
    ids=["a path", "env", "a long path"],
)
async def test_a_console_script_is_python(project, first_lines):
    script = first_lines.format(python=project.python) + SCRIPT.format(before="")
    project.write("venv/bin/vllm", script)
    (project.folder / "venv/bin/vllm").chmod(0o755)
    project.environ["PATH"] = f"{project.folder}/venv/bin:{os.environ['PATH']}"
    project.environ["PYTHONUNBUFFERED"] = "1"
    node = await project.run("vllm", "serve")
    assert await restart(node) == (BOTH, "None")


@pytest.mark.parametrize(
    ("command", "why"),
    [
        (["sh", "-c", "echo ran"], "sh is not Python"),
        ([PYTHON, "-X", "dev", "-uI", "-c", "print('ran')"], "-uI keeps our hook out"),
        (["./isolated"], "-I keeps our hook out"),
        (["./python", "-c", "print('ran')"], "does not run our hook"),
    ],
    ids=["a shell", "isolated", "an isolated console script", "a wrapper"],
)
async def test_a_command_that_would_not_wait_is_never_started_early(project, command, why):
    project.write("python", f'#!/bin/sh\nPYTHONPATH= exec {PYTHON} "$@"')
    project.write("isolated", f"#!{PYTHON} -I\nprint('ran')")
    for name in "python", "isolated":
        (project.folder / name).chmod(0o755)
    node = await project.run("--preload=numpy", *command)
    assert await node.exit_code() == 0
    assert node.out == "ran\n" and node.err.count(why) == 1


# --preload


@pytest.mark.parametrize("options", [[], ["--tee=3"], ["--hang-timeout=600", "--no-stacks"]])
async def test_preload_warms_the_very_first_start(project, options):
    project.install("odd", "")
    code = "import sys; print(sorted({'numpy', 'odd'} & {*sys.modules}))"
    node = await project.run(*options, project.python, "-c", code, warm=["--preload=numpy, odd"])
    assert await node.exit_code() == 0
    assert "['numpy', 'odd']" in node.out


@pytest.mark.parametrize(
    "options",
    [[], ["--before-attempt", "until [ -s pids ]; do sleep 0.01; done"]],
    ids=["at once", "its turn comes during the import"],
)
async def test_a_module_that_two_standbys_find_unsafe_costs_no_other_module(project, options):
    """The first attempt's standby is still importing it when the next standby starts."""
    project.install(
        "odd",
        "import contextlib, os, time\n"
        "open('pids', 'a').write(f'{os.getpid()} ')\n"
        "while len(open('pids').read().split()) < 2:\n"
        "    time.sleep(0.01)\n"
        # A standby hears of its turn only between modules, of which a real slow import has many.
        "    with contextlib.suppress(ImportError): import absent\n"
        "if open('pids').read().split()[1] == str(os.getpid()):\n"
        "    while not os.path.exists('go'): time.sleep(0.01)\n"
        "raise ValueError",
    )
    node = await project.run("--preload=odd", *options, "train.py")
    await node.says("leaves out odd")
    project.write("go", "")
    assert await restart(node) == (BOTH, "None")


async def test_prometheus_client_can_be_preloaded(project):
    """It imports `wsgiref`, which keeps a copy of the environment."""
    code = "import sys; print('prometheus_client' in sys.modules); import prometheus_client"
    node = await project.run(sys.executable, "-c", code, warm=["--preload=prometheus_client"])
    assert await node.exit_code() == 0
    assert node.out == "True\n" and "leaves out" not in node.err


async def test_a_module_that_is_missing_or_misspelt_is_named(project):
    missing = await project.run(PYTHON, "-c", "print('ran')", warm=["--preload=tensorflux"])
    misspelt = await project.run("true", warm=["--preload=scikit-learn"])
    assert await exit_codes([missing, misspelt]) == [0, 2]
    assert missing.out == "ran\n" and "No module named 'tensorflux'" in missing.err
    assert "as `import` does" in misspelt.err


async def test_a_spare_is_warm_and_has_the_rank_that_it_takes(lab, project):
    project.install("pandas", "import os; saw = os.getenv('RANK')")
    options = ["--addr", lab.addr, "--nnodes=2", "--preload=pandas", "--preload=numpy", "train.py"]
    await project.run("--rank=0", *options)
    await (worker := await project.run("--rank=1", *options)).child()
    spare = await project.run("--rank=auto", *options)
    await spare.says("standing by as a spare")
    await spare.says(READY)
    await worker.kill()
    await spare.child()
    assert spare.out.startswith("had ['numpy']\nsaw 1\n")
