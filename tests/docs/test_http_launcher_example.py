"""docs/examples/http_launcher.py with real processes on loopback."""

import contextlib
import socket
import sys
from functools import partial

import httpx
import pytest
import trio
from test_http_launcher import CORPUS

from tests.commands.launcher.harness import clean_environ
from tests.docs.pages import ROOT

LAUNCHER = ROOT / "docs/examples/http_launcher.py"


def free_addresses(count):
    with contextlib.ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [f"127.0.0.1:{sock.getsockname()[1]}" for sock in held]


async def kill(process):
    process.kill()


@pytest.mark.slow
async def test_the_whole_story_with_real_processes(tmp_path):
    corpus = tmp_path / "corpus.txt"
    corpus.write_text(CORPUS)
    addr, *binds = free_addresses(3)
    environ = clean_environ() | {"TRIO_REPLICA_ADDR": addr, "TRIO_REPLICA_NNODES": "2"}
    client = httpx.AsyncClient(base_url=f"http://{binds[0]}", trust_env=False)

    async def start(rank):
        command = [sys.executable, LAUNCHER, corpus, tmp_path / "state.json", binds[rank]]
        env = environ | {"TRIO_REPLICA_RANK": str(rank)}
        run = partial(trio.run_process, command, env=env, check=False, deliver_cancel=kill)
        return await nursery.start(run)

    async def wait_until_healthy():
        while True:
            with contextlib.suppress(httpx.ConnectError):
                if (await client.get("/health")).status_code == 200:
                    return
            await trio.sleep(0.05)

    with trio.fail_after(60):
        async with client, trio.open_nursery() as nursery:
            leader, worker = await start(0), await start(1)
            await wait_until_healthy()
            assert (await client.get("/count/a")).json() == {"count": 7, "serial": 1}

            worker.kill()
            assert (await client.get("/count/a")).status_code == 503
            worker = await start(1)
            await wait_until_healthy()
            assert (await client.get("/count/b")).json() == {"count": 4, "serial": 2}

            worker.terminate()
            assert [await leader.wait(), await worker.wait()] == [0, 0]
