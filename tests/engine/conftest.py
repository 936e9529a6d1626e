import pytest

from tests.engine.processes import Cluster


@pytest.fixture
def cluster():
    with Cluster() as cluster:
        yield cluster
