"""Each of these applies to every test of the file, or the conftest.py, that imports it."""

import pytest

from trio_replica._config.environment import find_sources


@pytest.fixture(autouse=True)
def no_scheduler(monkeypatch):
    """Whatever launched pytest must not give these tests a rank, a name or a secret."""
    monkeypatch.setattr("trio_replica._config.rendezvous.find_sources", _only_in_simulations)
    monkeypatch.delenv("TRIO_REPLICA_SECRET", raising=False)


def _only_in_simulations(environ):
    return find_sources(environ if isinstance(environ, dict) else {})


@pytest.fixture(autouse=True)
def no_ambient_secret(monkeypatch):
    monkeypatch.delenv("TRIO_REPLICA_SECRET", raising=False)
