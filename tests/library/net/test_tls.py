import datetime
import ssl
from functools import partial

import pytest
import trio
import trustme

from tests.library.helpers.fixtures import no_ambient_secret  # noqa: F401
from tests.library.helpers.peers import connect, finishing, serving
from trio_replica import JoinRefused, LeaderUnreachable, open_replica, query_status
from trio_replica.testing import open_simulation

CA, OTHER_CA = trustme.CA(), trustme.CA()
EXPIRED = {"not_after": datetime.datetime(2001, 1, 1, tzinfo=datetime.UTC)}
LEADERS, WORKERS = CA.issue_cert("node0"), CA.issue_cert("worker")


def server(certificate=LEADERS, *, clients_from=None):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    certificate.configure_cert(context)
    if clients_from:
        clients_from.configure_trust(context)
        context.verify_mode = ssl.CERT_REQUIRED
    return context


def client(certificate=None, *, newest=ssl.TLSVersion.MAXIMUM_SUPPORTED):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.maximum_version = newest
    CA.configure_trust(context)
    if certificate:
        certificate.configure_cert(context)
    return context


@pytest.mark.parametrize("newest", [ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3])
@pytest.mark.parametrize("secret", [None, "shared"])
async def test_everything_crosses_encrypted(autojump_clock, newest, secret):
    async def launcher(tls):
        async with open_replica(tls=tls, secret=secret, name="hidden") as replica:
            await trio.sleep(30)
            values = await replica.all_gather("hidden" * 80_000)
            await replica.finish()
            return values

    async with open_simulation(2) as sim:
        leader = sim.start(0, launcher, server(clients_from=CA))
        worker = sim.start(1, launcher, client(WORKERS, newest=newest))
        assert await leader.wait() == await worker.wait() == ["hidden" * 80_000] * 2
    sent = [entry.text for entry in sim.trace if entry.kind == "send"]
    assert sent and not any("hidden" in text or '"type"' in text for text in sent)


MUTUAL = server(clients_from=CA)
MISFITS = {
    "expired": (server(CA.issue_cert("node0", **EXPIRED)), client(), "has expired", "expired"),
    "wrong name": (server(CA.issue_cert("other")), client(), "not valid for 'node0'", "bad cert"),
    "wrong authority": (server(OTHER_CA.issue_cert("node0")), client(), "issuer", "unknown ca"),
    "leader only": (server(), None, *["the leader uses TLS and the worker does not"] * 2),
    "worker only": (None, client(), *["the worker uses TLS and the leader does not"] * 2),
    "no client certificate": (MUTUAL, client(), "certificate required", "not return a certificate"),
    "expired client": (MUTUAL, client(CA.issue_cert("w", **EXPIRED)), "expired", "has expired"),
    "client's authority": (MUTUAL, client(OTHER_CA.issue_cert("w")), "unknown ca", "issuer"),
}


@pytest.mark.parametrize("dialler", ["worker", "status"])
@pytest.mark.parametrize("misfit", MISFITS)
async def test_both_sides_name_the_cause(autojump_clock, log, misfit, dialler):
    leaders, workers, in_error, in_log = MISFITS[misfit]
    dial = (
        serving(tls=workers) if dialler == "worker" else partial(query_status, "node0", tls=workers)
    )
    async with open_simulation(2) as sim:
        leader = sim.start(0, serving(tls=leaders, secret=False))
        with pytest.raises(JoinRefused, match=in_error) as refusal:
            await sim.start(1, dial).wait()
        assert refusal.value.reason == "tls"
        assert trio.current_time() < 1
        await trio.sleep(1)
        assert leader.running
    assert any(in_log in record.message for record in log.records if "refused" in record.message)


@pytest.mark.parametrize(
    "junk",
    [b"GET / HTTP/1.1\r\n\r\n", b"\x16\x03\x01\x40\x00", b"\0" * 99_999],
    ids=["http", "cut short", "zeros"],
)
async def test_junk_at_a_tls_port_is_dropped(autojump_clock, junk):
    async with open_simulation(2) as sim:
        sim.start(0, finishing(tls=server(), secret=False))
        assert await (await connect(sim, junk)).receive_all() == []
        await sim.start(1, finishing(tls=client())).wait()


@pytest.mark.parametrize(("rank", "context"), [(0, client()), (1, server())])
async def test_a_context_for_the_wrong_side_is_an_error(rank, context):
    with pytest.raises(ValueError, match="wrong side"):
        await serving(addr="127.0.0.1:1", rank=rank, nnodes=2, tls=context)()


@pytest.mark.parametrize("rank", [0, "auto"])
async def test_a_leader_that_checks_nobody_must_be_told_so(rank):
    with pytest.raises(ValueError, match=r"anyone .* TRIO_REPLICA_SECRET.*TRIO_REPLICA_NO_SECRET"):
        await serving(addr="127.0.0.1:1", rank=rank, nnodes=2, tls=(server(), client()))()


async def test_part_of_a_record_is_a_sign_of_life(autojump_clock):
    async def launcher(tls):
        async with open_replica(tls=tls, secret=False, silence_timeout=1) as replica:
            value = await replica.broadcast("x" * 40_000)
            await replica.finish()
            return len(value)

    async with open_simulation(2) as sim:
        sim.slow([0], [1], bytes_per_second=8000)  # A record takes two seconds.
        for node in [sim.start(0, launcher, server()), sim.start(1, launcher, client())]:
            assert await node.wait() == 40_000


async def test_the_handshakes_own_round_trips_may_be_slow(autojump_clock):
    async with open_simulation(2, latency=3) as sim:
        sim.start(0, finishing(tls=server(), secret="shared"))
        await sim.start(1, finishing(tls=client(), secret="shared")).wait()


async def test_processes_without_a_rank_take_a_pair_of_contexts(autojump_clock):
    pair = MUTUAL, client(WORKERS)
    async with open_simulation(3) as sim:
        nodes = [sim.start(n, finishing(rank="auto", tls=pair)) for n in range(2)]
        nodes.append(sim.start(2, finishing(rank="auto", tls=client(WORKERS))))
        assert len({await node.wait() for node in nodes}) == 1
    assert not any('"type"' in entry.text for entry in sim.trace if entry.kind == "send")


async def test_without_a_servers_context_a_process_never_listens_in_the_clear(autojump_clock):
    async with open_simulation(2) as sim:
        node = sim.start(0, finishing(rank="auto", tls=client(), timeout=5))
        with pytest.raises(LeaderUnreachable, match="a server's certificate"):
            await node.wait()


@pytest.mark.parametrize("tls", [server(), (client(), server())])
async def test_a_context_on_the_wrong_side_of_a_pair_is_refused(tls):
    with pytest.raises(ValueError, match=r"as \(server, client\)"):
        await finishing(addr="127.0.0.1", rank="auto", nnodes=2, tls=tls)()
