"""Only its owner gets in: where the secret comes from when nobody gives one."""

import os
import stat
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager

import pytest
import trio

from tests.commands.launcher.conftest import invoke, lab  # noqa: F401
from tests.commands.launcher.harness import exit_codes
from tests.library.helpers.fixtures import no_ambient_secret  # noqa: F401
from tests.library.helpers.peers import JOIN, RawPeer, finishing
from tests.library.net.test_tls import CA, client, server
from trio_replica import JoinRefused, Listening, open_replica, query_status
from trio_replica._config.secret import chosen_secret, own_file, read_own_file
from trio_replica.testing import open_simulation

SECRET, NO_SECRET = "TRIO_REPLICA_SECRET", "TRIO_REPLICA_NO_SECRET"


@pytest.fixture(autouse=True)
def own(monkeypatch, tmp_path):
    """The path of the user's own file, in a home that is still empty."""
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "home"))
    return tmp_path / "home" / "trio-replica" / "secret"


@asynccontextmanager
async def leading(**options):
    """Yield the address of a leader that waits for one worker."""

    async def lead(task_status):
        def on_event(event):
            if isinstance(event, Listening):
                task_status.started(event.addr)

        await finishing(addr="127.0.0.1:0", rank=0, nnodes=2, on_event=on_event, **options)()

    with trio.fail_after(60):
        async with trio.open_nursery() as nursery:
            yield await nursery.start(lead)
            nursery.cancel_scope.cancel()


async def join(addr, **options):
    return await finishing(addr=addr, rank=1, nnodes=2, **options)()


async def test_ranks_of_one_user_meet_with_nothing_set_up(own):
    async with leading() as addr:
        assert (await query_status(addr)).missing == (1,)
        await join(addr)
    assert stat.S_IMODE(own.stat().st_mode) == 0o600
    assert len(own.read_text().strip()) == 64
    assert os.listdir(own.parent) == ["secret"]


@pytest.mark.parametrize("request_", [JOIN, {"type": "query", "version": 1}], ids=["join", "query"])
async def test_a_stranger_is_refused_and_learns_nothing(own, request_):
    async with leading(name="our job", config={"token": "hunter2"}) as addr:
        host, _, port = addr.partition(":")
        async with await trio.open_tcp_stream(host, int(port)) as stream:
            await (stranger := RawPeer(stream)).send(request_)
            [answer] = await stranger.receive_all()
    assert (answer["type"], answer["reason"]) == ("refused", "secret")
    assert not any(word in str(answer) for word in ("our job", "hunter2", str(own)))


@pytest.mark.parametrize("cure", ["copy", "variable"])
async def test_another_home_is_refused_and_both_sides_say_what_to_do(
    own, log, monkeypatch, tmp_path, cure
):
    async with leading() as addr:
        monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "other"))
        other = tmp_path / "other" / "trio-replica" / "secret"
        with pytest.raises(JoinRefused) as refused:
            await join(addr)
        for file, text in (other, str(refused.value)), (own, log.text):
            assert str(file) in text and "Each machine has its own" in text
            assert "Copy one such file" in text and SECRET in text
            assert file.read_text().strip() not in text
        if cure == "copy":
            other.write_bytes(own.read_bytes())
        else:
            monkeypatch.setenv(SECRET, own.read_text())
        await join(addr)


async def test_a_stray_space_is_named():
    async with leading(secret="sesame") as addr:
        with pytest.raises(JoinRefused, match="ends with a space"):
            await join(addr, secret="sesame \n")


async def test_an_observer_never_makes_the_file(own):
    async with leading(secret="given") as addr:
        with pytest.raises(JoinRefused, match=f"{own}, but there is no such file"):
            await query_status(addr)
    assert not own.parent.parent.exists()


async def test_both_sides_can_say_that_there_is_none(own, monkeypatch):
    async with leading(secret=False) as addr:
        monkeypatch.setenv(NO_SECRET, "1")
        assert (await query_status(addr)).missing == (1,)
        await join(addr)
    assert not own.parent.parent.exists()


def test_ranks_that_start_together_all_get_the_same_file(tmp_path):
    start = threading.Barrier(16)

    def start_rank(path):
        start.wait()
        return read_own_file(path, make=True)

    with ThreadPoolExecutor(16) as ranks:
        for trial in range(20):
            path = tmp_path / str(trial) / "trio-replica" / "secret"
            assert set(ranks.map(start_rank, [path] * 16)) == {path.read_bytes().strip()}


async def test_a_file_that_cannot_be_made_is_an_error(own):
    own.parent.parent.touch()
    with pytest.raises(ValueError, match=f"{own}.*{SECRET}"):
        await join("127.0.0.1:1")


@pytest.mark.parametrize(
    ("content", "mode", "problem"),
    [(b"sesame", 0o640, "chmod 600"), (b"sesame", 0o602, "chmod 600"), (b"\n", 0o600, "empty")],
)
async def test_an_unfit_file_is_an_error_and_is_left_alone(own, content, mode, problem):
    own.parent.mkdir(parents=True)
    own.write_bytes(content)
    own.chmod(mode)
    with pytest.raises(ValueError, match=f"{own}.*{problem}.*{SECRET}"):
        await join("127.0.0.1:1")
    assert own.read_bytes() == content


@pytest.mark.parametrize("folder", ["", "relative"])
def test_the_file_is_in_the_home_by_default(monkeypatch, tmp_path, folder):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert own_file({"XDG_CONFIG_HOME": folder}) == tmp_path / ".config/trio-replica/secret"


@pytest.mark.parametrize(
    ("argument", "environ", "chosen"),
    [
        ("sésame\n", {SECRET: "other", NO_SECRET: "1"}, "sésame".encode()),
        (b"\xff\r\n", {}, b"\xff"),
        (False, {SECRET: "other"}, False),
        (None, {SECRET: "\ufeffsésame\r\n\n"}, "sésame".encode()),
        (None, {SECRET: "s", NO_SECRET: "0"}, b"s"),
        (None, {SECRET: "", NO_SECRET: "1"}, False),
        (None, {SECRET: ""}, None),
    ],
)
def test_the_order_of_the_sources(argument, environ, chosen):
    assert chosen_secret(argument, environ) == chosen


@pytest.mark.parametrize(
    ("environ", "problem"),
    [
        ({SECRET: "sesame", NO_SECRET: "1"}, "unset one"),
        ({NO_SECRET: "yes"}, "must be 1"),
        ({SECRET: "\n"}, "empty"),
        ({SECRET: os.fsdecode(b"sesame\xff")}, "not UTF-8"),
    ],
)
def test_bad_variables_are_named(environ, problem):
    with pytest.raises(ValueError, match=problem) as caught:
        chosen_secret(None, environ)
    assert "TRIO_REPLICA_" in str(caught.value) and "sesame" not in str(caught.value)


async def test_tls_uses_no_file(own):
    async with leading(tls=server(CA.issue_cert("127.0.0.1"), clients_from=CA)) as addr:
        tls = client(CA.issue_cert("worker"))
        await query_status(addr, tls=tls)
        await join(addr, tls=tls)
    assert not own.parent.parent.exists()


async def test_a_single_node_and_the_simulation_touch_no_file(autojump_clock, own):
    async with open_replica(nnodes=1), open_simulation(2) as sim:
        sim.start(0, finishing())
        await trio.sleep(1)
        await query_status("node0")
        await sim.start(1, finishing()).wait()
    assert not own.parent.parent.exists()


async def test_the_users_file_does_not_keep_a_test_out_of_its_simulation(autojump_clock, own):
    read_own_file(own, make=True)
    async with open_simulation(2) as sim:
        sim.start(0, finishing())
        await trio.sleep(1)
        assert (await query_status("node0")).missing == (1,)


# The commands

SAYS_ITS_SECRET = [
    "sh",
    "-c",
    'echo "${TRIO_REPLICA_SECRET-unset} ${TRIO_REPLICA_NO_SECRET-unset}"',
]


@pytest.mark.parametrize(
    "line",
    [["demo", "--nnodes=2"], ["run", "--local", "--nnodes=2", "true"], ["run", "true"]],
    ids=["demo", "local", "single"],
)
async def test_a_command_on_one_machine_touches_no_file(lab, own, line):  # noqa: F811
    assert await (await lab.cli(*line)).exit_code() == 0
    assert not own.parent.parent.exists()


async def test_a_local_job_is_not_open_to_the_machines_other_users(lab):  # noqa: F811
    job = await lab.run("--local", "--nnodes=2", "--addr", lab.addr, "sleep", "600")
    await job.says("started sleep")
    with pytest.raises(JoinRefused, match="the leader has a secret"):
        await query_status(lab.addr, secret=False)


async def test_the_engine_is_open_unless_it_is_given_a_secret(lab, own):  # noqa: F811
    place = {"TRIO_REPLICA_ADDR": lab.addr, "TRIO_REPLICA_RANK": "0", "TRIO_REPLICA_NNODES": "2"}
    engine = await lab.cli("engine", env=place)
    await engine.says(lab.addr)
    assert (await query_status(lab.addr, secret=False, timeout=60)).missing == (1,)
    assert not own.parent.parent.exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "environ", "said"),
    [
        ([], {}, "unset unset"),
        ([], {SECRET: "sesame\n"}, "sesame unset"),
        ([], {NO_SECRET: "1"}, "unset 1"),
        (["--no-secret"], {SECRET: "sesame"}, "unset 1"),
        (["--secret-file=file"], {NO_SECRET: "1"}, "barley unset"),
    ],
)
async def test_what_children_get(lab, tmp_path, flags, environ, said):  # noqa: F811
    (tmp_path / "file").write_text("barley\n")
    nodes = await lab.nodes(2, *flags, *SAYS_ITS_SECRET, env=environ, cwd=tmp_path)
    assert await exit_codes(nodes) == [0, 0]
    assert [node.out for node in nodes] == [f"{said}\n"] * 2


@pytest.mark.slow
async def test_under_tls_alone_children_get_a_secret_from_the_leader(lab, own, tmp_path):  # noqa: F811
    CA.cert_pem.write_to_path(tmp_path / "ca")
    CA.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "cert")
    secrets = []
    for _ in range(2):
        nodes = await lab.nodes(2, "--tls-ca=ca", "--tls-cert=cert", *SAYS_ITS_SECRET, cwd=tmp_path)
        assert await exit_codes(nodes) == [0, 0]
        [secret] = {await node.says(r"^([0-9a-f]{64}) unset\n") for node in nodes}
        assert not any(secret in node.err for node in nodes)
        secrets.append(secret)
    assert secrets[0] != secrets[1]
    assert not own.parent.parent.exists()


def test_contradictions_are_usage_errors(invoke, tmp_path):  # noqa: F811
    (tmp_path / "file").write_text("barley\n")
    assert "keep one" in invoke("--secret-file file --no-secret true")
    assert "unset one" in invoke("true", env={SECRET: "s", NO_SECRET: "1"})
