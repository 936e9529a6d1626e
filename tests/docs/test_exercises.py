"""The tutorial's exercises can be solved, and show what they say that they show."""

import importlib
import re
import textwrap
from functools import partial

import pytest
import trio
import trio.testing

from tests.docs import pages, sessions
from tests.docs.sessions import TUTORIAL, everybody
from tests.docs.test_examples import run_example
from tests.docs.test_tutorial import FAILED, OK

pytestmark = pytest.mark.slow

TOO_SLOW = ["failed: not everybody came in time", FAILED]


class Reader:
    """Has a copy of the programs, to edit and to run."""

    def __init__(self, folder):
        self.folder = folder
        for program in TUTORIAL.glob("*.py"):
            (folder / program.name).write_text(program.read_text())

    def edit(self, chapter, old, new):
        """Replace what matches `old`, in which `…` stands for any text."""
        [program] = self.folder.glob(f"ch{chapter}_*.py")
        pattern = re.escape(old).replace("…", "(.*?)")
        text, count = re.subn(pattern, new, program.read_text(), flags=re.DOTALL)
        assert count == 1, old
        program.write_text(text)

    def lines(self, *steps, watch=10):
        return sessions.play_steps(steps, watch=watch, folder=self.folder)

    def run(self, *steps, watch=10):
        return sessions.printed(self.lines(*steps, watch=watch))

    def run_test(self, make_test):
        with sessions.importing_from(self.folder):
            test = make_test(importlib.import_module("ch6_testing"))
            return trio.run(test, clock=trio.testing.MockClock(autojump_threshold=0))


@pytest.fixture
def reader(tmp_path):
    return Reader(tmp_path)


def test_every_chapter_ends_with_exercises():
    for page in TUTORIAL.glob("[0-9]*.md"):
        assert re.findall(r"^## (.+)", pages.prose(page), re.M)[-1] == "Exercises", page.name


# Chapter 1

LONE_WORKER = ("B", "TIMEOUT=5 python ch1_rendezvous.py 1")


def test_a_lone_worker_gives_up(reader):
    assert reader.run(LONE_WORKER)[1] == TOO_SLOW


def test_rank_1_is_counted_twice(reader):
    outputs = reader.run(*everybody("ch1_rendezvous")[:2], ("C", "python ch1_rendezvous.py 1"))
    assert [output[-1] for output in outputs] == ["working"] * 3


def test_a_deadline_for_each_accept(reader):
    reader.edit(1, "with trio.fail_after(TIMEOUT):", "if True:")
    reader.edit(1, "stream = await listener", r"with trio.fail_after(TIMEOUT): \g<0>")
    assert reader.lines(*sessions.SESSIONS["ch1-cure"])[-1].time == 7
    assert reader.run(LONE_WORKER, watch=3600)[1] == [sessions.HANGS]


# Chapter 2


def test_killing_the_leader(reader):
    _, *workers = reader.run(*everybody("ch2_liveness"), ("A", "Ctrl-C"))
    assert workers == [["working", "failed: the leader disconnected", FAILED]] * 2


def test_survivors_clean_up(reader):
    cleanup = r'try: \g<0>\n            finally: print("cleaning up")'
    reader.edit(2, "await trio.sleep_forever()", cleanup)
    *survivors, _ = reader.run(*sessions.SESSIONS["ch2-cure"])
    assert [output[-3] for output in survivors] == ["cleaning up"] * 2


def test_raising_in_a_task(reader):
    reader.edit(2, "losses.append(…)\n…cancel()", r"raise Failed(\1)")
    *survivors, _ = reader.run(*sessions.SESSIONS["ch2-cure"])
    assert [output[-1] for output in survivors] == ["(a traceback of ExceptionGroup)"] * 2


# Chapter 3


@pytest.mark.parametrize("rank", [1, 0])
def test_a_restart_before_assembly_is_forgiven(reader, rank):
    steps = everybody("ch3_handshake")
    leader, *workers = reader.run(*steps[:2], ("AB"[rank], "Ctrl-C"), steps[rank], steps[2])
    assert workers == [["working"]] * 2
    assert rank == 0 or "rank 1 has gone; its seat is free" in leader


def test_naming_the_missing(reader):
    def catching(found):
        return (
            f"    try:\n{textwrap.indent(found[0], '    ')}"
            "    except trio.TooSlowError:\n"
            "        raise Failed(f'missing {set(range(1, NNODES)) - set(replica.seats)}')\n"
        )

    reader.edit(3, "    with trio.fail_after(…nursery.cancel_scope.cancel()\n", catching)
    leader, *_ = reader.run(*everybody("ch3_handshake")[:2], watch=40)
    assert leader[-2] == "failed: missing {2}"


# Chapter 4. Its other exercises need a process that really stops, which the mock clock has not.


def test_beats_that_are_too_rare(reader):
    reader.edit(4, "SILENCE / 4", "SILENCE * 2")
    lines = reader.lines(*everybody("ch4_silence"))
    assert any(line.text.endswith("went silent") for line in lines)
    assert [line.time <= 8 for line in lines if line.text == FAILED] == [True] * 3


# Chapter 5


def test_restarting_the_leader(reader):
    steps = everybody("ch5_ending")
    _, *workers = reader.run(*steps, ("A", "Ctrl-C"), steps[0])
    assert workers == [["working", "failed: rank 0 disconnected", "working again"]] * 2


def test_leaving_without_finish(reader):
    reader.edit(5, "await replica.finish()", "")
    outputs = reader.run(*sessions.SESSIONS["ch5-cure"])
    assert all("failed: rank 2 left early" in output for output in outputs)


def test_ending_without_a_goodbye(reader):
    reader.edit(5, "with trio.move_on_after(1):…all_told.wait()", "")
    runs = [reader.run(*sessions.SESSIONS["ch5-cure"]) for _ in range(30)]
    assert all(leader[-2:] == ["the verdict is: finished", OK] for leader, _, _ in runs)
    assert any("failed: rank 0 disconnected" in b + c for _, b, c in runs)


# Chapter 6


def test_a_test_of_shutdown(reader):
    async def body(replica):
        if replica.rank == 1:
            await trio.sleep(10)
            replica.shutdown()
        await trio.sleep_forever()

    async def solution(chapter):
        async with chapter.running(body) as (_, endings):
            await trio.sleep(12)
        return endings

    endings = reader.run_test(lambda chapter: partial(solution, chapter))
    assert endings == dict.fromkeys(range(3), "shutdown")


def test_a_verdict_that_can_be_replaced(reader):
    reader.edit(5, "if self.verdict is None:", "if True:")
    with pytest.raises(AssertionError, match="0: 'rank 1 disconnected'"):
        reader.run_test(lambda chapter: chapter.test_a_pulled_cable_ends_every_rank)


def test_the_two_generals(reader):
    async def body(replica):
        await trio.sleep(0 if replica.rank else 2)
        await replica.finish()

    async def solution(chapter):
        async with chapter.running(body) as (network, endings):
            await trio.sleep(1)
            network.unplug(2)
            await trio.sleep(10)
        return endings

    endings = reader.run_test(lambda chapter: partial(solution, chapter))
    assert endings == {0: "finished", 1: "finished", 2: "rank 0 went silent"}


# Chapter 7


def test_broadcast(reader):
    solution = 'async def broadcast(self, v): return (await self.call("broadcast", v))[0]'
    reader.edit(7, "async def barrier", rf"{solution}\n    \g<0>")
    reader.edit(7, "replica.all_gather(", "replica.broadcast(")
    outputs = reader.run(*everybody("ch7_collectives"))
    assert [output[-2:] for output in outputs] == [["the ports are 8000", OK]] * 3


def test_a_result_that_is_too_long(reader):
    reader.edit(7, "8000 + rank", '"x" * 400')
    outputs = reader.run(*everybody("ch7_collectives"))
    assert all(re.fullmatch(r"failed: rank \d disconnected", output[-2]) for output in outputs)


def test_a_false_leader(reader):
    given = pages.blocks(TUTORIAL / "7-collectives.md")[-1].code
    body = textwrap.indent(given, " " * 8).lstrip()
    reader.edit(7, 'challenge = f"challenge…return False\n', body)
    steps = ("A", "SECRET=guess python ch7_collectives.py 0"), *everybody("ch7_collectives")[1:]
    assert reader.run(*steps)[1:] == [["failed: the leader's secret is not ours", FAILED]] * 2
    reader.edit(7, "{side} ", "")
    assert "the ports are [8000, 8001, 8002]" in reader.run(*steps)[0]


# Chapter 8


def test_the_cancellation_says_why(tmp_path, capsys):
    blocks = pages.blocks(TUTORIAL / "6-testing.md")
    example = next(block for block in blocks if "open_simulation(" in block.code)
    code = example.code.replace("power_off()", "crash()").replace(
        "await trio.sleep_forever()",
        "try: await trio.sleep_forever()\n"
        "            except trio.Cancelled as cancelled: print(cancelled); raise",
    )
    run_example(pages.Block(example.page, example.line, "python", code, ""), tmp_path)
    assert "the replica ended: disconnected, at rank 2" in capsys.readouterr().out
