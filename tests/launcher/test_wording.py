"""The launcher says "node 1" and "RANK 3", names the script, and advises flags."""

import errno
import re
import signal

import pytest

from tests.launcher.harness import IDLE
from trio_replica import LossReason, RankLost, RefusalReason, _errors
from trio_replica._config.secret import advice_after_refusal
from trio_replica._launcher.wording import describe_loss, reword
from trio_replica._protocol import messages as wire
from trio_replica._util.address import Address

LIBRARY_WORDS = re.compile(r"ranks? \d|(every|all) rank|\w\(\)|`|silence_timeout|the timeout")


def test_no_error_of_the_library_keeps_its_own_words():
    leader = Address("gpu0", 29600)
    advice = advice_after_refusal(None, None)
    errors = [
        *(
            _errors.join_refused(leader, wire.Refused(1, why, "no"), advice)
            for why in RefusalReason
        ),
        *(_errors.bind_error(leader, OSError(number, "no")) for number in errno.errorcode),
        _errors.assembly_timeout(5, None),
        _errors.assembly_timeout(5, wire.TimedOut([(2, 3)], ["dropped rank 2 (a, pid 1): gone"])),
        _errors.leader_unreachable(leader, "Connection refused"),
    ]
    texts = [reword(str(error)) for error in errors]
    for reason in set(LossReason) - {LossReason.RAISED}:
        lost = RankLost("", rank=0, reason=reason, detail="as rank 1 saw it, no", host="a", pid=1)
        texts.append(describe_loss(lost))
    assert [text for text in texts if LIBRARY_WORDS.search(text)] == []


def test_what_others_wrote_stays_as_it_is():
    theirs = """the leader's 'rank 1' is "it's \\" every rank" at my-rank 2 (rank 3, pid 4) on """
    assert reword(theirs + "rank 5") == theirs + "node 5"
    lost = RankLost("", rank=1, reason=LossReason.RAISED, detail="rank 7 hung", host="rank 2")
    assert describe_loss(lost) == "node 1 (rank 2, pid 0) failed: rank 7 hung"


@pytest.mark.slow
async def test_joins_refusals_and_a_timeout_speak_of_nodes(lab):
    leader = await lab.node(0, 3, "--name", "rank 8", *IDLE)
    stranger = await lab.node(2, 3, "--name", "rank 9", *IDLE)
    assert await stranger.exit_code() == 1
    assert "the name is 'rank 8' on the leader but 'rank 9' on node 2" in stranger.err
    await leader.says("refused .* 'rank 9' on node 2")
    worker = await lab.node(1, 3, "--name", "rank 8", "--timeout", 1, *IDLE)
    await leader.says(r"a worker joined: node 1 \(")
    assert await worker.exit_code() == 1
    assert "missing node 2." in worker.err and "raise --timeout" in worker.err


@pytest.mark.slow
async def test_a_spare_that_leaves_is_a_node_whose_launcher_was_stopped(lab):
    leader, _ = await lab.nodes(2, *IDLE)
    await leader.child()
    spare = await lab.node("auto", 2, *IDLE)
    await spare.says("standing by")
    spare.signal(signal.SIGTERM)
    await leader.says("a node without a seat .* has gone: its launcher was stopped\n")


@pytest.mark.slow
async def test_a_failure_names_the_node_the_script_and_the_child(lab, tmp_path):
    (tmp_path / "train.py").write_text(
        "import os, sys, time\n"
        "sys.exit('rank 1 broke') if os.environ['RANK'] == '3' else time.sleep(600)"
    )
    job = await lab.run("--local", "--nnodes", 2, "--nproc-per-node", 2, "train.py", cwd=tmp_path)
    assert await job.exit_code() == 1
    assert "node 1 started train.py as RANK 2-3 (pid " in job.err
    assert re.match(r"first failure: node 1 on \S+: train.py \(RANK 3, ", job.last_words())
    assert "| rank 1 broke" in job.last_words()
