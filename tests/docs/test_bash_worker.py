"""The specification is enough: a worker in bash takes part in a real replica."""

import contextlib
import json
import os
import shutil
import subprocess
from functools import partial

import pytest
import trio

from tests.docs.pages import ROOT
from tests.library.helpers.peers import ASSEMBLED, SEATED, posing_as_leader
from trio_replica import JoinRefused, Listening, RankLost, Refused, open_replica

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("jq"), reason="worker.sh needs jq"),
]


class Bash:
    """Starts worker.sh as rank 1 once the leader listens. Pass `on_event` to the leader."""

    def __init__(self, nursery, variables):
        self._nursery = nursery
        self._variables = variables
        self.done = trio.Event()

    def on_event(self, event):
        if isinstance(event, Listening):
            self.port = event.port
            self.start(self.port)

    def start(self, port):
        self._nursery.start_soon(self._run, port)

    async def _run(self, port):
        process = await trio.run_process(
            ["bash", ROOT / "docs/examples/worker.sh", "127.0.0.1", str(port), "1", "2"],
            env={**os.environ, "NAME": 'a "job"', **self._variables},
            capture_stdout=True,
            stderr=subprocess.STDOUT,
            check=False,
        )
        self.status, self.output = process.returncode, process.stdout.decode()
        self.done.set()

    @property
    def verdict(self):
        return json.loads(self.output.splitlines()[-1].removeprefix("verdict: "))


@contextlib.asynccontextmanager
async def bash_worker(**variables):
    with trio.fail_after(60):
        async with trio.open_nursery() as nursery:
            yield Bash(nursery, variables)


open_rank = partial(open_replica, nnodes=2, name='a "job"')
open_leader = partial(open_rank, "127.0.0.1:0", rank=0)


@pytest.mark.parametrize(
    ("variables", "secret"),
    [
        ({}, None),
        ({"TRIO_REPLICA_NO_SECRET": "1"}, False),
        ({"TRIO_REPLICA_SECRET": "\ufeffsésame\r\n"}, "sésame"),
        ({"TRIO_REPLICA_SECRET": "long " * 20}, "long " * 20),
    ],
    ids=["own file", "open", "secret", "long"],
)
async def test_it_joins_and_finishes(variables, secret):
    async with (
        bash_worker(**variables) as bash,
        open_leader(on_event=bash.on_event, secret=secret, attempt=3) as replica,
    ):
        replica.request_stop()
        await replica.finish()
    assert f'assembled: {{"id":"{replica.id}","attempt":3}}' in bash.output
    assert (bash.status, bash.verdict["kind"]) == (0, "finished")


async def test_it_beats_keeps_its_seat_and_reports_the_verdict():
    async with bash_worker() as bash:
        with pytest.raises(RankLost, match="no more memory"):
            async with open_leader(on_event=bash.on_event, silence_timeout=2) as replica:
                with pytest.raises(JoinRefused, match="alive"):  # It has answered a ping.
                    async with open_rank(f"127.0.0.1:{bash.port}", rank=1):
                        pass
                await trio.sleep(2.5)
                replica.fail("no more memory\x1b[2J")
    assert bash.verdict == {"kind": "raised", "rank": 0, "detail": "no more memory\x1b[2J"}
    assert bash.status == 1 and "\x1b" not in bash.output


async def test_it_is_refused_with_the_wrong_secret():
    events = []

    async def lead():
        def on_event(event):
            events.append(event)
            bash.on_event(event)

        async with open_leader(on_event=on_event, secret="right"):
            pytest.fail("it was seated")

    async with bash_worker(TRIO_REPLICA_SECRET="wrong") as bash, trio.open_nursery() as nursery:
        nursery.start_soon(lead)
        await bash.done.wait()
        nursery.cancel_scope.cancel()
    assert bash.status == 1 and bash.output.startswith('refused: {"reason":"secret"')
    assert any(isinstance(event, Refused) for event in events)


async def test_it_blames_a_silent_leader():
    [listener] = await trio.open_tcp_listeners(0, host="127.0.0.1")
    async with listener, bash_worker(SILENCE_TIMEOUT="1", TRIO_REPLICA_NO_SECRET="1") as bash:
        bash.start(listener.socket.getsockname()[1])
        async with await listener.accept() as stream:
            await stream.send_all(
                b'{"type":"seated","version":1,"host":"node0","pid":1,"silence_timeout":10}\n'
                b'{"type":"assembled","id":"a","attempt":0}\n'
            )
            heard = b"".join([data async for data in stream])
    assert json.loads(heard.splitlines()[-1]) == {"type": "leave", "kind": "silent"}
    assert (bash.status, bash.verdict["kind"], bash.verdict["rank"]) == (1, "silent", 0)


async def test_it_dials_again_after_a_hang_up_but_takes_only_a_challenge_for_hello():
    hellos = []

    async def script(worker):
        hellos.append(await worker.receive())
        await (worker.stream.send_eof() if len(hellos) == 1 else worker.send(SEATED, ASSEMBLED))

    async with posing_as_leader(script) as addr, bash_worker(TRIO_REPLICA_SECRET="x") as bash:
        bash.start(addr.rpartition(":")[2])
    assert [hello["type"] for hello in hellos] == ["hello", "hello"]
    assert (bash.status, bash.output) == (1, "the leader did not ask for the secret\n")


async def test_its_wait_for_an_answer_ends_at_its_deadline():
    async def say_nothing(worker):
        await worker.receive_all()

    variables = {"TIMEOUT": "1", "TRIO_REPLICA_SECRET": "x"}
    async with posing_as_leader(say_nothing) as addr, bash_worker(**variables) as bash:
        bash.start(addr.rpartition(":")[2])
    assert (bash.status, bash.output) == (1, f"could not join the leader at {addr} within 1 s\n")


async def test_in_another_home_it_names_the_file_at_once(tmp_path):
    async def say_nothing(worker):
        await worker.receive_all()

    variables = {"XDG_CONFIG_HOME": str(tmp_path)}
    async with posing_as_leader(say_nothing) as addr, bash_worker(**variables) as bash:
        bash.start(addr.rpartition(":")[2])
    assert bash.status == 1
    assert f"{tmp_path}/trio-replica/secret" in bash.output and "TRIO_REPLICA_SECRET" in bash.output
