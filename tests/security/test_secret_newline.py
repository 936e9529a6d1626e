"""Secrets that differ only by a final newline stay different, and the refusal says why."""

import pytest

from tests.security.peers import finishing
from trio_replica import JoinRefused
from trio_replica.testing import open_simulation


async def refusal(leaders, workers):
    async with open_simulation(2) as sim:
        leader = sim.start(0, finishing(secret=leaders))
        with pytest.raises(JoinRefused) as refused:
            await sim.start(1, finishing(secret=workers)).wait()
        sim.start(1, finishing(secret=leaders))
        await leader.wait()
    return str(refused.value)


@pytest.mark.parametrize(
    ("leaders", "workers", "side"),
    [
        ("sesame\n", "sesame", "leader"),
        ("sesame", "sesame\n", "worker"),
        ("sesame", "sesame\r\n", "worker"),
        ("sesame\r\n", "sesame\n", "leader"),
    ],
)
async def test_both_sides_name_the_newline(autojump_clock, log, leaders, workers, side):
    error = await refusal(leaders, workers)
    assert f"a trailing newline in the {side}'s" in error
    assert f"a trailing newline in the {side}'s" in log.text
    assert "sesame" not in error + log.text


async def test_a_wrong_guess_learns_nothing_of_a_newline(autojump_clock):
    assert "newline" not in await refusal("sesame\n", "barley")
