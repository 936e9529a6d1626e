"""The default secret, on hosts that share a home and on hosts that do not."""

import shutil
from dataclasses import replace

import pytest

from tests.cluster.lines import Site, block_with, readme_forms, side_by_side
from tests.docs import pages

pytestmark = pytest.mark.cluster

SECRET = ".config/trio-replica/secret"


async def test_the_readmes_lines_need_no_setting_up_on_an_empty_shared_home(lab, tmp_path):
    async def scenario(site):
        for rank in 0, 1:
            await site.start(rank)
        await site.check()
        made = {path: path.stat().st_mode & 0o777 for path in site.home.glob(".config/*/*")}
        is_open = "trio-replica engine" in site.form.text  # As the real engines are.
        assert made == ({} if is_open else {site.home / SECRET: 0o600})

    await side_by_side(lab, tmp_path, readme_forms(), scenario)


@pytest.fixture
async def site(lab, network, tmp_path):
    return Site(lab, network, tmp_path, readme_forms()["--rank auto"])


@pytest.fixture
def homes(tmp_path):
    return [tmp_path / "home-on-node0", tmp_path / "home-on-node1"]


async def be_refused(site, homes):
    """Return the leader, which is still waiting."""
    leader, worker = [await site.start(rank, HOME=str(home)) for rank, home in enumerate(homes)]
    assert await worker.exit_code() == 1  # Its --timeout is far longer than we wait.
    for node, home in zip([leader, worker], homes, strict=True):
        message = await node.says(r".*Our secret is in .*\n")
        assert f"Our secret is in {home / SECRET}. Each machine has its own" in message
        assert "Copy one such file to every machine" in message
        assert "set TRIO_REPLICA_SECRET to the same random text" in message
        assert not any((each / SECRET).read_text().strip() in node.err for each in homes)
        assert node.out == ""
    assert leader.running
    return leader


async def test_different_homes_are_refused_until_the_file_is_copied(site, homes):
    await be_refused(site, homes)
    shutil.copy(homes[0] / SECRET, homes[1] / SECRET)
    await site.start(1, HOME=str(homes[1]))
    await site.check()


async def test_different_homes_are_refused_until_the_variable_is_set(site, homes):
    leader = await be_refused(site, homes)
    await leader.kill()
    for rank, home in enumerate(homes):
        await site.start(rank, HOME=str(home), TRIO_REPLICA_SECRET="the same on both")
    await site.check()


async def test_the_manuals_lines_for_a_secret_of_the_jobs_own(site, homes):
    make, run, status = block_with(pages.ROOT / "docs/library/security.md", "openssl").splitlines()
    assert await (await site.type(site.leader, f"sh -c '{make}'")).exit_code() == 0
    site.form = replace(site.form, text=run.replace("--rank 1", "--rank 0"), workers_text=run)
    await (await site.start(0, HOME=str(homes[0]))).says("waiting for workers")
    assert await (await site.type(site.worker, status, HOME=str(homes[1]))).exit_code() == 0
    await site.start(1, HOME=str(homes[1]))
    await site.check()
