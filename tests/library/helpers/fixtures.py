import logging

import pytest


@pytest.fixture(autouse=True)
def no_ambient_secret(monkeypatch):
    monkeypatch.delenv("TRIO_REPLICA_SECRET", raising=False)


@pytest.fixture
def log(caplog, monkeypatch):
    # A command that another test ran in this process may have configured the logger.
    monkeypatch.setattr(logging.getLogger("trio_replica"), "propagate", True)
    monkeypatch.setattr(logging.getLogger("trio_replica"), "handlers", [])
    caplog.set_level(logging.DEBUG, "trio_replica")
    return caplog
