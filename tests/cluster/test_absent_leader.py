"""The manual's lines, with a leader that is given by name and whose packets vanish."""

from dataclasses import replace

import pytest
import trio

from tests.cluster.lines import (
    SERVER,
    TABLE,
    Form,
    deploying_forms,
    from_table,
    readme_forms,
    side_by_side,
)
from tests.cluster.stand_ins import DEPLOY
from tests.commands.launcher.harness import PATIENCE

pytestmark = pytest.mark.cluster

# A worker has three dials under way at most. This is long enough for a fourth to cancel one.
OUTAGE_SECONDS = 25
STATUS = from_table("trio-replica status")


async def status_lists_both(site):
    await site.nodes[1].says("RANK 1 of 2 runs")
    status = await site.type(site.worker, STATUS)
    assert await status.exit_code() == 0, status
    summary, _, *rows = status.out.splitlines()
    assert "2 of 2 nodes" in summary
    assert [row.split()[:2] for row in rows] == [["0", "node0"], ["1", "node1"]]


async def status_fails(site):
    status = await site.type(site.worker, STATUS)
    assert await status.exit_code() == 1, status
    assert status.out == ""
    assert status.err.startswith("Error: could not reach the leader at node0:29600: no answer")


def every_form():
    watched = Form(from_table("--rank auto"), status_lists_both, program=SERVER)
    return readme_forms() | deploying_forms() | {"status": watched}


def test_no_line_of_the_launchers_table_and_no_example_is_left_out():
    forms = every_form()
    tried = {STATUS} | {form.text for form in forms.values()}
    assert set(TABLE) <= tried
    assert {path.name for path in DEPLOY.iterdir()} - {"Dockerfile"} <= set(forms)


async def dial_in_vain(site):
    """Start the worker, and see that it is still dialling at the end of the outage."""

    async def dials():
        with trio.fail_after(PATIENCE):
            while not (found := site.worker.unanswered_dials(site.leader.ip, site.form.port)):
                assert worker.running
                await trio.sleep(0.5)
        return found

    worker = await site.start(1)
    first = await dials()
    await trio.sleep(OUTAGE_SECONDS)
    assert worker.running
    assert worker.out == ""
    assert await dials() - first
    if site.form.check is status_lists_both:
        await status_fails(site)


async def the_host_is_off(site):
    site.network.cut_power(site.leader)
    await dial_in_vain(site)
    site.network.plug_in(site.leader)
    await site.start(0)


async def the_host_returns_at_another_address(site):
    site.network.cut_power(site.leader)
    await dial_in_vain(site)
    site.network.move(site.leader, "192.0.2.100")
    site.network.plug_in(site.leader)
    await site.start(0)


async def a_firewall_drops_our_port(site):
    site.leader.drop_incoming(f"tcp dport {site.form.port}")
    leader = await site.start(0)
    await dial_in_vain(site)
    assert leader.running
    assert leader.out == ""
    site.leader.stop_dropping()


@pytest.mark.parametrize(
    "fault", [the_host_is_off, the_host_returns_at_another_address, a_firewall_drops_our_port]
)
async def test_every_form_goes_on_dialling_and_then_runs(lab, tmp_path, fault):
    async def scenario(site):
        await fault(site)
        await site.check()

    await side_by_side(lab, tmp_path, every_form(), scenario)


async def test_a_launcher_whose_leader_never_comes_fails_and_runs_nothing(lab, tmp_path):
    def impatient(form):
        return replace(form, text=form.text.replace(" run ", f" run --timeout {OUTAGE_SECONDS} "))

    async def scenario(site):
        site.network.cut_power(site.leader)
        began = trio.current_time()
        worker = await site.start(1)
        assert await worker.exit_code() == 1
        assert trio.current_time() - began >= OUTAGE_SECONDS
        assert f"error: could not reach the leader at node0:{site.form.port}: " in worker.err
        assert "got no answer" in worker.err
        assert worker.out == ""

    forms = {name: impatient(readme_forms()[name]) for name in ("--warm", "--rank auto")}
    await side_by_side(lab, tmp_path, forms, scenario)
