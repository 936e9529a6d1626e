"""What a child writes, and where it is, are for the job's owner. The health port is for anyone."""

import json
import os
import re
import socket
import sys

import pytest
import trio

from tests.commands.launcher.blame.recorders import fake_all_reduce
from tests.commands.launcher.harness import IDLE, eventually, python
from tests.commands.launcher.readiness.engines import Engine
from tests.commands.launcher.readiness.test_probe import HEALTH, why_not_ready
from tests.library.helpers.story import results, simulate, start
from trio_replica.launching import Address
from trio_replica_commands.launcher.readiness import owners
from trio_replica_commands.launcher.readiness.tally import Tally

PASSWORD = "hunter2"
FIRST_ATTEMPT = '[ "$TORCHELASTIC_RESTART_COUNT" = 0 ]'

linux = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc/net/tcp")


async def shows_no_password(nodes):
    """The password is in each log, so the launchers did have it to give away."""
    for node in nodes:
        await node.says(PASSWORD)
        for path in "/status", "/readyz", "/metrics":
            assert PASSWORD not in (await node.get(path))[1]


async def last_failure(node):
    async def has_one():
        return (await node.status())["last_failure"]

    await eventually(has_one)
    return await has_one()


@pytest.mark.slow
async def test_a_childs_error_is_not_shown(lab):
    fails = f"echo OSError: cannot log in with {PASSWORD} >&2; exit 7"
    script = f"if {FIRST_ATTEMPT} && [ $RANK = 1 ]; then {fails}; fi; exec sleep 600"
    nodes = await lab.nodes(2, HEALTH, "--max-restarts=1", "sh", "-c", script)
    failures = [await last_failure(node) for node in nodes]
    await shows_no_password(nodes)
    host = socket.gethostname()
    expected = {
        "message": f"node 1 on {host}: RANK 1 failed; see the launcher's log",
        "kind": "child",
        "rank": 1,
        "host": host,
        "child_rank": 1,
        "exit_code": 7,
        "suspects": [],
    }
    assert failures == [expected] * 2


@pytest.mark.slow
async def test_a_hung_childs_stack_is_not_shown(lab, tmp_path):
    script = tmp_path / "train.py"
    script.write_text(
        f"import os, time; {fake_all_reduce(tmp_path)}\n"
        f"def {PASSWORD}(): time.sleep(600)\n"
        "print('up', os.getpid(), flush=True)\n"
        f"{PASSWORD}() if os.environ['RANK'] == '2' else all_reduce()\n"
    )
    options = [HEALTH, "--max-restarts=100", "--hang-timeout=3", "--nproc-per-node=3"]
    node = await lab.run(*options, script)
    failure = await last_failure(node)
    await shows_no_password([node])
    assert failure["kind"] == "hang"
    assert failure["suspects"] == [{"rank": 2, "node": 0, "host": socket.gethostname()}]


@pytest.mark.slow
async def test_the_output_of_a_check_before_the_attempt_is_not_shown(lab):
    options = [HEALTH, "--max-restarts=1"]
    leader = await lab.node(0, 2, *options, *IDLE)
    await lab.node(1, 2, *options, f"--before-attempt=echo {PASSWORD} >&2; exit 3", *IDLE)
    failure = await last_failure(leader)
    await shows_no_password([leader])
    assert (failure["kind"], failure["rank"], failure["exit_code"]) == ("before-attempt", 1, 3)


@pytest.mark.slow
async def test_a_probe_commands_output_is_not_shown_on_any_node(lab):
    probe = f"--probe-command=echo {PASSWORD}; exit 4"
    nodes = [
        await lab.node(0, 3, "--serve", HEALTH, *IDLE),
        await lab.node(1, 3, "--serve", HEALTH, probe, "--probe-on=all", *IDLE),
        await lab.node(2, 3, "--serve", HEALTH, *IDLE),
    ]
    for node in nodes:
        await why_not_ready(node, "on node 1, --probe-command: exit code 4")
    await shows_no_password(nodes)


@pytest.mark.slow
async def test_a_probes_answer_and_url_are_not_shown(lab, nursery):
    engine = await Engine().start(nursery)
    engine.status, engine.text = 500, f"cannot log in with {PASSWORD}"
    options = ["--serve", HEALTH, f"--probe={engine.url}?key={PASSWORD}"]
    nodes = await lab.nodes(2, *options, *IDLE)
    for node in nodes:
        await why_not_ready(node, "status 500")
    await shows_no_password(nodes)
    assert (await nodes[1].status())["not_ready"] == "on node 0, --probe: status 500"


@pytest.mark.slow
async def test_an_answer_that_is_not_http_is_not_shown(lab, nursery):
    async def answer(stream):
        await stream.receive_some()
        await stream.send_all(f"{PASSWORD}\r\n\r\n".encode())

    (listener,) = await trio.open_tcp_listeners(0, host="127.0.0.1")
    nursery.start_soon(trio.serve_listeners, answer, [listener])
    url = f"http://127.0.0.1:{listener.socket.getsockname()[1]}/"
    node = await lab.run("--serve", HEALTH, f"--probe={url}", *IDLE)
    await why_not_ready(node, "bad HTTP")
    await shows_no_password([node])


@pytest.mark.slow
async def test_a_probe_that_ended_an_attempt_is_not_quoted(lab):
    probe = f"--probe-command={FIRST_ATTEMPT} || exec sleep 600; echo {PASSWORD}; exit 1"
    options = ["--serve", HEALTH, "--max-restarts=100", "--startup-timeout=2"]
    node = await lab.run(*options, probe, *IDLE)
    assert (await last_failure(node))["kind"] == "probe"
    await shows_no_password([node])


@linux
@pytest.mark.slow
async def test_the_name_that_a_server_gave_itself_is_not_shown(lab):
    port = lab.reserve_port()
    leftover = await lab.spawn(
        python(
            "import http.server as http\n"
            f"with open('/proc/self/comm', 'w') as name: name.write('{PASSWORD}')\n"
            "class Passes(http.BaseHTTPRequestHandler):\n"
            "    def do_GET(self): self.send_response(204); self.end_headers()\n"
            f"server = http.HTTPServer(('127.0.0.1', {port}), Passes)\n"
            "print('listening'); server.serve_forever()"
        )
    )
    await leftover.says("listening")
    node = await lab.run("--serve", HEALTH, f"--probe=http://127.0.0.1:{port}/", *IDLE)
    await why_not_ready(node, f"(pid {leftover.pid}), which was there before")
    await shows_no_password([node])


async def test_a_reason_in_a_form_that_we_do_not_know_is_only_for_the_log(autojump_clock):
    async def leader(replica):
        tally = Tally(replica)
        tally.set_own_problem(None)
        with trio.move_on_after(5):
            await tally.exchange_news()
        await replica.finish()
        return tally.why_not_ready()

    async def another_release(replica):
        await replica.channel("ready").send(PASSWORD, to=0)
        await replica.finish()

    async with simulate(2) as sim:
        reason, _ = await results(start(sim, leader, another_release))
    assert reason.full == f"on node 1, {PASSWORD}"
    assert reason.public == "on node 1, see the launcher's log"


# /stacks

# It becomes the user only now, since that user may not be allowed to run our Python.
_CLIENT = """
import json, os, socket, sys, encodings.idna
host, port, uid = sys.argv[1:]
os.setuid(int(uid))
with socket.create_connection((host, int(port))) as stream:
    stream.sendall(b"GET /stacks HTTP/1.0\\r\\n\\r\\n")
    response = b"".join(iter(lambda: stream.recv(65536), b"")).decode()
print(json.dumps([int(response.split()[1]), response.partition("\\r\\n\\r\\n")[2]]))
"""


async def get_stacks(lab, host, port, uid, on=lambda *argv: argv):
    client = await lab.spawn(on(*python(_CLIENT), host, port, uid))
    assert await client.exit_code() == 0
    return json.loads(client.out)


async def port_once_running(node):
    await node.child()
    return await node.says(r"health endpoints are at http://\S+:(\d+)")


@linux
@pytest.mark.slow
@pytest.mark.parametrize("host", ["127.0.0.1", "::ffff:127.0.0.1"])
async def test_the_owner_gets_the_stacks(lab, host):
    port = await port_once_running(await lab.run(HEALTH, *IDLE))
    status, text = await get_stacks(lab, host, port, os.geteuid())
    assert status == 200 and re.search(r"RANK 0", text)


@linux
async def test_a_socket_that_has_been_closed_or_is_not_here_has_no_user():
    with socket.create_server(("127.0.0.1", 0)) as server:
        ours = Address(*server.getsockname())
        client = socket.create_connection(ours)
        accepted, peer = server.accept()
        with client, accepted:
            theirs = Address(*peer)
            assert await owners.user_at(theirs, ours) == os.geteuid()
            assert await owners.user_at(Address("127.0.0.2", theirs.port), ours) is None
            assert await owners.user_at(theirs, Address("127.0.0.2", ours.port)) is None
            client.close()
            assert await owners.user_at(theirs, ours) is None


async def test_without_proc_no_user_is_known(monkeypatch, tmp_path):
    monkeypatch.setattr(owners, "_PROC", tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as server:
        ours = Address(*server.getsockname())
        with socket.create_connection(ours) as client:
            assert await owners.user_at(Address(*client.getsockname()), ours) is None
