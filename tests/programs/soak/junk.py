"""Send junk to a leader on loopback while it assembles, and again while it serves.

A leader of four ranks gets 10,000 connections while one worker is missing, and 10,000 more while
the ranks run collectives. They bring HTTP, random bytes, false TLS, endless lines, deep nesting,
resets, other jobs and other versions, and up to 500 at a time stay open in silence. The last worker
joins while those are there.
"""

import argparse
import itertools
import json
import logging
import multiprocessing
import random
import socket
import struct
import tempfile
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import trio

from tests.programs.soak.processes import (
    HANG_SECONDS,
    Processes,
    descriptors,
    report,
    require,
    resident_mib,
    settle,
)
from trio_replica import Dropped, Joined, open_replica, query_status

NNODES = 4
ROUNDS = 4
SILENT_AT_ONCE = 500  # More than the leader has room for.
FLAT_MIB = 2


def join(**changes):
    fields = {"version": 1, "rank": NNODES - 1, "nnodes": NNODES, "silence_timeout": 10}
    return json.dumps({"type": "join", "host": "junk", "pid": 1, **fields, **changes}).encode()


def kinds_of_junk(secret):
    """For each kind, what to send and how to end: wait to be dropped, reset, or stay."""
    noise = random.Random(0).randbytes(2000)
    return [
        (b"", "wait"),
        (b"", "reset"),
        (b"", "stay"),
        (join()[:40], "stay"),
        (b"GET /health HTTP/1.1\r\nHost: leader\r\n\r\n", "wait"),
        (noise, "wait"),
        (b"{" + noise + b"\n", "wait"),
        (b"\x16\x03\x01" + noise, "wait"),
        (b'{"endless": "' + b"x" * 200_000, "wait"),
        (b'{"deep":' + b"[" * 50_000 + b"\n", "wait"),
        (b'{"type": "leave", "kind": "shutdown"}\n', "wait"),
        (b'{"type": "hello", "version": 1, "rank": 1, "nonce": "%s"}\n' % (b"0" * 32), "reset"),
        (join(version=99) + b"\n", "wait"),
        (join(name="" if secret else "another job") + b"\n", "wait"),
    ]


class Flood:
    def __init__(self, address, secret):
        self._address = address
        self._kinds = itertools.cycle(kinds_of_junk(secret))
        self._silent = deque()

    def send(self, count):
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(self._connect, itertools.islice(self._kinds, count)))

    def _connect(self, kind):
        data, ending = kind
        sock = socket.create_connection(self._address, HANG_SECONDS)
        try:
            sock.sendall(data)
            if ending == "reset":
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            elif ending == "wait":
                with suppress(OSError):  # It may have dropped us already.
                    sock.shutdown(socket.SHUT_WR)
                while sock.recv(65536):
                    pass
        except ConnectionError:
            pass
        if ending == "stay":
            self._silent.append(sock)
            if len(self._silent) > SILENT_AT_ONCE:
                self._silent.popleft().close()
        else:
            sock.close()

    def close(self):
        while self._silent:
            self._silent.pop().close()


def run_rank(addr, rank, secret, log, gate):
    def on_event(event):
        if rank == 0 and isinstance(event, Joined):
            report(joined=event.pid)
        assert not isinstance(event, Dropped), event

    async def serve():
        options = {"rank": rank, "nnodes": NNODES, "secret": secret, "on_event": on_event}
        async with open_replica(addr, timeout=3600, **options) as replica:
            while True:
                assert await replica.all_gather(rank) == list(range(NNODES))
                await trio.sleep(0.1)

    if rank == 0:
        logging.basicConfig(stream=log, level=logging.DEBUG)
    if rank == NNODES - 1:
        gate.wait()
    trio.run(serve)


def soak(processes, log, secret, connections):
    gate = multiprocessing.Event()
    pids = [
        processes.fork(run_rank, processes.addr, rank, secret, log, gate) for rank in range(NNODES)
    ]
    leader, flood = pids[0], Flood((processes.host, processes.port), secret)
    joined = {processes.next_report()["joined"] for _ in pids[1:-1]}
    require(joined == {*pids[1:-1]}, f"a false join: {joined}")
    calm, sizes = descriptors(leader), [resident_mib(leader)]

    def endure(state, seated):
        began = time.monotonic()
        for _ in range(ROUNDS):
            flood.send(connections // ROUNDS)
            sizes.append(resident_mib(leader))
        require((facts := processes.poll(0)) is None, f"a false join: {facts}")
        status = trio.run(lambda: query_status(processes.addr, secret=secret))
        require((status.state, [rank.pid for rank in status.ranks]) == (state, seated), status)
        print(f"{state}: {connections} connections in {time.monotonic() - began:.1f} s")

    endure("assembling", pids[:-1])
    gate.set()  # The silent connections are still there.
    require(processes.next_report() == {"joined": pids[-1]}, "a false join")
    endure("running", pids)
    settle(lambda: descriptors(leader) != calm + 1 and "the leader keeps junk connections open")
    flood.close()
    log.seek(0)
    print(f"no false join or loss; {len(log.readlines())} log lines at DEBUG")
    shown = " ".join(f"{size:.1f}" for size in sizes)
    print(f"the leader's MiB, at first and after each {connections // ROUNDS}: {shown}")
    # The first round fills the room for strangers and the allocator's pools.
    require(max(sizes) - sizes[1] < FLAT_MIB, "memory grows")


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.programs.soak.junk", description=__doc__)
    parser.add_argument("--connections", type=int, default=10_000, help="in each phase")
    parser.add_argument("--secret", action="store_true", help="set one, and send flawless joins")
    args = parser.parse_args()
    with tempfile.TemporaryFile("a+") as log, Processes() as processes:
        soak(processes, log, "a secret" if args.secret else False, args.connections)


if __name__ == "__main__":
    main()
