"""The queue in front of a descriptor: slow readers, stuck readers and failed writes."""

import errno
import os

import trio

from trio_replica_commands.launcher.output.console import (
    PATIENCE_SECONDS,
    STALLED_SECONDS,
    Console,
    Sink,
)


async def test_a_flush_waits_only_so_long_for_a_stuck_reader(autojump_clock):
    sink = Sink(-1, "a pipe")  # Never run, as if stuck in a write.
    sink.write(b"last words\n", "a child")
    await sink.flush()
    assert trio.current_time() == PATIENCE_SECONDS
    assert sink.owed_bytes == 11


async def test_a_flush_waits_for_a_slow_reader_as_long_as_it_reads(mock_clock, nursery):
    read_end, write_end = os.pipe()
    sink = Sink(write_end, "a pipe")
    lines = b"".join(b"%d\n" % number for number in range(40_000))
    sink.write(lines, "a child")
    nursery.start_soon(sink.run)

    async def flush_and_close():
        await sink.flush()
        assert not sink.owed_bytes
        sink.close()

    nursery.start_soon(flush_and_close)
    received = b""
    async with trio.lowlevel.FdStream(read_end) as pipe:
        while True:
            written = sink._written
            if not (data := await pipe.receive_some(8192)):
                break
            received += data
            while sink._written == written < len(lines):  # Its thread takes real time.
                await trio.lowlevel.checkpoint()
            mock_clock.jump(1)
    assert received == lines


async def test_after_a_success_a_reader_may_pause_for_minutes_but_not_for_ever(
    autojump_clock, nursery, caplog
):
    console = Console(animated=False)  # Never run, so only `read_now_and_then` makes progress.
    console.stdout.write(bytes(1000), "a child")
    pause = STALLED_SECONDS - 1

    async def read_now_and_then():
        for _ in range(3):
            await trio.sleep(pause)
            console.stdout._written += 100

    nursery.start_soon(read_now_and_then)
    assert not await console.finish(succeeded=True)
    assert 0 <= trio.current_time() - 3 * pause - STALLED_SECONDS <= 3 * PATIENCE_SECONDS
    assert caplog.messages[-1].endswith("; 700 bytes are lost")


async def test_output_that_cannot_wait_is_dropped_and_counted(nursery, caplog, tmp_path):
    with open(tmp_path / "out", "wb") as file:  # noqa: ASYNC230
        sink = Sink(file.fileno(), "a file")
        for _ in range(38):
            sink.write(bytes(2**20), "a child")
        nursery.start_soon(sink.run)
        await sink.flush()
    assert (tmp_path / "out").stat().st_size == 32 * 2**20
    assert f"dropped {6 * 2**20} bytes" in caplog.text
    assert "dropped" in sink.loss


async def test_writing_goes_on_once_a_disk_has_room_again(nursery, caplog, tmp_path):
    fd = os.open("/dev/full", os.O_WRONLY)
    sink = Sink(fd, "a file")
    nursery.start_soon(sink.run)
    sink.write_own(b"ours\n")
    await sink.flush()
    assert sink.loss is None  # Without a launcher, that line would not exist.
    for _ in range(2):
        sink.write(b"lost\n", "a child")
        await sink.flush()
    with open(tmp_path / "out", "wb") as file:  # noqa: ASYNC230
        os.dup2(file.fileno(), fd, inheritable=False)
    sink.write(b"kept\n", "a child")
    sink.close()
    await sink.flush()
    assert (tmp_path / "out").read_bytes() == b"kept\n"
    assert caplog.messages == [sink.loss] == [f"cannot write a file: {os.strerror(errno.ENOSPC)}"]
