"""Every Python block in the README and the manual is run, and every link leads somewhere.

How a block is checked depends on what it is:

- Under `<!-- from: PATH -->` it is an excerpt, in any language, and must match that file
  (relative to the page). A line of `...` stands for lines left out.
- With `test_` functions, it is run by pytest with pytest-trio.
- With `async def main()`, or `await` outside a function, it runs on every rank of a simulation,
  and every rank must return. There are three ranks, unless the block says `nnodes=N`.
- Any other is simply executed.

Names that a block leaves to the reader's imagination are defined in `<!-- given: CODE -->`
above it. In a simulation, that code may use `_simulation` and `_node`, to define a program or to
send a signal. A `text` block under `<!-- output: -->` holds lines that the block before it prints.
A block under `<!-- continued: -->` is run together with the block before it.
"""

import ast
import inspect
import os
import re
import subprocess
import sys
import textwrap
from urllib.parse import unquote

import pytest

from tests.docs import pages
from trio_replica import RankLost, open_replica, testing

BLOCKS = [block for page in pages.PAGES for block in pages.blocks(page)]
EXCERPTS = [block for block in BLOCKS if block.noted("from")]
EXAMPLES = [block for block in BLOCKS if block.language == "python" and block not in EXCERPTS]


def whole_source(block):
    if block.noted("continued") is not None:
        return f"{whole_source(BLOCKS[BLOCKS.index(block) - 1])}\n{block.code}"
    return f"{block.noted('given') or ''}\n{block.code}"


def run_example(block, directory):
    source = whole_source(block)
    if re.search(r"^(async )?def test_", source, re.MULTILINE):
        return run_with_pytest(source, directory)
    tree = ast.parse(source)
    # The simulation does the starting.
    tree.body = [node for node in tree.body if ast.unparse(node) != "trio.run(main)"]
    code = compile(tree, str(block), "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)

    async def one_rank(sim, nodes, rank):
        names = {"__name__": __name__, "_simulation": sim, "_node": nodes[rank]}
        if inspect.iscoroutine(started := eval(code, names)):
            await started
        else:
            await names["main"]()

    async def every_rank(nnodes):
        async with testing.open_simulation(nnodes) as sim:
            nodes = []
            nodes += [sim.start(rank, one_rank, sim, nodes, rank) for rank in range(nnodes)]
            for node in nodes:
                await node.wait()

    if code.co_flags & inspect.CO_COROUTINE or re.search(r"^async def main\(", source, re.M):
        size = re.search(r"\bnnodes ?= ?(\d+)", source)
        testing.run(every_rank, int(size[1]) if size else 3, seed=0)
    else:
        exec(code, {"__name__": __name__})


def run_with_pytest(source, directory):
    (directory / "test_example.py").write_text(source)
    (directory / "pytest.ini").write_text("[pytest]\ntrio_mode = true\nfilterwarnings = error\n")
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-p", "pytest_trio.plugin", "-p", "_trio_replica_pytest"],
        cwd=directory,
        env=os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": "-q"},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == 0, done.stdout + done.stderr


def is_excerpt(excerpt, source):
    """Whether the parts between the `...` lines occur in order, at any indentation."""
    remaining = source.splitlines()
    for part in re.split(r"^ *\.\.\.\n", excerpt, flags=re.MULTILINE):
        wanted = textwrap.dedent(part).strip("\n")
        length = len(wanted.splitlines())
        for start in range(len(remaining)):
            if textwrap.dedent("\n".join(remaining[start : start + length])) == wanted:
                remaining = remaining[start + length :]
                break
        else:
            return False
    return True


def broken_links(page):
    for link in pages.links(page):
        if not re.match(r"[a-z]+:", link):
            path, _, anchor = unquote(link).partition("#")
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in pages.anchors(target)):
                yield link


@pytest.mark.parametrize(
    "block",
    [pytest.param(b, marks=[pytest.mark.slow] * ("def test_" in b.code)) for b in EXAMPLES],
    ids=str,
)
def test_example_runs(block, tmp_path, capsys):
    run_example(block, tmp_path)
    printed = capsys.readouterr().out.splitlines()
    for following in BLOCKS[BLOCKS.index(block) + 1 :][:1]:
        if following.noted("output") is not None:
            assert set(following.code.splitlines()) <= set(printed)


@pytest.mark.parametrize("block", EXCERPTS, ids=str)
def test_excerpt_matches_its_source(block):
    path = block.noted("from")
    source = (block.page.parent / path).read_text()
    assert is_excerpt(block.code, source), f"{path} no longer says:\n{block.code}"


@pytest.mark.parametrize("page", pages.PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    assert list(broken_links(page)) == []


async def test_fail_reads_as_the_page_of_errors_shows():
    with pytest.raises(RankLost) as caught:
        async with open_replica("") as replica:
            replica.fail("the engine exited")
    after_the_process = str(caught.value).rpartition(")")[2]
    assert f"){after_the_process}\n" in (pages.ROOT / "docs/library/reference.md").read_text()


# The checks above can fail.


@pytest.mark.parametrize(
    "code",
    [
        "1 / 0",
        "import trio\nawait trio.sleep(1)\n1 / 0",
        "import trio, trio_replica\n"
        "async def main():\n"
        "    1 / (trio_replica.Rendezvous.from_env().rank - 2)\n"
        "trio.run(main)",
        "async def test_it():\n    1 / 0",
    ],
    ids=["plain", "await", "main", "test"],
)
def test_a_broken_example_is_caught(code, tmp_path):
    page = tmp_path / "page.md"
    page.write_text("- An item:\n\n" + textwrap.indent(f"```python\n{code}\n```\n", "  "))
    [block] = pages.blocks(page)
    with pytest.raises((ZeroDivisionError, AssertionError), match="division by zero"):
        run_example(block, tmp_path)


def test_a_stale_excerpt_is_caught():
    source = "def f():\n    a = 1\n    if a:\n        b = 2\n    c = 3\n"
    assert is_excerpt("a = 1\n...\nc = 3\n", source)
    assert not is_excerpt("a = 1\nc = 3\n", source)
    assert not is_excerpt("c = 3\n...\na = 1\n", source)
    assert not is_excerpt("if a:\nb = 2\n", source)


def test_a_broken_link_is_caught(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# The `x()` call\n[a](#the-x-call) [b](page.md#y) [`c`](gone.md) `[d](e)`\n")
    assert list(broken_links(page)) == ["page.md#y", "gone.md"]
