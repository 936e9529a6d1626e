"""Real launchers as subprocesses, and ways to wait for what they say."""

import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import trio

PATIENCE = 60  # Only a broken test waits this long.
_OUTSIDE = ("TRIO_REPLICA_", "PET_", "SLURM_", "OMPI_", "PMI_", "LWS_", "MASTER_", "OMP_")

# A child that says who it is, and idles.
IDLE = ["sh", "-c", "echo up $$; exec sleep 600"]


def shell(script):
    """`script`, then as `IDLE`, except that its traps run at once."""
    return ["sh", "-c", f"{script}\necho up $$\nwhile :; do sleep 0.2 & wait; done"]


def python(code):
    return [sys.executable, "-I", "-S", "-u", "-c", code]


def clean_environ():
    names = [
        n for n in os.environ if not n.startswith(_OUTSIDE) and n not in ("RANK", "WORLD_SIZE")
    ]
    return {name: os.environ[name] for name in names}


class Process:
    def __init__(self, process):
        self.pid = process.pid
        self.out = self.err = ""
        self._process = process
        self._open_streams = sum(s is not None for s in (process.stdout, process.stderr))
        self._changed = trio.lowlevel.ParkingLot()

    async def read(self, name, stream):
        async with stream:
            async for data in stream:
                setattr(self, name, getattr(self, name) + data.decode(errors="replace"))
                self._changed.unpark_all()
        self._open_streams -= 1
        self._changed.unpark_all()

    def __repr__(self):
        return f"--- stdout\n{self.out[-4000:]}\n--- stderr\n{self.err[-4000:]}"

    @property
    def running(self):
        return self._process.poll() is None

    async def says(self, pattern, count=1, patience=PATIENCE):
        """Wait for the `count`th match on either stream, and return it."""
        with trio.move_on_after(patience):
            while True:
                found = re.findall(pattern, self.out) or re.findall(pattern, self.err)
                if len(found) >= count:
                    return found[count - 1]
                if not self._open_streams:
                    break
                await self._changed.park()
        raise AssertionError(f"never said {pattern!r} {count} time(s)\n{self}")

    async def child(self, count=1):
        return int(await self.says(r"up (\d+)\n", count))

    async def exit_code(self, patience=PATIENCE, may_crash=False):
        with trio.move_on_after(patience):
            code = await self._process.wait()
            while self._open_streams:
                await self._changed.park()
            assert may_crash or "trio/_core" not in self.err, f"it crashed\n{self}"
            return code
        raise AssertionError(f"never exited\n{self}")

    def signal(self, number):
        self._process.send_signal(number)

    async def kill(self):
        self.signal(signal.SIGKILL)
        await self._process.wait()

    def last_words(self):
        return self.err[self.err.rindex("first failure") :]

    async def get(self, path):
        addr = await self.says(r"health endpoints are at http://127.0.0.1:(\d+)")
        return await http(int(addr), path)

    async def status(self):
        return json.loads((await self.get("/status"))[1])


class Lab:
    """Starts processes, and kills whichever of them a test leaves."""

    def __init__(self, nursery, stack):
        self._nursery = nursery
        self._stack = stack
        self.processes = []
        self.addr = f"127.0.0.1:{self.reserve_port()}"

    def reserve_port(self, port=0):
        """Bound but not listening: servers can bind it too, yet it is given to nobody else."""
        holder = self._stack.enter_context(socket.socket())
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
        holder.bind(("127.0.0.1", port))
        return holder.getsockname()[1]

    async def spawn(self, command, env=(), **options):
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        process = await trio.lowlevel.open_process(
            list(map(str, command)), env=clean_environ() | dict(env), **(pipes | options)
        )
        watched = Process(process)
        self.processes.append(watched)
        for name, stream in ("out", process.stdout), ("err", process.stderr):
            if stream:
                self._nursery.start_soon(watched.read, name, stream)
        return watched

    async def cli(self, *args, **options):
        return await self.spawn([sys.executable, "-m", "trio_replica", *args], **options)

    async def run(self, *args, **options):
        return await self.cli("run", *args, **options)

    async def node(self, rank, nnodes, *args, **options):
        return await self.run(
            "--addr", self.addr, "--rank", rank, "--nnodes", nnodes, *args, **options
        )

    async def nodes(self, nnodes, *args, **options):
        return [await self.node(rank, nnodes, *args, **options) for rank in range(nnodes)]


@contextlib.asynccontextmanager
async def open_lab():
    with contextlib.ExitStack() as stack:
        async with trio.open_nursery() as nursery:
            lab = Lab(nursery, stack)
            try:
                yield lab
            finally:
                with trio.move_on_after(PATIENCE, shield=True):
                    for process in lab.processes:
                        print(process)  # pytest shows it if the test failed.
                        await process.kill()
                nursery.cancel_scope.cancel()


async def exit_codes(processes):
    return [await process.exit_code() for process in processes]


async def http(port, path, body=None):
    method = "GET" if body is None else "POST"
    body = (body or "").encode()
    head = f"{method} {path} HTTP/1.0\r\nHost: test\r\nContent-Length: {len(body)}\r\n\r\n"
    with trio.fail_after(PATIENCE):
        async with await trio.open_tcp_stream("127.0.0.1", port) as stream:
            await stream.send_all(head.encode() + body)
            response = b"".join([data async for data in stream]).decode()
    return int(response.split()[1]), response.partition("\r\n\r\n")[2]


def stat(pid):
    """The fields of /proc/PID/stat from the state on, or `None` for a dead process."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except (FileNotFoundError, ProcessLookupError):
        return None
    return None if fields[0] in "ZX" else fields


def alive(pid):
    return stat(pid) is not None


def parent(pid):
    return int(stat(pid)[1])


def resident_mib(pid):
    return int(stat(pid)[21]) * os.sysconf("SC_PAGE_SIZE") / 2**20


async def eventually(condition):
    """For what gives no event, such as a stranger's death or an endpoint's answer."""
    with trio.fail_after(PATIENCE):
        while True:
            result = condition()
            if await result if hasattr(result, "__await__") else result:
                return
            await trio.sleep(0.01)


def run_folder(log_dir):
    """The folder of the only run under `--log-dir`."""
    [run] = {attempt.parent for attempt in log_dir.glob("*/attempt_*")}
    return run
