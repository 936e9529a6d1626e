"""The secret and TLS, through real `trio-replica` processes."""

import json
import os
import subprocess
import sys
from functools import partial

import pytest
import trio
import trustme

from tests.commands import invoking
from tests.library.helpers.fixtures import no_ambient_secret  # noqa: F401
from tests.library.helpers.peers import JOIN, RawPeer
from trio_replica import Joined, open_replica

SECRET = "correct horse"
COMMAND = [sys.executable, "-m", "trio_replica"]
# A child may open a replica of its own, so it is given the secret too.
CHILD = ["sh", "-c", 'test "$TRIO_REPLICA_SECRET" = "$(cat secret)"']


def status(*args):
    result = invoking.invoke("status", *args, "--timeout=60")
    assert SECRET not in result.output
    return result.exit_code, result.output


def test_a_secret_and_certificates_guard_run_and_status(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    authority = trustme.CA()
    authority.cert_pem.write_to_path("ca.pem")
    for name in "127.0.0.1", "worker":
        certificate = authority.issue_cert(name)
        certificate.cert_chain_pems[0].write_to_path(f"{name}.pem")
        certificate.private_key_pem.write_to_path(f"{name}.key")
    (tmp_path / "secret").write_text(f"{SECRET}\n")
    (tmp_path / "guess").write_text("a guess\n")

    def tls(name):
        return ["--tls-ca=ca.pem", f"--tls-cert={name}.pem", f"--tls-key={name}.key"]

    run = [*COMMAND, "run", "--nnodes=2", "--timeout=60", "--log-format=json"]
    as_leader = ["--rank=0", "--addr=127.0.0.1:0", "--secret-file=secret", *tls("127.0.0.1")]
    with subprocess.Popen([*run, *as_leader, *CHILD], stderr=subprocess.PIPE, text=True) as leader:
        try:
            addr = next(line["addr"] for line in map(json.loads, leader.stderr) if "addr" in line)
            for flags, cause in (
                (["--secret-file=secret"], "the leader uses TLS"),
                (["--secret-file=secret", "--tls-ca=ca.pem"], "certificate required"),
                (tls("worker"), "the leader has a secret"),
                (["--secret-file=guess", *tls("worker")], "secret is not the leader's"),
            ):
                code, output = status(addr, *flags)
                assert code == 1 and cause in output
            code, output = status(addr, "--secret-file=secret", *tls("worker"))
            assert code == 0 and "assembling, 1 of 2 nodes" in output

            worker = subprocess.run(
                [*run, "--rank=1", f"--addr={addr}", *tls("worker"), *CHILD],
                env=os.environ | {"TRIO_REPLICA_SECRET": SECRET},
                capture_output=True,
                text=True,
                timeout=60,
            )
            logs = worker.stderr + leader.stderr.read()
            assert (worker.returncode, leader.wait(60)) == (0, 0), logs
            assert SECRET not in logs
        finally:
            leader.kill()


@pytest.mark.parametrize("flags", [[], ["--json"]])
async def test_status_shows_a_peers_host_as_text(flags):
    send, events = trio.open_memory_channel(100)

    async def lead():
        options = {"secret": False, "on_event": send.send_nowait}
        async with open_replica("127.0.0.1:0", rank=0, nnodes=3, **options):
            pass

    async with trio.open_nursery() as nursery:
        nursery.start_soon(lead)
        listening = await events.receive()
        async with await trio.open_tcp_stream(listening.host, listening.port) as stream:
            host = "[bold]:bell:\x1b[2J\nforged\x9b\u202e"
            await RawPeer(stream).send(JOIN | {"nnodes": 3, "host": host})
            while not isinstance(await events.receive(), Joined):
                pass
            ask = partial(status, listening.addr, "--no-secret", *flags)
            code, output = await trio.to_thread.run_sync(ask)
        nursery.cancel_scope.cancel()
    assert code == 0 and "[bold]:bell:" in output and "\\nforged" in output
    assert output.replace("\n", "").isprintable()
