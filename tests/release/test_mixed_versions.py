"""The release and the working tree in one replica, as real processes, with each as leader.

This is a fleet in the middle of an upgrade. Rank 1 runs the version that the leader does not, and
rank 2 runs the leader's, so whatever rank 0 or rank 1 does must be understood by the other version.
"""

import json
import signal
import sys
from pathlib import Path

import pytest
import trustme

from tests.launcher.harness import exit_codes, shell
from tests.release import mixed_rank

pytestmark = pytest.mark.cluster

NNODES = 3
FINISHED = {"error": None, "kind": "finished"}
each_actor = pytest.mark.parametrize("actor", [0, 1], ids=["leader", "worker"])


class Fleet:
    def __init__(self, lab, leaders_version, other_version):
        self._lab = lab
        self.leaders_version, self.other_version = leaders_version, other_version

    def version_of(self, rank):
        return self.other_version if rank == 1 else self.leaders_version

    async def spawn(self, version, *args):
        command = [sys.executable, "-P", mixed_rank.__file__, *args]
        process = await self._lab.spawn(command, {"PYTHONPATH": str(version)})
        # The working tree is installed too, so a wrong path would quietly test it against itself.
        assert Path(await heard(process, "imported")) == version / "trio_replica"
        return process

    async def rank(self, rank, body, version=None, **orders):
        # Only the tests about silence should depend on how busy this machine is.
        usual = {"addr": self._lab.addr, "nnodes": NNODES, "timeout": 60, "silence_timeout": 60}
        orders = usual | {"rank": rank, "body": body} | orders
        return await self.spawn(version or self.version_of(rank), json.dumps(orders))

    async def ranks(self, body, actor=None, **orders):
        return [await self.rank(n, body, acts=n == actor, **orders) for n in range(NNODES)]

    async def status(self, **orders):
        query = json.dumps({"addr": self._lab.addr} | orders)
        return await outcome(await self.spawn(self.other_version, query))

    async def launcher(self, rank, *args, version=None):
        run = ["cli", "run", "--addr", self._lab.addr, "--nnodes", NNODES, "--silence-timeout=60"]
        return await self.spawn(version or self.version_of(rank), *run, "--rank", rank, *args)


@pytest.fixture(params=["release_leads", "working_tree_leads"])
def fleet(request, lab, release):
    versions = [release, request.config.rootpath / "src"]
    return Fleet(lab, *(versions if request.param == "release_leads" else reversed(versions)))


@pytest.fixture(params=["open", "secret", "tls", "secret_and_tls"])
def security(request, tmp_path):
    orders = {"secret": "sésame"} if "secret" in request.param else {}
    if "tls" in request.param:
        authority = trustme.CA()
        authority.cert_pem.write_to_path(tmp_path / "ca.pem")
        certificate = authority.issue_cert("127.0.0.1")
        certificate.private_key_and_cert_chain_pem.write_to_path(tmp_path / "node.pem")
        orders["tls"] = str(tmp_path)
    return orders


async def heard(process, word):
    return json.loads(await process.says(rf"(?m)^{word} (.*)\n"))


async def outcome(process):
    assert await process.exit_code() == 0, process
    return await heard(process, "outcome")


async def assert_outcomes(processes, expected):
    for process in processes:
        got = await outcome(process)
        assert {key: got.get(key) for key in expected} == expected, got


async def test_they_assemble_and_finish(fleet, security):
    orders = security | {"name": "job", "config": {"model": "m", "sizes": [1, 2.5]}}
    leader = await fleet.rank(0, "finish", **orders)
    first = await fleet.rank(1, "finish", attempt=4, **orders)
    assert (await heard(leader, "Joined"))["pid"] == first.pid

    status = await fleet.status(**security)
    assert (status["name"], status["state"], status["missing"]) == ("job", "assembling", [2])
    assert [rank["pid"] for rank in status["ranks"]] == [leader.pid, first.pid]

    ranks = [leader, first, await fleet.rank(2, "finish", **orders)]
    await assert_outcomes(ranks, FINISHED)
    entered = [await heard(rank, "entered") for rank in ranks]
    assert entered == [{"id": entered[0]["id"], "attempt": 4}] * NNODES


async def test_new_features_name_the_rank_that_lacks_them_and_end_nothing(fleet, release):
    ranks = await fleet.ranks("new_features")
    await assert_outcomes(ranks, FINISHED)
    if fleet.leaders_version == release:
        for error in (await heard(ranks[1], "tried")).values():
            assert "on rank 0 has no" in error
        return
    for rank in ranks[0], ranks[2]:
        tried = await heard(rank, "tried")
        assert tried["members"] == [[each.pid, "127.0.0.1"] for each in ranks]
        assert "on rank 1 has no channels" in tried["to all"]
        assert tried["to ranks 0 and 2"] is None


async def test_an_automatic_rank_needs_a_leader_that_knows_of_them(fleet, release, pytestconfig):
    leader = await fleet.rank(0, "finish")
    await heard(leader, "Listening")
    automatic = await fleet.rank("auto", "finish", version=pytestconfig.rootpath / "src")
    if fleet.leaders_version == release:
        assert 'on rank 0 has no rank="auto"' in (await outcome(automatic))["message"]
    else:
        await assert_outcomes([leader, await fleet.rank(1, "finish"), automatic], FINISHED)
        assert (await heard(automatic, "Joined"))["rank"] == 2


async def test_collectives(fleet, security):
    ranks = await fleet.ranks("collectives", actor=1, **security)
    await assert_outcomes(ranks, FINISHED)
    numbers = range(NNODES)
    large = [mixed_rank.large_value(n, 1_000_000) for n in numbers]
    large.append([mixed_rank.large_value(n, 300_000) for n in numbers])
    for rank in ranks:
        odd = [None, 2**70, 0.1, "é\n"]
        assert await heard(rank, "gathered") == [{"rank": n, "odd": odd} for n in numbers]
        assert await heard(rank, "broadcast") == [f"from {n}" for n in numbers]
        assert await heard(rank, "large") == mixed_rank.digest(large)
        assert await heard(rank, "oversize") and await heard(rank, "mismatch")


@each_actor
async def test_a_blocked_loop_is_excused_inside_allow_silence(fleet, actor):
    timeout = mixed_rank.BLOCKED_SECONDS / 2
    ranks = await fleet.ranks("block_with_notice", actor, silence_timeout=timeout)
    await assert_outcomes(ranks, FINISHED)


@each_actor
async def test_a_blocked_loop_is_a_loss_outside_it(fleet, actor):
    timeout = mixed_rank.BLOCKED_SECONDS / 2
    ranks = await fleet.ranks("block_without_notice", actor, silence_timeout=timeout)
    del ranks[actor]
    await assert_outcomes(ranks, {"error": "RankLost", "rank": actor, "reason": "silent"})


@each_actor
async def test_request_stop(fleet, actor):
    ranks = await fleet.ranks("request_stop", actor)
    await assert_outcomes(ranks, FINISHED)
    assert [await heard(rank, "stop") for rank in ranks] == ["time to drain"] * NNODES


@each_actor
async def test_shutdown(fleet, actor):
    ending = {"error": None, "kind": "shutdown", "rank": actor, "detail": "all done"}
    await assert_outcomes(await fleet.ranks("shutdown", actor), ending)


@each_actor
async def test_fail(fleet, actor):
    ranks = await fleet.ranks("fail", actor)
    lost = {"error": "RankLost", "rank": actor, "reason": "raised", "pid": ranks[actor].pid}
    await assert_outcomes(ranks, lost | {"detail": "the engine exited", "data": {"code": 3}})


@each_actor
async def test_an_exception(fleet, actor):
    ranks = await fleet.ranks("raise_error", actor)
    await assert_outcomes([ranks.pop(actor)], {"error": "MemoryError"})
    lost = {"error": "RankLost", "rank": actor, "reason": "raised"}
    await assert_outcomes(ranks, lost | {"detail": "MemoryError: no room", "data": None})


@each_actor
async def test_a_killed_rank_is_named(fleet, actor):
    ranks = await fleet.ranks("idle")
    entered = [await heard(rank, "entered") for rank in ranks]
    status = await fleet.status()
    assert (status["state"], status["id"]) == ("running", entered[0]["id"])
    assert [rank["state"] for rank in status["ranks"]] == ["running"] * NNODES

    victim = ranks.pop(actor)
    await victim.kill()
    lost = {"error": "RankLost", "rank": actor, "reason": "disconnected", "pid": victim.pid}
    await assert_outcomes(ranks, lost)


@pytest.mark.parametrize("holder_differs", [True, False], ids=["other_holds", "other_claims"])
async def test_a_second_claimant_is_refused_while_the_holder_lives(fleet, holder_differs):
    versions = [fleet.other_version, fleet.leaders_version]
    holders, claimants = versions if holder_differs else reversed(versions)
    leader, holder = await fleet.rank(0, "finish"), await fleet.rank(1, "finish", holders)
    await heard(holder, "Joined")
    claimant = await fleet.rank(1, "finish", claimants)
    await assert_outcomes([claimant], {"error": "JoinRefused", "reason": "duplicate"})
    await assert_outcomes([leader, holder, await fleet.rank(2, "finish")], FINISHED)


async def test_a_worker_that_does_not_belong_is_told_why(fleet):
    ours = {"secret": "sésame", "name": "job", "config": {"model": "m"}}
    leader = await fleet.rank(0, "finish", **ours)
    for reason, wrong in {
        "secret": "x",
        "name": "x",
        "config": {"model": "x"},
        "nnodes": 4,
    }.items():
        stranger = await fleet.rank(1, "finish", **ours | {reason: wrong})
        await assert_outcomes([stranger], {"error": "JoinRefused", "reason": reason})
    workers = [await fleet.rank(rank, "finish", **ours) for rank in (1, 2)]
    await assert_outcomes([leader, *workers], FINISHED)


async def test_a_worker_hears_who_was_missing(fleet):
    worker = await fleet.rank(1, "finish")
    leader = await fleet.rank(0, "finish", timeout=5)
    await assert_outcomes([leader, worker], {"error": "AssemblyTimeout", "missing": [2]})


@pytest.mark.parametrize("flags", [[], ["--serve", "--max-restarts=2", "--config=model=m"]])
async def test_a_launcher_of_the_other_release_is_refused_with_both_versions(fleet, flags):
    command = [*flags, *shell("trap 'exit 0' TERM")]
    leader = await fleet.launcher(0, *command)
    stranger = await fleet.launcher(1, *command)
    assert await stranger.exit_code() == 1
    assert stranger.out.count("up ") == 0
    both_versions = r"refused .*launcher version, which is 0\.1\.0 if unset' is .*\"0\.2\.0\""
    await stranger.says(both_versions)
    await leader.says(both_versions)

    # The leader has lost nothing by it.
    workers = [await fleet.launcher(n, *command, version=fleet.leaders_version) for n in (1, 2)]
    for launcher in leader, *workers:
        await launcher.child()
    leader.signal(signal.SIGTERM)
    assert await exit_codes([leader, *workers]) == [0 if flags else 143] * NNODES
