import socket

import pytest

from trio_replica._config.environment import find_sources

pytest.register_assert_rewrite("tests.core.story", "tests.core.loopback")


@pytest.fixture(autouse=True)
def no_scheduler(monkeypatch):
    """Whatever launched pytest must not give these tests a rank, a name or a secret."""
    monkeypatch.setattr("trio_replica._config.rendezvous.find_sources", _only_in_simulations)
    monkeypatch.delenv("TRIO_REPLICA_SECRET", raising=False)


def _only_in_simulations(environ):
    return find_sources(environ if isinstance(environ, dict) else {})


@pytest.fixture
def port():
    """A port that refuses connections and that no other test is given, but a leader can bind."""
    dual = socket.has_dualstack_ipv6()
    with socket.socket(socket.AF_INET6 if dual else socket.AF_INET) as reservation:
        if dual:
            reservation.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        reservation.bind(("", 0))
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        yield reservation.getsockname()[1]
