import contextlib
import threading

import pytest

from tests.commands.launcher.conftest import lab  # noqa: F401
from tests.library.adapters.peers import Peer
from tests.library.helpers.fixtures import no_scheduler  # noqa: F401
from tests.library.helpers.loopback import open_sockets


@pytest.fixture(autouse=True)
def nothing_is_left():
    """Every test here also shows that its blocks left no thread and no socket behind."""
    threads, sockets = set(threading.enumerate()), open_sockets()
    yield
    # The tests that run under trio use its pool of threads, to wait for processes.
    left = [t for t in set(threading.enumerate()) - threads if not t.name.startswith("Trio thread")]
    assert left == []
    assert open_sockets() <= sockets


@pytest.fixture
def peer(nothing_is_left, port):
    """`peer(body)` starts the other rank."""
    with contextlib.ExitStack() as stack:
        yield lambda *args, **settings: stack.enter_context(Peer(port, *args, **settings))
