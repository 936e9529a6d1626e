"""trio's private names are used in one module, and a trio without them breaks only simulations."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest
import trio

import trio_replica
from trio_replica.testing import SimulationError, _trio_internals, open_simulation

SOURCE = Path(trio_replica.__file__).parent.parent


def is_private(name):
    return name.startswith("_") and not name.startswith("__")


def private_uses(tree, our_names):
    """Private names reached through `trio`, and attributes that only trio's objects have."""
    objects = trio.lowlevel.Task, trio.CancelScope, trio.Nursery, trio.lowlevel.TrioToken
    theirs = {name for each in objects for name in dir(each) if is_private(name)} - our_names
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            paths = [ast.unparse(node)]
            if node.attr in theirs:
                yield node.attr
        elif isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            paths = [prefix + alias.name for alias in node.names]
        else:
            continue
        for path in paths:
            if path.startswith("trio.") and any(map(is_private, path.split("."))):
                yield path


@pytest.mark.slow
def test_one_module_uses_private_names_of_trio():
    files = list(SOURCE.glob("*trio_replica*/**/*.py"))
    trees = {file: ast.parse(file.read_text()) for file in files}
    ours = {
        node.name if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) else node.attr
        for file, tree in trees.items()
        if file.name != "_trio_internals.py"
        for node in ast.walk(tree)
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
        or (isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self")
    }
    uses = {file.name: found for file in files if (found := set(private_uses(trees[file], ours)))}
    assert list(uses) == ["_trio_internals.py"], uses
    assert {"_next_send", "trio._core._run"} <= uses["_trio_internals.py"]


async def test_a_missing_name_is_reported_with_the_cure(autojump_clock, monkeypatch):
    monkeypatch.setattr(_trio_internals, "NEEDED", ["task._renamed"])
    message = rf"trio {trio.__version__}, which lacks task._renamed.*pip install 'trio=="
    with pytest.raises(SimulationError, match=message):
        async with open_simulation(1):
            pass


@pytest.mark.slow
def test_imports_and_the_plugin_work_on_a_trio_that_lacks_names(tmp_path):
    (tmp_path / "older_trio.py").write_text("import trio\ndel trio._threads\n")
    (tmp_path / "test_it.py").write_text("""
import pytest, trio_replica
from trio_replica.testing import SimulationError, open_simulation, run

async def simulate():
    async with open_simulation(1):
        pass

@pytest.mark.replica_seeds(1)
def test_it():
    with pytest.raises(SimulationError, match="which lacks trio._threads"):
        run(simulate, seed=0)
""")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "older_trio"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert "1 passed" in done.stdout, done.stdout + done.stderr
