from functools import partial

import pytest
import trio

from trio_replica.testing import open_simulation


@pytest.mark.parametrize("style", ["assert", "return", "pytest.fail"])
async def test_a_check_sees_a_state_that_lasts_one_step(autojump_clock, style):
    holders = []

    async def hold():
        await trio.sleep(5)
        holders.append(1)
        await trio.lowlevel.checkpoint()
        holders.pop()

    def nobody_holds():
        if style == "return":
            return not holders
        if style == "pytest.fail" and holders:
            pytest.fail("held")
        assert not holders

    with pytest.raises((AssertionError, pytest.fail.Exception)) as caught:
        async with open_simulation(1) as sim:
            sim.always(nobody_holds)
            sim.start(0, hold)
            await trio.sleep_forever()
    assert trio.current_time() == 5
    assert "nobody_holds()" in caught.value.__notes__[1]


async def test_a_check_sees_the_last_step_but_not_the_teardown(autojump_clock):
    async with open_simulation(1) as sim:
        node = sim.start(0, trio.sleep_forever)
        sim.always(lambda: node.running)
        await trio.sleep(1)

    with pytest.raises(AssertionError, match="returned False"):
        async with open_simulation(1) as sim:
            node = sim.start(0, trio.sleep_forever)
            sim.always(lambda: node.running)
            node.crash()


@pytest.mark.parametrize("check", [trio.sleep_forever, partial(trio.sleep, 1), True])
async def test_a_check_is_a_plain_function(autojump_clock, check):
    async with open_simulation(1) as sim:
        with pytest.raises(TypeError, match="function"):
            sim.always(check)


async def test_a_lambda_cannot_hide_an_async_check(autojump_clock):
    with pytest.raises(TypeError, match="plain function"):
        async with open_simulation(1) as sim:
            sim.always(lambda: trio.sleep(1))  # noqa: ASYNC105
