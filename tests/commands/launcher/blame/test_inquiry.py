"""When the first child to fail is only a victim, every node still names the cause."""

import json
import os
import signal
import socket
import sys

import pytest

from tests.commands.launcher.blame.recorders import fake_all_reduce
from tests.commands.launcher.harness import IDLE, exit_codes, python, shell

pytestmark = pytest.mark.slow

VICTIM = shell("trap 'echo Connection closed by peer >&2; exit 1' USR2")


async def fail_the_victim(node, *others):
    """Return once an inquiry is open on `others`."""
    os.kill(await node.child(), signal.SIGUSR2)
    for other in others:
        while (await other.status())["state"] != "stopping":
            pass


@pytest.mark.parametrize("culprits_rank", [0, 2])
async def test_a_slow_culprit_has_time_to_show_its_error(lab, culprits_rank):
    slow = shell("trap 'echo ValueError: bad batch >&2; exit 42' USR2")
    culprit = await lab.node(culprits_rank, 3, "--health-addr=127.0.0.1:0", *slow)
    victim, bystander = await lab.node(1, 3, *VICTIM), await lab.node(2 - culprits_rank, 3, *IDLE)
    pid = await culprit.child()
    await fail_the_victim(victim, culprit)
    os.kill(pid, signal.SIGUSR2)

    assert await exit_codes([culprit, victim, bystander]) == [42] * 3
    for node in culprit, victim, bystander:
        assert node.last_words() == (
            f"first failure: node {culprits_rank} on {socket.gethostname()}: "
            f"sh (RANK {culprits_rank}, pid {pid}) exited with code 42\n"
            "    | ValueError: bad batch\n"
            "  evidence: the last error in the child's output\n"
            "  then: RANK 1 failed with exit code 1: Connection closed by peer\n"
        )


API_SERVER_HAS_LEFT = "RuntimeError: Process ApiServer_1 (PID: 7) died with exit code None"


@pytest.mark.parametrize(
    ("complaint", "ending", "engine", "number", "code"),
    [
        ("Connection closed by peer", "exit 0", IDLE, signal.SIGKILL, 137),
        ("Connection closed by peer", "kill -KILL $$", IDLE, signal.SIGKILL, 137),
        (API_SERVER_HAS_LEFT, "exit 1", shell("trap 'exit 0' USR2"), signal.SIGUSR2, 1),
    ],
    ids=["it exits with 0", "it kills itself", "its API server has left"],
)
async def test_a_server_that_ends_itself_for_a_lost_peer_is_not_the_cause(
    lab, complaint, ending, engine, number, code
):
    complains = shell(f"trap 'echo \"{complaint}\" >&2; {ending}' USR2")
    victim = await lab.node(0, 2, "--serve", *complains)
    culprit = await lab.node(1, 2, "--serve", "--health-addr=127.0.0.1:0", *engine)
    pid = await culprit.child()
    await fail_the_victim(victim, culprit)
    os.kill(pid, number)
    assert await exit_codes([victim, culprit]) == [code, code]
    assert victim.last_words().startswith("first failure: node 1 ")


async def test_a_culprit_that_never_exits_is_a_suspect_by_its_error_file(lab):
    record = json.dumps({"message": {"message": "ValueError: bad batch"}})
    records = f"echo '{record}' > $TORCHELASTIC_ERROR_FILE"
    victim, culprit = await lab.node(0, 2, *VICTIM), await lab.node(1, 2, *shell(records))
    await culprit.child()
    await fail_the_victim(victim)
    assert await exit_codes([victim, culprit]) == [1, 1]
    assert victim.last_words() == culprit.last_words()
    assert "the suspect is RANK 1\n    | ValueError: bad batch\n" in victim.last_words()


async def test_a_frozen_leader_cannot_keep_a_node_from_failing(lab):
    leader = await lab.node(0, 2, "--silence-timeout=600", *IDLE)
    victim = await lab.node(1, 2, "--silence-timeout=600", *VICTIM)
    await leader.child()
    await victim.child()
    leader.signal(signal.SIGSTOP)
    await fail_the_victim(victim)
    assert await victim.exit_code() == 1
    assert "Connection closed by peer" in victim.last_words()


async def test_an_ordinary_crash_needs_no_word_from_anybody(lab):
    nodes = await lab.nodes(3, "--silence-timeout=600", *IDLE)
    pids = [await node.child() for node in nodes]
    nodes[2].signal(signal.SIGSTOP)
    os.kill(pids[1], signal.SIGKILL)
    await nodes[0].says("stopping: node 1 .* was killed by SIGKILL")
    assert await exit_codes(nodes[:2]) == [137, 137]
    assert "suspect" not in nodes[0].err


async def test_the_error_is_quoted_through_a_progress_bar_and_a_long_farewell(lab):
    code = (
        "import atexit, sys\n"
        "atexit.register(lambda: print('syncing\\n' * 500, file=sys.stderr))\n"
        "for n in range(101): sys.stderr.write(f'\\r{n}%')\n"
        "raise ValueError('bad batch')"
    )
    node = await lab.run(*python(code))
    assert await node.exit_code() == 1
    assert "    | 100%Traceback" in node.last_words()
    assert "    | ValueError: bad batch\n" in node.last_words()


async def test_a_drain_does_not_make_a_culprit_of_the_child_that_it_stops(lab):
    options = ["--serve", "--health-addr=127.0.0.1:0"]
    leader = await lab.node(0, 2, *options, *shell("trap 'exit 0' TERM"))
    victim = await lab.node(1, 2, *options, *VICTIM)
    await leader.child()
    await fail_the_victim(victim, leader)
    leader.signal(signal.SIGTERM)
    assert await exit_codes([leader, victim]) == [1, 1]
    assert "(RANK 1, pid" in leader.last_words() and "suspect" not in leader.err


async def test_a_signal_does_not_hide_the_failure_that_came_before_it(lab):
    victim, other = await lab.nodes(2, "--health-addr=127.0.0.1:0", *VICTIM)
    await other.child()
    await fail_the_victim(victim, other)
    victim.signal(signal.SIGTERM)
    assert await exit_codes([victim, other]) == [1, 1]
    assert "| Connection closed by peer" in other.last_words()


async def test_a_victims_exit_code_rules_out_no_restart(lab):
    victim, frozen = await lab.nodes(2, "--max-restarts=1", "--no-restart-on=1", *VICTIM)
    os.kill(await frozen.child(), signal.SIGSTOP)
    await fail_the_victim(victim)
    await victim.says("restart 1 of 1")
    assert "the suspect is RANK 1\n" in victim.err


async def test_an_error_that_every_rank_raises_is_told_once_and_can_be_final(lab, tmp_path):
    code = (
        "import os, time\n"
        "open(os.environ['RANK'], 'w').close()\n"
        "while len(os.listdir()) < 3: time.sleep(0.01)\n"
        "raise ValueError('loss is NaN')"
    )
    flags = ["--max-restarts=1", "--no-restart-on=1"]
    nodes = await lab.nodes(3, *flags, sys.executable, "-c", code, cwd=tmp_path)
    assert await exit_codes(nodes) == [1, 1, 1]
    for node in nodes:
        assert node.last_words().startswith("first failure: RANKs 0-2 failed alike")
        assert node.last_words().count("| ValueError: loss") == 1 and "restart 1" not in node.err


@pytest.mark.parametrize(
    "blocks",
    ["atexit.register(time.sleep, 600)", "threading.Thread(target=time.sleep, args=[600]).start()"],
)
@pytest.mark.parametrize("flags", [["--grace=1"], ["--grace=600", "--hang-timeout=1"]])
async def test_a_child_whose_main_thread_has_died_has_failed(lab, blocks, flags):
    code = f"import atexit, threading, time; {blocks}; raise ValueError('bad batch')"
    node = await lab.run(*flags, sys.executable, "-c", code)
    assert await node.exit_code() == 1
    assert "an exception has ended its main thread" in node.last_words()
    assert "| ValueError: bad batch" in node.last_words()


async def test_such_a_child_has_its_grace_for_its_exit_handlers(lab):
    saves = "lambda: (time.sleep(3), print('saved'))"
    code = f"import atexit, time; atexit.register({saves}); raise ValueError('bad batch')"
    node = await lab.run(sys.executable, "-c", code)
    assert await node.exit_code() == 1
    assert node.out == "saved\n" and "exited with code 1" in node.last_words()


async def test_a_wrapper_may_go_on_after_its_python_has_failed(lab):
    first = f"{sys.executable} -c 'raise ValueError(1)'"
    script = f"{first} 2>/dev/null; sleep 3; echo went on"
    node = await lab.run("--hang-timeout=600", "--grace=0", "sh", "-c", script)
    assert await node.exit_code() == 0


async def test_a_lost_connection_that_nothing_explains_has_no_known_cause(lab):
    victim, other = await lab.nodes(2, *VICTIM)
    await other.child()
    await fail_the_victim(victim)
    assert await exit_codes([victim, other]) == [1, 1]
    assert other.last_words().startswith("first failure: the cause is unknown")
    assert "suspect" not in other.err and "  RANK 1: no stack" in other.last_words()


OPTIONAL = """\
import os, sys, time
rank = int(os.environ["RANK"])
try:
    {optional}
except Exception as error:
    print("doing without:", error)
open(str(rank), "w").close()
while len(os.listdir()) < 3:
    time.sleep(0.01)
"""


@pytest.mark.parametrize("optional", ["import apex", "open('no-such-cache')"])
async def test_an_error_that_all_have_handled_is_not_the_one_that_they_share(
    lab, tmp_path, optional
):
    code = OPTIONAL.format(optional=optional) + "sys.exit(1) if rank == 2 else time.sleep(600)"
    nodes = await lab.nodes(3, sys.executable, "-c", code, cwd=tmp_path)
    assert await exit_codes(nodes) == [1, 1, 1]
    assert nodes[0].last_words().startswith("first failure: node 2 ")
    assert "apex" not in nodes[0].last_words()


@pytest.mark.parametrize(
    "fault", ["raise ValueError('loss is NaN')", "os.kill(os.getpid(), 6)"], ids=["raise", "abort"]
)
async def test_nor_does_it_hide_the_one_that_they_do(lab, tmp_path, fault):
    no_core = "import resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0))\n"
    code = no_core + OPTIONAL.format(optional="open('no-such-cache')") + fault
    nodes = await lab.nodes(3, sys.executable, "-c", code, cwd=tmp_path)
    assert len(set(await exit_codes(nodes))) == 1
    assert " failed alike, " in nodes[0].last_words()


@pytest.mark.parametrize("code", [1, -1])
async def test_errors_on_standard_output_tell_a_victim_from_its_culprit(lab, code):
    script = f"""if True:
        import os, sys, time
        is_the_victim = os.environ["RANK"] == "0"
        try:
            raise OSError("Connection closed by peer" if is_the_victim else "out of memory")
        except OSError as error:
            print(error)
        time.sleep(0 if is_the_victim else 1.5)
        sys.exit({code})
    """
    nodes = await lab.nodes(2, sys.executable, "-c", script)
    assert await exit_codes(nodes) == [code % 256] * 2
    assert nodes[0].last_words().startswith("first failure: node 1 ")
    assert "| OSError: out of memory" in nodes[0].last_words()


async def test_a_failure_stands_though_an_exit_handler_then_exits_with_0(lab, tmp_path):
    leaves = "lambda: [time.sleep(0.01) for _ in iter(os.listdir, ['go'])] + [os._exit(0)]"
    code = f"import atexit, os, time; atexit.register({leaves}); raise ValueError('bad batch')"
    flags = ["--grace=0", "--health-addr=127.0.0.1:0"]
    culprit = await lab.node(1, 3, *flags, sys.executable, "-c", code, cwd=tmp_path)
    others = [await lab.node(rank, 3, *IDLE) for rank in (0, 2)]
    while (await culprit.status())["state"] != "stopping":
        pass
    (tmp_path / "go").touch()
    assert await exit_codes([culprit, *others]) == [1, 1, 1]
    assert "| ValueError: bad batch" in others[0].last_words()


@pytest.mark.parametrize(
    "watchdog",
    [
        "faulthandler.dump_traceback_later(1, exit=True)",
        "signal.alarm(1)",
        "threading.Timer(1, os._exit, [1]).start()",
    ],
)
async def test_a_rank_that_its_own_watchdog_ends_while_it_waits_is_a_victim(
    lab, tmp_path, watchdog
):
    (tmp_path / "train.py").write_text(
        f"import faulthandler, os, signal, threading, time; {fake_all_reduce(tmp_path)}\n"
        f"if os.environ['RANK'] == '0': {watchdog}; all_reduce()\n"
        "time.sleep(600)"
    )
    node = await lab.run("--nproc-per-node=2", tmp_path / "train.py")
    assert await node.exit_code() != 0
    assert "gave up waiting for another; the suspect is RANK 1\n" in node.last_words()


async def test_the_end_of_a_long_message_is_quoted(lab):
    message = "Caught OSError in a worker.\\n" + "  some frame\\n" * 900 + "OSError: truncated"
    node = await lab.run(sys.executable, "-c", f"raise OSError('{message}')")
    assert await node.exit_code() == 1
    assert "| OSError: Caught OSError" in node.last_words()
    assert "| OSError: truncated\n" in node.last_words()


async def test_an_error_that_a_stuck_cleanup_has_in_hand_is_shown(lab, tmp_path):
    (tmp_path / "train.py").write_text(
        f"import os, time; {fake_all_reduce(tmp_path)}; print('up')\n"
        "if os.environ['RANK'] == '0': all_reduce()\n"
        "try: raise ValueError('NaN loss')\n"
        "finally: time.sleep(600)"
    )
    node = await lab.run("--nproc-per-node=2", "--hang-timeout=2", tmp_path / "train.py")
    assert await node.exit_code() == 1
    assert "suspect is RANK 1\n" in node.last_words() and "| ValueError: NaN" in node.last_words()


async def test_a_victim_that_is_aborted_is_not_blamed_for_a_subprocess_that_failed(lab):
    code = """if True:
        import os, resource, subprocess, sys, time
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if os.environ["RANK"] == "0":
            subprocess.run([sys.executable, "-c", "1 / 0"], capture_output=True)
            os.write(2, b"what(): Watchdog caught collective operation timeout\\n")
            os.abort()
        time.sleep(600)
    """
    node = await lab.run("--nproc-per-node=2", sys.executable, "-c", code)
    assert await node.exit_code() == 128 + signal.SIGABRT
    assert "the suspect is RANK 1\n" in node.last_words()
