import logging
import socket

import pytest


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


@pytest.fixture
def log(caplog, monkeypatch):
    # A command that another test ran in this process may have configured the logger.
    monkeypatch.setattr(logging.getLogger("trio_replica"), "propagate", True)
    monkeypatch.setattr(logging.getLogger("trio_replica"), "handlers", [])
    caplog.set_level(logging.DEBUG, "trio_replica")
    return caplog


@pytest.fixture
def record_factory():
    """Call this with attributes to set on every log record, as applications do with `rank`."""
    original = logging.getLogRecordFactory()

    def install(**attributes):
        def factory(*args, **kwargs):
            record = original(*args, **kwargs)
            vars(record).update(attributes)
            return record

        logging.setLogRecordFactory(factory)

    yield install
    logging.setLogRecordFactory(original)
