"""Finding the error in a child's last output. The tracebacks are written by a real Python."""

import json
import subprocess
import sys

import pytest

from trio_replica_commands.launcher.blame.errors import from_error_file, from_text
from trio_replica_commands.launcher.blame.facts import Blame
from trio_replica_commands.launcher.output.lines import Tail

CLOSED = "RuntimeError('[pair.cc:553] Connection closed by peer [10.0.0.2]:4711')"


def quote_in(output, **options):
    tail = Tail()
    tail.write(output if isinstance(output, bytes) else output.encode())
    return from_text(tail.lines(), **options)


def output_of(code):
    return subprocess.run([sys.executable, "-I", "-S", "-c", code], capture_output=True).stderr


@pytest.mark.parametrize(
    ("code", "headline"),
    [
        ("raise ValueError('first')", "ValueError: first"),
        ("try: raise ValueError('first')\nfinally: 1/0", "ValueError: first"),
        ("try: next(iter(''))\nexcept StopIteration: raise OSError('first')", "OSError: first"),
        ("raise ValueError('said better') from KeyError(1)", "ValueError: said better"),
        (
            "try: {}[1]\nexcept KeyError as error: raise ValueError('said better') from error",
            "ValueError: said better",
        ),
        (
            "import traceback\ntry: 1/0\nexcept: traceback.print_exc()\nraise OSError('new')",
            "OSError: new",
        ),
        ("import atexit\natexit.register(lambda: 1/0)\nraise OSError('first')", "OSError: first"),
        (
            "def caught(error):\n try: raise error\n except Exception: return error\n"
            "raise ExceptionGroup('g', [caught(OSError('one')), caught(OSError('two'))])",
            "OSError: one",
        ),
        ("import sys\nsys.stderr.write('\\r 5%\\r50%')\nraise OSError('x')", "OSError: x"),
        ("raise KeyboardInterrupt", "KeyboardInterrupt"),
        ("1 +", "SyntaxError: invalid syntax"),
    ],
)
def test_the_error_that_started_it(code, headline):
    quote = quote_in(output_of(code))
    assert (quote.headline, quote.blame) == (headline, Blame.itself)
    assert any(line.endswith(headline) for line in quote.lines)


@pytest.mark.parametrize(
    ("handled", "start", "blame"),
    [("StopIteration", "RuntimeError", Blame.peer), ("ValueError", "ValueError", Blame.unclear)],
)
def test_a_peer_that_is_lost_inside_a_handler(handled, start, blame):
    quote = quote_in(output_of(f"try: raise {handled}\nfinally: raise {CLOSED}"))
    assert quote.headline.startswith(start) and quote.blame == blame
    assert "closed by peer" in quote.lines[-1]


@pytest.mark.parametrize(
    "prefix", ["", "[rank3]: ", "(EngineCore_0 pid=7) ERROR 03-01 12:00:00 [core.py:700] "]
)
def test_it_is_found_under_a_prefix_and_a_long_farewell(prefix):
    traceback = output_of("def load(): raise MemoryError('no room')\nload()").decode()
    prefixed = "".join(prefix + line for line in traceback.splitlines(keepends=True))
    quote = quote_in(prefixed + "".join(f"wandb: synced file {n}\n" for n in range(2000)))
    assert quote.headline == "MemoryError: no room"
    assert [frame.function for frame in quote.frames] == ["load", "<module>"]
    assert quote.lines[-4:-2] == ("[1994 more lines]", "wandb: synced file 1997")


def test_an_error_that_only_points_above_gives_way():
    cause = output_of("raise MemoryError('no room')")
    pointer = output_of("raise RuntimeError('Engine failed. See root cause above.')")
    assert quote_in(cause + pointer).headline == "MemoryError: no room"


def test_a_deep_traceback_keeps_its_innermost_frames_and_fits_a_failure():
    calls = "\n".join(f"def f{n}(): f{n + 1}()" for n in range(200))
    quote = quote_in(output_of(calls + "\nf0()") + b"bye\n" * 99)
    assert len(quote.lines) <= 20
    assert quote.frames[0].function == "f199"
    assert any("NameError" in line for line in quote.lines)


@pytest.mark.parametrize(
    ("line", "blame"),
    [
        ("RuntimeError: [pair.cc:553] Connection closed by peer [10.0.0.2]:4711", "peer"),
        ("RuntimeError: [pair.cc:537] Read error [::1]:9: Connection reset by peer", "peer"),
        ("DistNetworkError: Failed to recv, got 0 bytes. Connection was likely closed.", "peer"),
        ("ncclRemoteError: A call failed possibly due to a network error", "peer"),
        ("  what():  [enforce fail at pair.cc:456] op.preamble.length <= op.nbytes.", "peer"),
        ("RuntimeError: Timed out waiting 1800000ms for recv operation to complete", "timeout"),
        ("[rank0]:[E301] [Rank 0] Watchdog caught collective operation timeout: Work", "timeout"),
        ("RuntimeError: NCCL operation timed out", "timeout"),
        ("F0104 client.h:77] Terminating process. This indicates that another task died", "peer"),
        ("DistBackendError: NCCL error in: a.cpp:94, unhandled cuda error", "itself"),
        ("DistStoreError: Timed out after 9 seconds waiting for clients. 1/2 joined.", "timeout"),
        ("DistNetworkError: The server socket has failed to listen. EADDRINUSE", "itself"),
        ("ConnectionResetError: [Errno 104] Connection reset by peer", "unclear"),
        ("  what():  CUDA error: an illegal memory access was encountered", "itself"),
        ("thread 'main' panicked at src/main.rs:2:5:", "itself"),
    ],
)
def test_whose_fault_it_sounds_like(line, blame):
    quote = quote_in(f"starting\n{line}\n" + "frame #0: at 0x0 in libc10.so\n" * 60)
    assert quote.blame == blame
    assert line in quote.lines


def test_nccl_gives_its_reason_on_a_later_line():
    message = (
        "NCCL error in: NCCLUtils.cpp:94, unhandled system error\\nncclSystemError: It failed.\\n"
        "Last error:\\nsocketProgress: Connection closed by remote peer node2<4711>"
    )
    assert quote_in(output_of(f"raise RuntimeError('{message}')")).blame == Blame.peer


@pytest.mark.parametrize("between", [0, 300])
def test_a_handled_traceback_is_not_what_aborted_a_process(between):
    handled = output_of("raise OSError('handled')") + b"step\n" * between
    watchdog = b"  what():  [Rank 0] Watchdog caught collective operation timeout: WorkNCCL\n"
    quote = quote_in(handled + watchdog, was_killed=True)
    assert quote.blame == Blame.timeout and "OSError" not in quote.headline
    assert (quote_in(handled, was_killed=True) is None) == bool(between)


def test_the_tail_knows_when_it_was_written_and_has_a_bound(monkeypatch):
    tail = Tail()
    for second in range(1, 5001):
        monkeypatch.setattr("time.time", lambda second=second: second)
        tail.write(b"%099d\n" % second)
    assert [int(line) for line in tail.lines(since=4999)] == [4999, 5000]
    assert len(tail.lines()) == 1311


def test_output_with_no_error_has_no_quote():
    assert quote_in("step 1\nstep 2\n") is None


@pytest.mark.parametrize(
    ("content", "headline"),
    [
        ({"message": {"message": "OSError: a", "extraInfo": {"timestamp": "1"}}}, "OSError: a"),
        ({"message": "OSError: b"}, "OSError: b"),
        ({"message": 7}, None),
        ([], None),
    ],
)
def test_each_shape_of_torchs_error_file(tmp_path, content, headline):
    (file := tmp_path / "error.json").write_text(json.dumps(content))
    quote = from_error_file(file)
    assert (quote and quote.headline) == headline


@pytest.mark.parametrize(
    "content", [None, b"", b'{"message": {"mess', b"\xff", b"[" * 2**21], ids=range(5)
)
def test_an_unfinished_error_file_is_no_error(tmp_path, content):
    if content is not None:
        (tmp_path / "error.json").write_bytes(content)
    assert from_error_file(tmp_path / "error.json") is None
