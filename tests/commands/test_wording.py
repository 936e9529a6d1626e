"""The launcher says "node 1" and "RANK 3", names the script, and advises flags."""

import errno
import logging
import re
import signal
import socket

import pytest

from tests.commands.launcher.conftest import lab as lab
from tests.commands.launcher.harness import IDLE
from tests.library.helpers.story import Rank, simulate
from trio_replica import (
    AssemblyTimeout,
    JoinRefused,
    LossReason,
    RankLost,
    RefusalReason,
    Rendezvous,
    _errors,
)
from trio_replica._config.secret import advice_after_refusal
from trio_replica._util.text import CLOSED_IN_ORDER
from trio_replica._wire import messages as wire
from trio_replica.launching import Address
from trio_replica_commands.launcher.run import LibraryLines
from trio_replica_commands.wording import describe_error, describe_loss, word_record

LIBRARY_WORDS = re.compile(
    r"(?<!--)ranks? \d|(every|all) rank|\w\(\)|`|silence_timeout|the timeout"
)
LEADER = Address("gpu0", 29600)


def test_no_error_speaks_the_librarys_words(monkeypatch):
    for name in "SLURM_JOB_ID", "KUBERNETES_SERVICE_HOST":  # These add a command to the advice.
        monkeypatch.delenv(name, raising=False)
    advice = advice_after_refusal(None, None)
    errors = [
        *(
            _errors.join_refused(LEADER, wire.Refused(1, why, "no"), advice)
            for why in RefusalReason
        ),
        *(_errors.bind_error(LEADER, OSError(number, "no")) for number in errno.errorcode),
        _errors.assembly_timeout(5, None),
        _errors.assembly_timeout(5, wire.TimedOut([(2, 3)], [])),
        _errors.leader_unreachable(LEADER, "Connection refused"),
    ]
    texts = [describe_error(error, automatic=True) for error in errors]
    for reason in set(LossReason) - {LossReason.RAISED}:
        lost = RankLost("", rank=0, reason=reason, detail="no", host="a", pid=1)
        texts.append(describe_loss(lost))
    assert [text for text in texts if LIBRARY_WORDS.search(text)] == []
    assert [text for text in texts if not re.search(r"\. [A-Z]", text)] == []  # Each has advice.


@pytest.mark.parametrize(
    ("error", "words"),
    [
        (
            _errors.assembly_timeout(5, wire.TimedOut([(2, 3)], ["a\nb", "rank 7"])),
            r"only 2 of 4 workers .* missing nodes 2-3\. .* --timeout\.\n  a\\nb\n  rank 7",
        ),
        (
            _errors.join_refused(LEADER, wire.Refused(1, "secret", "no\x1b"), "It is in /home."),
            r"refused at gpu0:29600: no\\x1b\. It is in /home\.",
        ),
        (
            _errors.bind_error(Address("::2", 7), OSError(errno.EADDRNOTAVAIL, "not ours")),
            r"binding .* \[::2\]:7 failed: not ours\. .* --bind a local one, such as ':7'; .*",
        ),
        (
            _errors.leader_unreachable(LEADER, socket.gaierror("no such name")),
            r".* gpu0:29600: no such name\. .* raise --timeout\. In Kubernetes, .*",
        ),
        (
            _errors.leader_unreachable(LEADER, "refused", timed_out=False),
            r".* gpu0:29600: refused\. Check that node 0 .* reaches it\.",
        ),
    ],
)
def test_an_error_is_worded_from_its_fields(error, words):
    error.args = ("the library's message is not read",)
    assert re.fullmatch(words, describe_error(error))


def test_what_others_wrote_stays_as_it_is():
    lost = RankLost("", rank=1, reason=LossReason.RAISED, detail="rank 7 hung", host="rank 2")
    assert describe_loss(lost) == "node 1 (rank 2, pid 0) failed: rank 7 hung"


POD = {"KUBERNETES_SERVICE_HOST": "192.0.2.1"}


@pytest.mark.parametrize(
    ("environ", "host", "words"),
    [
        (POD, "train-1", "look for OOMKilled in `kubectl describe pod train-1`"),
        (POD, "a; reboot\n", "`kubectl describe pod POD`"),
        (POD, "--all", "`kubectl describe pod POD`"),
        (POD | {"SLURM_JOB_ID": "7"}, "gpu1", "look for OUT_OF_MEMORY in `sacct -j 7`"),
        ({}, "gpu1", "that host's dmesg"),
    ],
)
def test_a_node_that_vanished_is_looked_for_where_we_run(monkeypatch, environ, host, words):
    for name in "KUBERNETES_SERVICE_HOST", "SLURM_JOB_ID":
        monkeypatch.setenv(name, environ.get(name, ""))

    def describe(reason, detail):
        return describe_loss(RankLost("", rank=1, reason=reason, detail=detail, host=host))

    closed = describe(LossReason.DISCONNECTED, CLOSED_IN_ORDER)
    assert "probably killed. A common reason is running out of memory" in closed
    assert words in closed and closed.isprintable()
    reset = describe(LossReason.DISCONNECTED, "Connection reset by peer")
    assert words in reset and "unless the network broke the connection" in reset
    assert "memory" not in describe(LossReason.SILENT, "no word for 10 s")


async def test_the_librarys_records_are_worded_from_their_facts(autojump_clock, caplog):
    caplog.set_level(logging.INFO, "trio_replica")
    async with simulate(3) as sim:
        leader = Rank(sim, 0, timeout=30)
        await Rank(sim, 1, nnodes=3, name="other").raises(JoinRefused)
        for _ in range(11):
            await Rank(sim, 1, timeout=1).raises(AssemblyTimeout)
        timeout = await leader.raises(AssemblyTimeout)
    assert all(map(word_record, caplog.records))
    text = "\n".join([record.getMessage() for record in caplog.records] + [describe_error(timeout)])
    assert not LIBRARY_WORDS.search(text)
    for line in (
        r"a worker joined: node 1 \(node1, pid \d+\)",
        r"joined as node 1 \(node1, pid \d+\)",
        r"\d of 2 workers have joined; missing nodes? (1-)?2",
        r"node 1 \(.*\) dropped out before assembly: its deadline passed",
        r"node 1 \(.*\) dropped out .* \(more like this are not logged for a minute\)",
    ):
        assert re.search(f"^{line}$", text, re.MULTILINE), line


def test_the_source_of_the_settings_names_a_node(caplog, monkeypatch):
    caplog.set_level(logging.INFO, "trio_replica")
    monkeypatch.setenv("TRIO_REPLICA_RANK", "3")
    Rendezvous.from_env(addr="gpu0", nnodes=4)
    [record] = filter(word_record, caplog.records)
    assert record.getMessage() == "node 3 of 4 (rank from TRIO_REPLICA_*)"


@pytest.mark.slow
async def test_joins_refusals_and_a_timeout_speak_of_nodes(lab):
    leader = await lab.node(0, 3, "--name", "rank 8", *IDLE)
    stranger = await lab.node(2, 3, "--name", "rank 9", *IDLE)
    assert await stranger.exit_code() == 1
    assert (
        "the name is 'rank 8' on the leader but 'rank 9' on the worker for seat 2" in stranger.err
    )
    await leader.says("refused .* 'rank 9' on the worker for seat 2")
    worker = await lab.node(1, 3, "--name", "rank 8", "--timeout", 1, *IDLE)
    await leader.says(r"a worker joined: node 1 \(")
    assert await worker.exit_code() == 1
    assert "missing node 2." in worker.err and "raise --timeout" in worker.err


@pytest.mark.slow
async def test_a_spare_that_leaves_is_a_node_that_was_stopped(lab):
    leader, _ = await lab.nodes(2, *IDLE)
    await leader.child()
    spare = await lab.node("auto", 2, *IDLE)
    await spare.says("standing by")
    spare.signal(signal.SIGTERM)
    await leader.says("a node without a seat .* has gone: it was stopped from outside\n")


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
    assert "| SystemExit: rank 1 broke" in job.last_words()


@pytest.mark.parametrize(
    ("between", "is_shown"),
    [
        ({"event": "ended", "kind": "raised", "peer_rank": 1}, False),
        ({"event": "ended", "kind": "silent", "peer_rank": 2}, False),
        ({"event": "ended", "kind": "silent", "peer_rank": 1}, True),
        ({"event": "dropped", "peer_rank": 1, "levelno": logging.WARNING}, True),
    ],
)
def test_an_arrival_is_logged_again_only_if_that_node_had_gone(between, is_shown):
    lines = LibraryLines(local=False, animated=False)

    def shows(**facts):
        return lines(logging.makeLogRecord({"levelno": logging.INFO, "rank": 0} | facts))

    arrival = {"event": "joined", "msg": "node 1 (pod-1, pid 7)", "peer_rank": 1}
    assert shows(**arrival) and shows(event="assembled")
    shows(**between)
    assert shows(**arrival) == is_shown
