"""The same stories, with the same programs, on real processes and on simulated ones.

For a real process this file is run as a script, and hands the program its real streams.
"""

import os
import signal
import sys
from functools import partial
from signal import SIGCONT, SIGHUP, SIGINT, SIGKILL, SIGSTOP, SIGTERM
from subprocess import DEVNULL, PIPE, STDOUT
from types import SimpleNamespace

import pytest
import trio
import trio.testing

from trio_replica import open_child
from trio_replica.testing import open_simulation, run

# The programs


async def idle(process):
    await process.stdout.send_all(b"ready")
    await trio.sleep_forever()


async def stubborn(process):
    with trio.open_signal_receiver(SIGTERM):
        await idle(process)


async def saver(process):
    """Asked to stop, it writes more than a pipe holds."""
    with trio.open_signal_receiver(SIGTERM) as signals:
        await process.stdout.send_all(b"ready")
        await anext(signals)
        await process.stdout.send_all(bytes(300_000) + b"saved")
    return 3


async def cat(process):
    async for data in process.stdin:
        await process.stdout.send_all(data)
    await process.stderr.send_all(b"!")


async def flood(process):
    try:
        while True:
            await process.stdout.send_all(bytes(1000))
    except trio.BrokenResourceError:
        return 4


async def wrapper(process):
    async with open_child(command("stubborn")):
        await trio.sleep_forever()


def command(program):
    return [sys.executable, __file__, program]


async def python(process):
    return await globals()[process.argv[2]](process)


# The stories


async def everything(stream):
    return b"".join([data async for data in stream])


async def signalled(program, *numbers, **options):
    async with open_child(command(program), stdout=PIPE, stderr=DEVNULL, **options) as child:
        await child.stdout.receive_some()
        for number in numbers:
            child.send_signal(number)
            await trio.sleep(0.1)
        early = child.returncode
        if SIGINT in numbers or SIGCONT in numbers:
            early = await child.wait()
    return early, child.returncode, (await everything(child.stdout))[-5:]


async def stopped_at_once():
    async with open_child(command("stubborn")) as child:
        pass
    return child.returncode


async def echoed():
    async with open_child(command("cat"), stdin=PIPE, stdout=PIPE, stderr=STDOUT) as child:
        await child.stdin.send_all(b"hello")
        await child.stdin.aclose()
        return await everything(child.stdout), await child.wait()


async def filled():
    async def fill():
        while True:
            await child.stdin.send_all(bytes(4096))
            sent.append(4096)

    sent = []
    async with open_child(command("idle"), stdin=PIPE, stdout=PIPE) as child:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(fill)
            await trio.testing.wait_all_tasks_blocked()
            nursery.cancel_scope.cancel()
        child.kill()
        await child.wait()
        with pytest.raises(trio.BrokenResourceError):
            await child.stdin.send_all(b"more")
        return sum(sent)


async def hung_up():
    async with open_child(command("flood"), stdout=PIPE) as child:
        await child.stdout.receive_some()
        await child.stdout.aclose()
        return await child.wait()


async def between_files():
    with open("in", "rb") as source, open("out", "wb") as sink:  # noqa: ASYNC230
        async with open_child(command("cat"), stdin=source, stdout=sink, stderr=sink) as child:
            await child.wait()
    with open("out", "rb") as result:  # noqa: ASYNC230
        return result.read()


async def missing(argv, cwd):
    with pytest.raises(FileNotFoundError) as caught:
        async with open_child(argv, cwd=cwd):
            pass
    return caught.value.filename


STORIES = {
    "the block's end": (lambda: signalled("idle"), (None, -SIGTERM, b"")),
    "no time for a receiver": (stopped_at_once, -SIGTERM),
    "the grace": (lambda: signalled("stubborn", grace=0.2), (None, -SIGKILL, b"")),
    "unread output": (lambda: signalled("saver"), (None, 3, b"saved")),
    "stopped": (lambda: signalled("saver", SIGSTOP), (None, 3, b"saved")),
    "pending": (lambda: signalled("idle", SIGSTOP, SIGHUP, SIGCONT), (-SIGHUP, -SIGHUP, b"")),
    "ignored": (lambda: signalled("idle", SIGHUP, ignore_signals=[SIGHUP]), (None, -SIGTERM, b"")),
    "Ctrl-C": (lambda: signalled("idle", SIGINT), (-SIGINT, -SIGINT, b"")),
    "a grandchild": (lambda: signalled("wrapper"), (None, -SIGTERM, b"")),
    "echo": (echoed, (b"hello!", 0)),
    "a full pipe": (filled, 65536),
    "a broken pipe": (hung_up, 4),
    "files": (between_files, b"text!"),
    "no program": (lambda: missing(["./nothing"], None), "./nothing"),
    "no folder": (lambda: missing(command("idle"), "nowhere"), "nowhere"),
}


@pytest.mark.parametrize("world", ["simulated", pytest.param("real", marks=pytest.mark.slow)])
@pytest.mark.parametrize(("story", "outcome"), STORIES.values(), ids=STORIES)
def test_both_worlds_agree(story, outcome, world, tmp_path, monkeypatch, request):
    async def simulated():
        async with open_simulation(1) as sim:
            sim.program(sys.executable, python)
            return await sim.start(0, story).wait()

    async def real():
        with trio.fail_after(60):
            return await story()

    # A background job or `nohup` ignores these, and a real child would inherit that.
    for number, handler in (SIGINT, signal.default_int_handler), (SIGHUP, signal.SIG_DFL):
        request.addfinalizer(partial(signal.signal, number, signal.signal(number, handler)))
    (tmp_path / "in").write_text("text")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(os.path.abspath, sys.path)))
    monkeypatch.chdir(tmp_path)
    assert (trio.run(real) if world == "real" else run(simulated, seed=0)) == outcome


async def main():
    stdin, stdout, stderr = (trio.lowlevel.FdStream(os.dup(fd)) for fd in range(3))
    return await python(
        SimpleNamespace(argv=[sys.executable, *sys.argv], stdin=stdin, stdout=stdout, stderr=stderr)
    )


if __name__ == "__main__":
    sys.exit(trio.run(main))
