import pytest

from tests.launcher.harness import open_lab


@pytest.fixture
async def lab():
    async with open_lab() as lab:
        yield lab
