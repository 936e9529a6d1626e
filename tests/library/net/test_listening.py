"""Where the leader listens, on real sockets."""

import socket

import pytest
import trio

from tests.library.helpers.fixtures import no_scheduler  # noqa: F401
from tests.library.helpers.loopback import PATIENCE, join
from trio_replica import BindError, LeaderUnreachable, Listening, open_replica, query_status


def has_ipv6_loopback():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


needs_ipv6 = pytest.mark.skipif(not has_ipv6_loopback(), reason="this machine has no ::1")


async def lead(addr, bind=None, task_status=trio.TASK_STATUS_IGNORED):
    """Run a leader of two, and hand over its `Listening` event."""

    def on_event(event):
        if isinstance(event, Listening):
            task_status.started(event)

    async with open_replica(addr, rank=0, nnodes=2, bind=bind, on_event=on_event) as replica:
        await replica.broadcast(replica.id)
        await replica.finish()


async def follow(addr):
    async with open_replica(addr, rank=1, nnodes=2, timeout=PATIENCE) as replica:
        assert await replica.broadcast() == replica.id
        await replica.finish()
    return replica


async def answers(host, port):
    try:
        await (await trio.open_tcp_stream(host, port)).aclose()
    except OSError:
        return False
    return True


@pytest.mark.parametrize(
    ("host", "bind", "reachable"),
    [
        ("127.0.0.1", None, ["127.0.0.1"]),
        ("127.0.0.2", None, ["127.0.0.2"]),
        ("localhost", None, ["127.0.0.1"]),
        pytest.param("[::1]", None, ["::1"], marks=needs_ipv6),
        ("", None, ["127.0.0.1", "127.0.0.2", "::1"]),
        ("unresolvable.invalid", None, ["127.0.0.1", "127.0.0.2", "::1"]),
        ("unresolvable.invalid", "127.0.0.2", ["127.0.0.2"]),
    ],
)
async def test_a_literal_is_bound_exactly_and_a_name_everywhere(port, host, bind, reachable):
    if not has_ipv6_loopback():
        reachable = [ip for ip in reachable if ip != "::1"]
    async with trio.open_nursery() as nursery:
        await nursery.start(lead, f"{host}:{port}", bind)
        probed = [ip for ip in ("127.0.0.1", "127.0.0.2", "::1") if await answers(ip, port)]
        assert probed == reachable
        nursery.cancel_scope.cancel()


@pytest.mark.parametrize(
    ("form", "ip"),
    [
        (":{}", "127.0.0.1"),
        (" tcp://localhost:{} ", "127.0.0.1"),
        pytest.param("[::1]:{}", "::1", marks=needs_ipv6),
    ],
)
async def test_one_address_serves_both_sides(port, form, ip):
    async with trio.open_nursery() as nursery:
        nursery.start_soon(lead, form.format(port))
        assert (await follow(form.format(port))).leader_host == ip


async def test_many_replicas_on_port_0_each_keep_the_port_they_announce():
    async with trio.open_nursery() as nursery:
        listening = [await nursery.start(lead, "127.0.0.1:0") for _ in range(20)]
        assert len({event.port for event in listening} - {0}) == 20
        for event in listening:
            nursery.start_soon(follow, event.addr)


async def test_a_second_leader_cannot_bind_and_the_first_is_unharmed(port):
    addr = f"127.0.0.1:{port}"
    async with trio.open_nursery() as nursery:
        await nursery.start(lead, addr)
        with pytest.raises(BindError, match=f"binding the rendezvous address {addr}.*in use"):
            async with join(port, 0):
                pass
        assert (await query_status(addr, timeout=PATIENCE)).missing == (1,)
        await follow(addr)


async def test_an_address_of_another_machine_points_to_bind():
    with pytest.raises(BindError, match=r"192\.0\.2\.7:0.*`bind`"):
        await lead("192.0.2.7:0")


async def test_real_dials_by_name_that_get_no_answer_go_on_until_the_deadline(port, monkeypatch):
    """A listener whose queue is full drops the packets of any further dial."""
    monkeypatch.setattr("trio_replica._wire.timers.DIAL_SECONDS", 0.02)
    with socket.create_server(("127.0.0.1", port), backlog=0), socket.socket() as queued:
        queued.connect(("127.0.0.1", port))
        deadline = trio.current_time() + 0.5
        with pytest.raises(BaseException) as caught:  # A stray `Cancelled` would end the test.
            async with open_replica(f"localhost:{port}", rank=1, nnodes=2, timeout=0.5):
                pass
    assert caught.type is LeaderUnreachable
    assert trio.current_time() >= deadline
