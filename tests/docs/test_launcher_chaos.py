"""docs/examples/launcher.py under chaos: sound as it is, and found out when a mistake is planted.

The planted copies run under a pytest of their own, with the example's own test, as a user's would.
"""

import itertools
import os
import re
import shutil
import subprocess
import sys
import textwrap

import pytest
import test_launcher

from tests.docs import pages
from trio_replica import testing

pytestmark = pytest.mark.slow

EXAMPLES = pages.ROOT / "docs/examples"
TUTORIAL = pages.ROOT / "docs/protocol/tutorial/6-testing.md"
SEEDS = 200


def tutorial_block(language, containing):
    [block] = [b for b in pages.blocks(TUTORIAL) if b.language == language and containing in b.code]
    return block.code


def lost_stop():
    """SIGTERM goes straight to the replica, which between attempts is one that has ended."""
    lines = tutorial_block("diff", "request_stop").splitlines()
    old, new = ("\n".join(x[1:] for x in lines if not x.startswith(sign)) for sign in "+-")
    return {textwrap.indent(old, " " * 12): textwrap.indent(new, " " * 12)}


def leaked_child():
    """The engine lasts as long as the launcher, where it should last as long as the attempt."""
    return {
        "import os\n": "import contextlib\nimport os\n",
        "        async with trio.open_nursery() as nursery:\n": (
            "        async with trio.open_nursery() as nursery, "
            "contextlib.AsyncExitStack() as children:\n"
        ),
        "partial(serve, command,": "partial(serve, children, command,",
        "def serve(command,": "def serve(children, command,",
        "async with open_child(command, env=env, stdout=PIPE) as engine, ": (
            "engine = await children.enter_async_context(open_child(command, env=env, stdout=PIPE))"
            "\n    async with "
        ),
    }


def blocking_call():
    """A crashed engine is given time to write its core dump."""
    fail = '            replica.fail(f"the engine exited'
    return {
        "import sys\n": "import sys\nimport time\n",
        fail: f"            time.sleep(20)\n{fail}",
    }


def run_pytest(directory, *options):
    env = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": ""}
    command = [sys.executable, "-m", "pytest", "-p", "trio", "-p", "trio_replica", "-q", "-x"]
    command += ["-o", "trio_mode=true", "--tb=short", "--show-capture=no", *options]
    done = subprocess.run(command, cwd=directory, env=env, capture_output=True, text=True)
    return done.stdout + done.stderr


@pytest.mark.parametrize("spares", [0, 1])
@pytest.mark.parametrize("size", range(1, len(test_launcher.FAULTS) + 1))
def test_the_example_survives_every_combination_of_faults(monkeypatch, size, spares):
    for seed, kinds in enumerate(itertools.combinations(test_launcher.FAULTS, size), 100 * size):
        monkeypatch.setattr(test_launcher, "FAULTS", kinds)
        testing.run(test_launcher.test_chaos, None, spares, seed=seed)


def test_the_example_survives_with_two_spares():
    for seed in range(30):
        testing.run(test_launcher.test_chaos, None, 2, seed=seed)


@pytest.mark.parametrize(
    ("mistake", "symptom"),
    [
        (lost_stop, "still runs long after SIGTERM"),
        (leaked_child, "assert len(hosts) == len(set(hosts))"),
        (blocking_call, "went silent with no fault to explain it"),
    ],
    ids=["lost stop", "leaked child", "blocking call"],
)
def test_a_planted_mistake_is_found_and_shrunk(tmp_path, mistake, symptom):
    source = (EXAMPLES / "launcher.py").read_text()
    for old, new in mistake().items():
        assert source.count(old) == 1, f"the example no longer says {old!r}"
        source = source.replace(old, new)
    (tmp_path / "launcher.py").write_text(source)
    shutil.copy(EXAMPLES / "test_launcher.py", tmp_path)

    # The bound is generous so that a busy machine gives the same result.
    options = f"--replica-seeds={SEEDS}", "--replica-shrink=300"
    output = run_pytest(tmp_path, "test_launcher.py::test_chaos", *options)
    failure, _, shrunk = output.partition("shrunk chaos")
    assert symptom in failure, output
    found = re.search(r"Seed (\d+) fails with (\d+) fault.*\n.*\n\n((?:    .*\n)+)", shrunk)
    assert found and 1 <= int(found[2]) <= 3, output
    if mistake is lost_stop:
        assert found[0] == tutorial_block("text", "fails with"), "The tutorial is out of date."

    # Paste the lines, as the reader is told to.
    test = (tmp_path / "test_launcher.py").read_text()
    test = test[: test.index("        result = await sim.chaos(")]
    test = "async with open_simulation(NNODES, seed=SEED)".join(
        test.rsplit("async with open_simulation(NNODES)", 1)
    )
    test = test.replace("import random\n", f"import random, signal\nSEED = {found[1]}\n")
    (tmp_path / "test_pasted.py").write_text(test + textwrap.indent(found[3], "    "))
    output = run_pytest(tmp_path, "test_pasted.py::test_chaos")
    assert "1 failed" in output and symptom in output, output
