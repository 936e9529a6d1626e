"""Wrapping a command changes nothing about its output, and loses no byte in silence."""

import contextlib
import fcntl
import os
import signal
import socket
import subprocess
import sys
import termios
from collections import Counter

import pytest
import trio

from tests.commands.launcher.harness import (
    IDLE,
    PATIENCE,
    alive,
    eventually,
    exit_codes,
    python,
    resident_mib,
    run_folder,
)
from trio_replica_commands.launcher.output.console import CHUNK_BYTES

pytestmark = pytest.mark.slow

NO_SPACE = "No space left on device"


class Reader:
    """Our end of a pipe or a terminal. The launcher gets `theirs`."""

    def __init__(self, ours, theirs):
        self.stream = trio.lowlevel.FdStream(ours)
        self.theirs = theirs
        self.seen = b""

    async def until(self, text):
        with trio.move_on_after(PATIENCE):
            while text not in self.seen:
                self.seen += await self.stream.receive_some()
        assert text in self.seen


@contextlib.contextmanager
def open_reader(ours, theirs):
    reader = Reader(ours, theirs)
    try:
        yield reader
    finally:
        reader.stream.close()
        os.close(theirs)


@pytest.fixture
async def pipe():
    with open_reader(*os.pipe()) as reader:
        yield reader


@pytest.fixture
async def terminal():
    with open_reader(*os.openpty()) as reader:
        termios.tcsetwinsize(reader.theirs, (30, 100))
        yield reader


@pytest.fixture
def full():
    with open("/dev/full", "wb") as device:
        yield device


def childrens_lines(text):
    return [line for line in text.splitlines() if " trio-replica: " not in line]


# Prompts and terminals


async def test_a_prompt_shows_in_a_pipe_before_its_answer(lab, pipe):
    script = python("import os\nif os.environ['RANK'] == '1': print('hello', input('name? '))")
    node = await lab.run("--local", "--nnodes=2", *script, stdin=subprocess.PIPE)
    await node.says(r"\[1\] name\? ")
    async with node._process.stdin as keyboard:
        await keyboard.send_all(b"Ada\n")
    assert await node.exit_code() == 0
    assert node.out == "[1] name? hello Ada\n"


async def test_a_breakpoint_works_on_a_terminal(lab, terminal):
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], terminal.theirs)
    node = await lab.run("--tee=3", *python("x = 6\nbreakpoint()\nprint('on')"), **streams)
    await terminal.until(b"[0] (Pdb) ")
    await terminal.stream.send_all(b"p x * 7\nc\n")
    await terminal.until(b"42\r\n")
    await terminal.until(b"on\r\n")
    assert await node.exit_code() == 0


async def test_stderr_is_a_terminal_when_ours_is_and_its_tail_is_still_reported(
    lab, terminal, tmp_path
):
    script = python("""
import os, sys
print(os.isatty(1), *os.get_terminal_size(2))
sys.exit("\\x1b[31mno GPU\\x1b[0m")
""")
    node = await lab.run("--log-dir", tmp_path, *script, stderr=terminal.theirs)
    await terminal.until(b"    | no GPU\r\n")
    assert await node.exit_code() == 1
    assert node.out == "False 100 30\n"
    assert b"\x1b[31mno GPU\x1b[0m\r\n" in terminal.seen
    assert (
        run_folder(tmp_path) / "attempt_0/rank_0/stderr.log"
    ).read_bytes() == b"\x1b[31mno GPU\x1b[0m\n"


async def test_a_childs_terminal_follows_our_size_less_the_prefix(lab, terminal):
    script = python("""
import os, signal
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGWINCH])
print(*os.get_terminal_size(1))
signal.sigwait([signal.SIGWINCH])
print(*os.get_terminal_size(1))
""")
    node = await lab.run("--tee=3", *script, stdout=terminal.theirs)
    await terminal.until(b"[0] 96 30\r\n")
    termios.tcsetwinsize(terminal.theirs, (20, 60))
    node.signal(signal.SIGWINCH)
    await terminal.until(b"[0] 56 20\r\n")
    assert await node.exit_code() == 0


async def test_curses_gets_single_keys_and_leaves_the_terminal_as_it_was(lab, terminal):
    script = python("""
import curses
print("got", curses.wrapper(lambda screen: (screen.addstr("press"), screen.getkey())[1]))
""")
    before = termios.tcgetattr(terminal.theirs)
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], terminal.theirs)
    node = await lab.run(*script, env={"TERM": "vt100"}, **streams)
    await terminal.until(b"press")
    assert not termios.tcgetattr(terminal.theirs)[3] & (termios.ECHO | termios.ICANON)
    await terminal.stream.send_all(b"q")
    await terminal.until(b"got q")
    assert await node.exit_code() == 0
    assert termios.tcgetattr(terminal.theirs) == before


async def test_a_long_help_text_does_not_wait_in_a_pager(lab, terminal):
    script = [sys.executable, "-c", "help(str); print('on we go')"]
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], terminal.theirs)
    node = await lab.run(*script, env={"TERM": "vt100", "PAGER": "more"}, **streams)
    await terminal.until(b"on we go")
    assert await node.exit_code() == 0


# Lines and their order


async def test_long_lines_stay_whole_under_their_prefixes(lab, tmp_path):
    with (tmp_path / "out").open("wb") as out:
        script = python("import os; os.write(1, '\\u20ac'.encode() * 100_000 + b'\\n')")
        node = await lab.run("--nproc-per-node=2", "--tee=3", *script, stdout=out)
    assert await node.exit_code() == 0
    lines = (tmp_path / "out").read_bytes().decode().splitlines()
    assert sorted(lines) == [f"[{rank}] {'€' * 100_000}" for rank in (0, 1)]


async def test_busy_children_do_not_cut_into_each_others_lines(lab):
    script = python("""
import os
for _ in range(20_000): os.write(1, os.environb[b"RANK"] * 99 + b"\\n")
""")
    node = await lab.run("--nproc-per-node=2", *script, stderr=subprocess.STDOUT)
    assert await node.exit_code() == 0
    assert Counter(childrens_lines(node.out)) == {"0" * 99: 20_000, "1" * 99: 20_000}


@pytest.mark.parametrize(("options", "prefix"), [([], ""), (["--tee=3"], "[0] ")])
async def test_two_streams_into_one_pipe_keep_their_order(lab, options, prefix):
    script = "for n in $(seq 200); do echo out $n; echo err $n >&2; done; exit 3"
    node = await lab.run(*options, "sh", "-c", script, stderr=subprocess.STDOUT)
    assert await node.exit_code() == 3
    expected = [f"{prefix}{stream} {n}" for n in range(1, 201) for stream in ("out", "err")]
    assert childrens_lines(node.out)[:400] == expected
    assert node.out.endswith("    | err 200\n  evidence: how the child ended\n")


async def test_a_child_gets_sigpipe_when_the_reader_of_stderr_leaves(lab, pipe):
    node = await lab.run("sh", "-c", "exec yes >&2", stderr=pipe.theirs)
    await pipe.until(b"y\n")
    pipe.stream.close()
    assert await node.exit_code() == 128 + signal.SIGPIPE
    assert node.out == ""


async def test_a_reader_that_has_had_enough_is_no_error(lab, pipe):
    pipe.stream.close()
    node = await lab.run("--tee=3", "echo", "unwanted", stdout=pipe.theirs)
    assert await node.exit_code() == 0
    assert "error" not in node.err


# Slow and stuck readers

IMPATIENT = (
    "import runpy, trio_replica_commands.launcher.output.console as sink; "
    "sink.PATIENCE_SECONDS = 0.2; "
    "runpy.run_module('trio_replica', run_name='__main__')"
)


async def run_past_the_pipes_capacity(lab, pipe, then):
    """The child can end, since what is left of its output fits in the launcher."""
    command = ["run", "--local", "--nnodes=1", "sh", "-c", f"seq 15000; {then}"]
    return await lab.spawn([sys.executable, "-c", IMPATIENT, *command], stdout=pipe.theirs)


async def test_a_job_that_succeeded_waits_for_its_reader(lab, pipe):
    node = await run_past_the_pipes_capacity(lab, pipe, "exit 0")
    await node.says("waiting for standard output")
    await pipe.until(b"[0] 15000\n")
    assert pipe.seen == b"".join(b"[0] %d\n" % n for n in range(1, 15001))
    assert await node.exit_code() == 0


async def test_a_signal_ends_the_wait_for_a_reader_and_the_loss_is_named(lab, pipe):
    node = await run_past_the_pipes_capacity(lab, pipe, "exit 0")
    await node.says("waiting for standard output")
    node.signal(signal.SIGTERM)
    assert await node.exit_code() == 1
    lost = await node.says(r"error: gave up waiting for standard output; (\d+) bytes are lost")
    delivered = await pipe.stream.receive_some(2**20)
    assert len(delivered) + int(lost) == sum(len(f"[0] {n}\n") for n in range(1, 15001))


async def test_a_job_that_failed_does_not_wait_for_a_stuck_reader(lab, pipe):
    node = await run_past_the_pipes_capacity(lab, pipe, "exit 3")
    assert await node.exit_code() == 3
    assert "error: gave up waiting for standard output" in node.err


async def test_a_stuck_reader_keeps_no_child_from_being_stopped(lab, pipe):
    command = ["run", "--tee=3", "sh", "-c", "echo up $$ >&2; exec yes"]
    node = await lab.spawn([sys.executable, "-c", IMPATIENT, *command], stdout=pipe.theirs)
    child = await node.child()
    await pipe.until(b"y\n")
    node.signal(signal.SIGTERM)
    await eventually(lambda: not alive(child))
    assert await node.exit_code() == 143


# Full disks


async def test_output_lost_to_a_full_disk_fails_a_job_that_succeeded(lab, full):
    node = await lab.run("--tee=3", "echo", "result", stdout=full)
    assert await node.exit_code() == 1
    assert f"cannot write standard output: {NO_SPACE}" in node.err.splitlines()[-1]


async def test_every_node_hears_that_a_full_disk_ended_a_child(lab, full):
    leader = await lab.node(0, 2, "sleep", "600")
    await lab.node(1, 2, "--tee=3", "yes", stdout=full)
    assert await leader.exit_code() == 128 + signal.SIGPIPE
    assert f"cannot write standard output: {NO_SPACE}" in leader.last_words()


async def test_a_full_stderr_is_named_on_stdout(lab, full):
    node = await lab.run("sh", "-c", "echo warning >&2", stderr=full)
    assert await node.exit_code() == 1
    assert f"cannot write standard error: {NO_SPACE}" in node.out


async def run_with_small_files(lab, *args):
    limited = ["sh", "-c", 'ulimit -f 8; exec "$@"', "sh", sys.executable, "-B", "-m"]
    return await lab.spawn([*limited, "trio_replica", "run", *args])


async def test_a_job_outlasts_its_log_file_but_then_fails(lab, tmp_path):
    node = await run_with_small_files(lab, "--log-dir", tmp_path, "seq", "100000")
    assert await node.exit_code() == 1
    assert node.out.split() == [str(n) for n in range(1, 100001)]
    assert node.err.endswith("/attempt_0/rank_0/stdout.log: File too large\n")


async def test_a_redirected_stream_ends_with_its_log_file(lab, tmp_path):
    node = await run_with_small_files(lab, "--log-dir", tmp_path, "--redirects=1", "yes")
    assert await node.exit_code() == 128 + signal.SIGPIPE
    assert "stdout.log: File too large" in node.last_words()


@pytest.mark.parametrize(
    ("options", "prefixes"),
    [
        (["--nproc-per-node=2", "--tee=3", "--role=node0:"], ["[node0:0]:", "[node0:1]:"]),
        (["--nproc-per-node=2", "--tee=3", "--role=default"], ["[0] ", "[1] "]),
        (["--nproc-per-node=2", "--role=node0:"], ["", ""]),
        (["--local", "--nnodes=2", "--role=$rank"], ["[$rank0]:", "[$rank1]:"]),
    ],
)
async def test_a_role_is_shown_in_the_prefix(lab, options, prefixes):
    node = await lab.run(*options, "echo", "hello")
    assert await node.exit_code() == 0
    assert sorted(node.out.splitlines()) == [f"{prefix}hello" for prefix in prefixes]


async def test_beside_a_role_each_node_shows_the_local_rank(lab):
    line = ["--nproc-per-node=2", "--tee=3", "sh", "-c", "echo $RANK"]
    nodes = [await lab.node(rank, 2, f"--role=node{rank}:", *line) for rank in (0, 1)]
    assert await exit_codes(nodes) == [0, 0]
    assert sorted(nodes[1].out.splitlines()) == ["[node1:0]:2", "[node1:1]:3"]


async def test_a_template_names_the_host(lab):
    template = "--log-line-prefix-template=${hostname}:${rank}:${role_name} "
    node = await lab.run(template, "--role=trainer", "--tee=1", "echo", "hello")
    assert await node.exit_code() == 0
    assert node.out == f"{socket.gethostname()}:0:trainer hello\n"


# Floods, and output that has nowhere to go


async def test_output_is_prefixed_by_whole_lines_and_kept_whole_in_logs(lab, tmp_path):
    script = "seq 30000; printf unfinished >&2"
    node = await lab.run("--local", "--nnodes=2", "--log-dir", tmp_path, "sh", "-c", script)
    assert await node.exit_code() == 0
    numbers = [str(number) for number in range(1, 30001)]
    for rank in range(2):
        assert [line[4:] for line in node.out.splitlines() if line[:4] == f"[{rank}] "] == numbers
        assert f"[{rank}] unfinished\n" in node.err
        logs = run_folder(tmp_path) / "attempt_0" / f"rank_{rank}"
        assert (logs / "stdout.log").read_text().split() == numbers
        assert (logs / "stderr.log").read_text() == "unfinished"


async def test_many_children_that_write_at_once_lose_nothing(lab, tmp_path):
    blank_lines = "yes '' | head -n 70000"
    with (tmp_path / "out").open("wb") as out:
        node = await lab.run("--nproc-per-node=40", "--tee=3", "sh", "-c", blank_lines, stdout=out)
    assert await node.exit_code() == 0
    assert (tmp_path / "out").read_bytes().count(b"] \n") == 40 * 70000


async def test_a_log_that_cannot_be_written_costs_only_a_warning(lab, tmp_path):
    script = "test -f logs && exec echo fine; rm -r logs; touch logs; exit 1"
    node = await lab.run("--log-dir=logs", "--max-restarts=1", "sh", "-c", script, cwd=tmp_path)
    assert await node.exit_code() == 0
    assert node.out == "fine\n"
    assert "warning: cannot write " in node.err


async def test_a_child_gets_sigpipe_when_our_reader_leaves(lab):
    read_end, write_end = os.pipe()
    os.close(read_end)
    node = await lab.run("--tee=3", "yes", stdout=write_end)
    os.close(write_end)
    assert await node.exit_code() == 128 + signal.SIGPIPE


async def test_a_flood_with_no_reader_stalls_no_heartbeat_and_grows_no_memory(lab):
    flood = python("""
import os
print("up", os.getpid())
while True:
    os.write(2, b"x" * 99_999)
""")
    read_end, write_end = os.pipe()
    leader = await lab.node(0, 2, "--silence-timeout=1.5", *IDLE)
    worker = await lab.node(1, 2, *flood, stderr=write_end)
    try:
        child = await worker.child()
        await eventually(lambda: unread_bytes(read_end) > CHUNK_BYTES // 2)
        before = resident_mib(worker.pid)
        await trio.sleep(2)  # Only time can show that heartbeats go on.
        assert resident_mib(worker.pid) - before < 5
        os.kill(child, signal.SIGKILL)
        assert await leader.exit_code() == 137
        assert "    | xxx" in leader.last_words()
    finally:
        os.close(read_end)
        os.close(write_end)
    assert await worker.exit_code() == 137


def unread_bytes(fd):
    return int.from_bytes(fcntl.ioctl(fd, termios.FIONREAD, bytes(4)), sys.byteorder)
