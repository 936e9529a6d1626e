"""What `trio-replica status` makes of its line, and of a leader's answer."""

import json
from dataclasses import replace

import pytest

from tests.commands.invoking import invoke
from trio_replica import RankStatus, ReplicaError, SpareStatus, Status
from trio_replica_commands import status as command

LEADER = RankStatus(0, "node0", 4711, "waiting", 0)
WORKER = RankStatus(1, "node1", 5120, "waiting", 1.23)
ASSEMBLING = Status("812.0", 4, "assembling", None, 0, (LEADER, WORKER), (2, 3))


@pytest.fixture
def ask(monkeypatch):
    """Run the command against a leader that has this status, and this answer to any question."""

    def ask(status, *flags, answer=None):
        async def query_status(addr, **options):
            ask.options = options
            return status

        async def ask_leader(addr, question, **options):
            if isinstance(answer, Exception):
                raise answer
            return answer

        monkeypatch.setattr(command, "query_status", query_status)
        monkeypatch.setattr(command, "ask_leader", ask_leader)
        return invoke("status", "node0", *flags)

    return ask


def test_the_table_is_the_manuals(ask):
    assert ask(ASSEMBLING).stdout == (
        "replica 812.0: assembling, 2 of 4 nodes, attempt 0\n"
        "NODE  HOST   PID   STATE    LAST WORD\n"
        "0     node0  4711  waiting  0.0 s ago\n"
        "1     node1  5120  waiting  1.2 s ago\n"
        "2-3                missing\n"
    )


def test_each_node_has_one_line_whatever_it_calls_itself(ask):
    spares = (SpareStatus("x" * 500 + "\nforged", 7, "spare", 0), SpareStatus("y", 8, "\x1b[2J", 0))
    lines = ask(replace(ASSEMBLING, name="a\nb", id="\r", spares=spares)).stdout.splitlines()
    assert len(lines) == 7 and all(line.isprintable() for line in lines)
    assert ", 1 spare, " in lines[0]


@pytest.mark.parametrize(
    ("state", "worker", "here", "words"),
    [
        ("restarting", "silent", 1, "was lost. The nodes are stopping, and will re-form."),
        ("stopping", "disconnected", 1, "will re-form only if the attempt counts as stable."),
        ("ended", "raised", 2, "reported why, in its log. The nodes are stopping."),
    ],
)
def test_a_failure_has_a_line_of_its_own(ask, state, worker, here, words):
    status = Status("", 2, state, None, 3, (LEADER, replace(WORKER, state=worker)), ())
    summary, failure, *_ = ask(status).stdout.splitlines()
    assert summary == f"replica: {state}, {here} of 2 nodes, attempt 3"
    assert failure.startswith("attempt 3 has failed: node 1 ") and failure.endswith(words)


def test_a_good_ending_is_no_failure(ask):
    status = Status("", 2, "ended", None, 0, (LEADER, replace(WORKER, state="shutdown")), ())
    assert "failed" not in ask(status).stdout


def test_json_and_the_timeout(ask):
    assert json.loads(ask(ASSEMBLING, "--json").stdout)["missing"] == [2, 3]
    assert ask.options["timeout"] == 5
    ask(ASSEMBLING, "--timeout", "0.5", "--no-secret")
    assert ask.options == {"secret": False, "tls": None, "timeout": 0.5}


@pytest.mark.parametrize(
    ("answer", "words"), [("hello", "is no launcher"), (ReplicaError("too busy"), "too busy")]
)
def test_without_stacks_the_table_is_still_shown_and_the_code_is_1(ask, answer, words):
    result = ask(ASSEMBLING, "--stacks", answer=answer)
    assert result.exit_code == 1 and words in result.stderr
    assert "2 of 4 nodes" in result.stdout


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ([], "give the leader's address"),
        ([], "or give the job's own flags"),
        (["127.0.0.1", "--master-addr=127.0.0.1"], "not both"),
        (["127.0.0.1", "127.0.0.1"], "give one address"),
        (["127.0.0.1:port"], "port"),
        (["127.0.0.1", "--timeout=0"], "--timeout: give a number of seconds above 0"),
        (["127.0.0.1", "--jsno"], "Did you mean --json?"),
        (["127.0.0.1", "--secret-file=/nonexistent"], "--secret-file: cannot read the file"),
    ],
)
def test_a_wrong_line_is_a_usage_error(line, words):
    result = invoke("status", *line)
    assert (result.exit_code, result.stdout) == (2, "")
    assert words in result.stderr


def test_the_help_has_every_flag():
    result = invoke("status", "--help")
    assert result.exit_code == 0
    for words in "ADDR", "--json", "--stacks", "[default: 5]", "--secret-file", "--tls-ca":
        assert words in result.stdout
