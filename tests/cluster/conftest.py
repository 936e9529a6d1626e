import pytest

from tests.cluster.namespaces import open_network
from tests.commands.launcher.conftest import lab  # noqa: F401


@pytest.fixture
def network():
    with open_network() as network:
        yield network
