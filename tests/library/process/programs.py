"""Small programs to run as children, and ways to see what became of them."""

import ctypes
import os
import signal
from contextlib import asynccontextmanager, contextmanager, suppress
from subprocess import PIPE

import pytest
import trio

from tests.commands.launcher.harness import PATIENCE, python
from trio_replica import open_child

IDLE = ["sleep", "600"]

# Four processes that ignore SIGTERM: the child, a grandchild, one in a session of its own, and a
# daemon with no parent and no environment. Each prints its pid.
SCATTERED = python("""
import os, signal, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
if os.fork() == 0 and os.fork() == 0:
    os.setsid()
    if os.fork() == 0:
        if os.fork():
            os._exit(0)
        os.execve("/bin/sh", ["sh", "-c", "echo $$; exec sleep 600"], {})
    os.wait()
os.write(1, b"%d\\n" % os.getpid())
time.sleep(600)
""")


async def read_line(stream):
    line = b""
    with trio.fail_after(PATIENCE):
        while not line.endswith(b"\n"):
            byte = await stream.receive_some(1)
            assert byte, f"the output ended after {line!r}"
            line += byte
    return line.decode().strip()


async def read_pids(stream, count):
    return [int(await read_line(stream)) for _ in range(count)]


async def read_all(stream):
    with trio.fail_after(PATIENCE):
        return b"".join([data async for data in stream])


async def output_of(command, **options):
    async with open_child(command, stdout=PIPE, **options) as child:
        return await read_all(child.stdout)


@asynccontextmanager
async def plain_process(command, **options):
    """A process that `open_child` knows nothing of."""
    process = await trio.lowlevel.open_process(command, stdout=PIPE, **options)
    try:
        yield process
    finally:
        process.kill()
        with trio.CancelScope(shield=True):
            await process.wait()
            await process.stdout.aclose()


def kill(pid):
    with suppress(ProcessLookupError):
        os.kill(pid, signal.SIGKILL)


@contextmanager
def held_at_exit(pid):
    """As a debugger or a driver can: the process takes SIGKILL, and then does not finish dying."""
    seize, detach, trace_exit = 0x4206, 17, 0x40
    ptrace = ctypes.CDLL(None, use_errno=True).ptrace
    ptrace.argtypes = [ctypes.c_long] * 4
    if ptrace(seize, pid, 0, trace_exit) != 0:
        pytest.skip(f"ptrace is not allowed here: {os.strerror(ctypes.get_errno())}")
    try:
        yield
    finally:
        ptrace(detach, pid, 0, 0)
