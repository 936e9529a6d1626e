"""Repeating a check, and believing only this attempt's own engine."""

import math
import signal
from dataclasses import replace

import pytest
import trio

from tests.commands.launcher.harness import IDLE, eventually, exit_codes, shell
from tests.commands.launcher.readiness.engines import Engine, once_there_is, server
from trio_replica.launching import Address
from trio_replica_commands.launcher.readiness import ReadinessOptions
from trio_replica_commands.launcher.readiness.checks import Check, CheckFailed
from trio_replica_commands.launcher.readiness.owners import Owners
from trio_replica_commands.launcher.readiness.probe import Probe
from trio_replica_commands.launcher.readiness.tally import GaveUp

HEALTH = "--health-addr=127.0.0.1:0"
HANGS = object()
LATE = "status 503, once the engine's own 20 s have run out"


REFUSED = "refused"
OUTSIDER = Owners(outsider="old (pid 7)")


class Scripted(Check):
    def __init__(self, answer):
        super().__init__("URL")
        self._answer = answer

    async def run(self):
        problem = self._answer()
        self.peer = None if problem == REFUSED else Address("127.0.0.1", 8000)
        if problem is HANGS:
            await trio.sleep_forever()
        if problem is LATE:
            await trio.sleep(20)
        if problem:
            raise CheckFailed(problem)


async def probe_until_it_gives_up(answer, deadline=math.inf, owners=OUTSIDER):
    async def find_owners(address):
        return owners

    options = ReadinessOptions(probe_interval=5, probe_timeout=5, probe_failures=3)
    probe, told = Probe(Scripted(answer), options, find_owners), []
    await probe.look_before_the_start()
    with pytest.raises(GaveUp) as gave_up:
        await probe.wait_for_a_pass(told.append, deadline, "the limit")
        await probe.watch(told.append)
    return str(gave_up.value), [reason and reason.full for reason in told]


async def test_startup_has_no_limit_and_only_failures_in_a_row_count(autojump_clock):
    later = iter([None, "a", "b", None, "c", "d", HANGS])
    problem, told = await probe_until_it_gives_up(
        lambda: REFUSED if trio.current_time() < 900 else next(later)
    )
    assert problem == "3 probes of URL failed in a row; the last: no answer within 5 s"
    assert told[-8:-1] == ["URL: refused", None, "URL: a", "URL: b", None, "URL: c", "URL: d"]
    assert 935 <= trio.current_time() <= 936


async def watch(answers, **options):
    """Return when readiness changed and to what, and when the probe gave up, if it did."""
    remaining, changes = iter(answers), [(0, True)]

    def tell(problem):
        is_ready = problem is None
        if is_ready != changes[-1][1]:
            changes.append((trio.current_time(), is_ready))

    probe = Probe(Scripted(lambda: next(remaining, None)), ReadinessOptions(**options), None)
    with trio.move_on_after(600):
        try:
            await probe.watch(tell)
        except GaveUp:
            return changes[1:], trio.current_time()
    return changes[1:], None


@pytest.mark.parametrize(
    ("answers", "options"),
    [
        ([HANGS], {}),
        ([HANGS, None, HANGS, None, HANGS], {}),
        ([HANGS], {"probe_timeout": 0.1}),
        ([HANGS], {"probe_failures": 2}),
        ([LATE], {"probe_timeout": 25}),
    ],
)
async def test_one_slow_check_is_only_logged(autojump_clock, caplog, answers, options):
    assert await watch(answers, **options) == ([], None)
    assert "stays ready" in caplog.text


@pytest.mark.parametrize(
    ("answers", "options", "changes", "gives_up_at"),
    [
        pytest.param([REFUSED], {}, [(5, False), (10, True)], None, id="refused"),
        pytest.param(["status 500"], {}, [(5, False), (10, True)], None, id="a prompt error"),
        pytest.param([HANGS, REFUSED], {}, [(15, False), (20, True)], None, id="slow, refused"),
        pytest.param([REFUSED, HANGS], {}, [(5, False), (20, True)], None, id="refused, slow"),
        pytest.param([HANGS] * 2, {}, [(20, False), (25, True)], None, id="slow twice"),
        pytest.param([HANGS] * 3, {}, [(20, False)], 30, id="frozen"),
        pytest.param([LATE] * 3, {"probe_timeout": 25}, [(50, False)], 75, id="a frozen worker"),
        pytest.param([HANGS], {"probe_failures": 1}, [(10, False)], 10, id="no second chance"),
    ],
)
async def test_any_other_failure_ends_readiness(
    autojump_clock, answers, options, changes, gives_up_at
):
    assert await watch(answers, **options) == (changes, gives_up_at)


async def test_the_startup_timeout_names_the_last_problem(autojump_clock):
    problem, told = await probe_until_it_gives_up(lambda: "status\n503", deadline=60)
    assert problem == "URL was not ready within the limit: status\\n503"
    assert None not in told and trio.current_time() == 60


@pytest.mark.parametrize(
    ("first_answers", "owners", "is_believed"),
    [
        pytest.param([None], Owners(has_ours=True), True, id="ours has the port now"),
        pytest.param([None], OUTSIDER, False, id="a leftover"),
        pytest.param([None], Owners(), False, id="a leftover on another host"),
        pytest.param([HANGS], Owners(), False, id="slow at first"),
        pytest.param([None, HANGS], Owners(), False, id="slow later"),
        pytest.param(["loading"], OUTSIDER, False, id="a leftover that was loading"),
        pytest.param([None, "busy"], OUTSIDER, False, id="a leftover that was busy"),
        pytest.param([REFUSED], OUTSIDER, True, id="a container"),
        pytest.param([None, REFUSED], OUTSIDER, True, id="a container, after the last one"),
        pytest.param(["502"], replace(OUTSIDER, ours_listen_elsewhere=True), True, id="a proxy"),
        pytest.param(["502"], Owners(), True, id="a proxy on another host"),
    ],
)
async def test_whose_pass_counts(autojump_clock, first_answers, owners, is_believed):
    first = iter(first_answers)
    _, told = await probe_until_it_gives_up(
        lambda: next(first, "late" if trio.current_time() > 90 else None), 60, owners
    )
    assert (None in told) == is_believed
    assert ("which was there before our child started" in told[-1]) != is_believed


async def why_not_ready(node, expected):
    """Wait until /status gives this reason."""

    async def has_it():
        return expected in ((await node.status())["not_ready"] or "")

    await eventually(has_it)
    assert (await node.get("/readyz"))[0] == 503


@pytest.mark.slow
async def test_a_server_left_on_the_port_is_never_taken_for_ours(lab, tmp_path):
    port = lab.reserve_port()
    leftover = await lab.spawn(server(port))
    await leftover.says("listening")
    ours = server(port, before=once_there_is(tmp_path / "loaded"))
    node = await lab.run("--serve", HEALTH, f"--probe=http://127.0.0.1:{port}/", *ours)
    await node.says(rf"not ready: .* \(pid {leftover.pid}\), which was there before our child")

    (tmp_path / "loaded").touch()
    await why_not_ready(node, f"(pid {leftover.pid}) listens at that port too")
    await leftover.kill()
    await node.says("every node is ready")
    assert node.err.count("every node is ready") == 1


@pytest.mark.slow
async def test_another_jobs_engine_is_not_ours_though_it_starts_later(lab):
    port = lab.reserve_port()
    node = await lab.run("--serve", HEALTH, f"--probe=http://127.0.0.1:{port}/", *IDLE)
    await node.child()
    other = await lab.run(*server(port))
    await why_not_ready(node, f"(pid {await other.child()}), which another launcher started")


@pytest.mark.slow
async def test_every_node_says_why_and_none_repeats_the_token(lab, nursery, tmp_path):
    engine = await Engine().start(nursery)
    engine.status, engine.text = 401, "s3cret is wrong"
    options = [
        *("--serve", HEALTH, f"--probe={engine.url}", "--probe-header=Key: ${KEY}"),
        *("--probe-interval=0.05", "--probe-failures=1000", "--log-format=json"),
    ]
    nodes = await lab.nodes(2, *options, *server(0), env={"KEY": "s3cret"})
    for node in nodes:
        await node.says(f"not ready: on node 0, {engine.url}: status 401")
        await why_not_ready(node, "status 401")
    assert engine.asked.headers["key"] == "s3cret"

    engine.status = 200
    await nodes[1].says("every node is ready")
    await nodes[0].says("which is not our child; taking it for the engine's container")
    engine.status = 500
    await why_not_ready(nodes[1], "status 500")
    for node in nodes:
        assert "s3cret" not in node.err + (await node.get("/status"))[1]


@pytest.mark.slow
async def test_a_command_probes_with_the_childrens_variables(lab, tmp_path):
    test = f"--probe-command=cat {tmp_path}/$RANK-of-{{nnodes}}"
    options = ["--local", "--nnodes=2", "--serve", HEALTH, "--probe-on=all", "--probe-failures=1"]
    node = await lab.run(*options, test, "--probe-interval=0.05", *IDLE)
    await node.child(2)
    (tmp_path / "0-of-2").touch()
    await why_not_ready(node, "on node 1, --probe-command: exit code 1")
    await node.says(r"on node 1, --probe-command: exit code 1 \(cat: ")
    (tmp_path / "1-of-2").touch()
    await node.says("every node is ready")
    (tmp_path / "1-of-2").unlink()
    assert await node.exit_code() == 1
    assert "node 1 on" in node.last_words() and "No such file" in node.last_words()


@pytest.mark.slow
async def test_a_command_that_passes_with_no_engine_is_not_believed(lab):
    node = await lab.run("--serve", HEALTH, "--probe-command=true", *IDLE)
    await why_not_ready(node, "passed before our child had started")


@pytest.mark.slow
async def test_status_names_a_check_that_comes_before_the_children(lab):
    node = await lab.run("--serve", HEALTH, "--before-attempt=sleep 600", *IDLE)
    await why_not_ready(node, "the --before-attempt command")


@pytest.mark.slow
async def test_workers_probe_when_asked_to(lab):
    url = f"http://127.0.0.1:{lab.reserve_port()}/"
    options = [f"--probe={url}", "--probe-on=all", "--startup-timeout=0.1"]
    nodes = [await lab.node(0, 2, *IDLE), await lab.node(1, 2, *options, *IDLE)]
    assert await exit_codes(nodes) == [1, 1]
    assert f"{url} was not ready within --startup-timeout 0.1" in nodes[0].last_words()


@pytest.mark.slow
async def test_probes_stop_for_a_drain(lab, nursery):
    engine = await Engine().start(nursery)
    engine.status = 200
    options = [f"--probe={engine.url}", "--probe-interval=0.01", "--probe-failures=1"]
    options.append("--probe-any-server")
    node = await lab.run("--serve", *options, *shell("trap 'echo slowly; sleep 0.5; exit 0' TERM"))
    await node.child()
    await node.says("every node is ready")
    node.signal(signal.SIGTERM)
    await node.says("slowly")
    engine.status = 503
    assert await node.exit_code() == 0


@pytest.mark.slow
async def test_a_server_that_was_never_ready_is_drained_with_no_delay(lab):
    probe = f"--probe=http://127.0.0.1:{lab.reserve_port()}/"
    node = await lab.run("--local", "--nnodes=2", "--serve", "--drain-delay=600", probe, *IDLE)
    await node.child(2)
    node.signal(signal.SIGTERM)
    assert await node.exit_code() == 0
