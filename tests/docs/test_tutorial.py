"""Each chapter's failure happens, and its cure cures it."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import sys

import pytest
import trio

from tests.docs import sessions
from tests.docs.sessions import HANGS, TUTORIAL
from trio_replica import RankLost, open_replica, testing
from trio_replica._net.seam import simulated_network

pytestmark = pytest.mark.slow

OK, FAILED = "(exit status 0)", "(exit status 1)"
GATHERED = ["my part is loaded", "the ports are [8000, 8001, 8002]", OK]

# How the output of terminals A, B and C must end.
ENDINGS = {
    "ch1-together": (["working"], ["working"], ["working"]),
    "ch1-failure": (["1 of 2 workers are here", HANGS], [], []),
    "ch1-cure": (["failed: not everybody came in time", FAILED], [], []),
    "ch2-failure": (["working", HANGS], ["working", HANGS], []),
    "ch2-cure": (["failed: a worker disconnected", FAILED], [FAILED], []),
    "ch3-failure": (["working", "failed: a worker disconnected", FAILED], [FAILED], []),
    "ch3-cure": (
        ["ignored a stranger", "rank 2 is here", "working"],
        ["working"],
        ["failed: there is another rank 1", FAILED, "working"],
    ),
    "ch4-failure": (["working", HANGS], ["working", HANGS], []),
    "ch4-cure": (["failed: rank 2 went silent", FAILED], [FAILED], []),
    "ch5-failure": (
        ["failed: rank 2 disconnected", FAILED],
        ["failed: rank 0 disconnected", FAILED],
        ["my work is done", OK],
    ),
    "ch5-cure": (["my work is done", "the verdict is: finished", OK],) * 3,
    "ch5-shutdown": (["the verdict is: shutdown", OK],) * 3,
    "ch5-again": (*[["failed: rank 2 disconnected", "working again"]] * 2, ["working"]),
    "ch7-failure": (["my part is loaded", HANGS],) * 3,
    "ch7-cure": (["failed: the ranks called barrier, barrier, all_gather", FAILED],) * 3,
    "ch7-intruder": (["the verdict is: shutdown", OK],) * 3,
    "ch7-secret": (
        ["refused a stranger", *GATHERED],
        GATHERED,
        ["failed: the leader's secret is not ours", FAILED, *GATHERED],
    ),
}


@pytest.mark.parametrize("name", sessions.SESSIONS)
def test_on_the_mock_clock(name):
    for output, ending in zip(sessions.printed(sessions.play(name)), ENDINGS[name], strict=True):
        assert output[len(output) - len(ending) :] == ending


class Terminal:
    """A real process, whose output is checked as it comes."""

    def __init__(self, process):
        self.process = process

    async def expect(self, text):
        line = b""
        while (byte := await self.process.stdout.receive_some(1)) not in (b"\n", b""):
            line += byte
        assert (line.decode() or f"(exit status {await self.process.wait()})") == text

    async def close(self):
        self.process.kill()
        with trio.CancelScope(shield=True):
            await self.process.wait()
            await self.process.stdout.aclose()


async def start(command, port):
    variables, arguments = sessions.parse_command(command)
    process = await trio.lowlevel.open_process(
        [sys.executable, "-u", *arguments],
        cwd=TUTORIAL,
        env=os.environ | variables | {"PORT": str(port)},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    return Terminal(process)


async def curl(port):
    async with await trio.open_tcp_stream("127.0.0.1", port) as stream:
        await stream.send_all(sessions.HTTP_REQUEST)
        with trio.move_on_after(1), contextlib.suppress(trio.BrokenResourceError):
            await stream.receive_some()


async def follow_with_real_processes(lines):
    terminals = {}
    async with contextlib.AsyncExitStack() as stack:
        # Bound but not listening, this keeps the port for the leader.
        placeholder = stack.enter_context(socket.socket())
        placeholder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        placeholder.bind(("127.0.0.1", 0))
        port = placeholder.getsockname()[1]
        for line in lines:
            if not line.typed:
                await terminals[line.terminal].expect(line.text)
            elif line.text == sessions.CURL:
                await curl(port)
            elif line.text.startswith("Ctrl-"):
                which = signal.SIGINT if line.text == "Ctrl-C" else signal.SIGSTOP
                terminals[line.terminal].process.send_signal(which)
            else:
                terminals[line.terminal] = await start(line.text, port)
                stack.push_async_callback(terminals[line.terminal].close)


@pytest.mark.skipif(sys.platform != "linux", reason="shares a port as only Linux can")
def test_real_processes_print_what_the_chapters_show():
    async def all_at_once(transcripts):
        with trio.fail_after(120):
            async with trio.open_nursery() as nursery:
                for lines in transcripts:
                    nursery.start_soon(follow_with_real_processes, lines)

    names = [
        "ch1-together",
        "ch2-cure",
        "ch3-cure",
        "ch4-cure",
        "ch5-again",
        "ch7-cure",
        "ch7-secret",
    ]
    trio.run(all_at_once, [sessions.play(name) for name in names])


def run_chapter_6(directory):
    command = [sys.executable, "ch6_testing.py"]
    return subprocess.run(command, cwd=directory, capture_output=True, text=True, timeout=120)


def test_chapter_6_passes():
    done = run_chapter_6(TUTORIAL)
    assert (done.returncode, done.stdout.count(" passed in ")) == (0, 3), done.stderr


def test_chapter_6_catches_the_deadline_that_was_not_lifted(tmp_path):
    for program in TUTORIAL.glob("*.py"):
        source = re.sub(r" +assembly\.deadline = math\.inf\n", "", program.read_text())
        (tmp_path / program.name).write_text(source)
    done = run_chapter_6(tmp_path)
    assert done.returncode == 1
    assert re.search(r"AssertionError: \{\d: 'too slow'", done.stderr)


def test_a_killed_worker_takes_the_path_that_chapter_8_gives():
    page = (TUTORIAL / "8-source.md").read_text()
    steps = re.findall(r"^\| \d+ \| `(\S+)` \| \[`(\S+)`", page, re.M)
    calls = []

    def record(frame, event, _):
        # Each simulated node has a network of its own, which knows the node's name.
        if event == "call" and getattr(simulated_network.get(), "hostname", None) == "node0":
            calls.append((frame.f_code.co_qualname, os.path.basename(frame.f_code.co_filename)))

    async def rank():
        async with open_replica():
            await trio.sleep_forever()

    async def story():
        async with testing.open_simulation(3) as sim:
            nodes = [sim.start(number, rank) for number in range(3)]
            await sim.assembled()
            nodes[2].crash()
            previous = sys.getprofile()
            sys.setprofile(record)
            try:
                with pytest.raises(RankLost):
                    await nodes[0].wait()
            finally:
                sys.setprofile(previous)

    testing.run(story, seed=0)
    later_calls = iter(calls)  # Each search goes on from where the last one stopped.
    assert steps and [step for step in steps if step not in later_calls] == []
