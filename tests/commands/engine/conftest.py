import os
import shlex

import pytest

from tests.commands.engine.processes import Cluster
from trio_replica_commands.engine import command as engine


@pytest.fixture
def cluster():
    with Cluster() as cluster:
        yield cluster


@pytest.fixture
def parse(monkeypatch):
    """Run the command up to the point where it would start the rank."""

    def parse(line, **environ):
        started = []

        monkeypatch.setattr(os, "environ", environ)
        monkeypatch.setattr(engine, "run_and_exit", lambda main, _: started.extend(main.args))
        monkeypatch.setattr(engine, "configure_logging", lambda log_format: None)
        monkeypatch.setattr(engine, "make_room_for", lambda connections: None)
        engine.main(shlex.split(line))
        return started[0]

    return parse
