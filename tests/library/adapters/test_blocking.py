"""The block with a plain `with`. What needs a process of its own is in `test_processes.py`."""

import contextlib
import math
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import trio

from tests.library.adapters import peers
from tests.library.adapters.peers import library_threads, settings, until
from tests.library.helpers.loopback import PATIENCE, assert_port_is_free
from trio_replica import (
    Assembled,
    AssemblyTimeout,
    Ended,
    JoinRefused,
    Listening,
    RankLost,
    Replica,
    blocking,
)


def open_replica(**arguments):
    """Unless a test asks for it, nothing may end pytest's own process."""
    return blocking.open_replica(**{"exit_after": math.inf} | arguments)


def press_ctrl_c():
    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)


def test_members_collectives_and_channels(port, peer):
    async def other(replica):
        await replica.barrier()
        await replica.broadcast()
        await replica.all_gather("b")
        channel = replica.channel("commands")
        answers = await channel.ask("ready?")
        await (await channel.receive()).reply("ok")
        for step in range(3):
            await channel.send(step)
        replica.request_stop("maintenance")
        await replica.finish()
        return answers

    worker = peer(other)
    with open_replica(**settings(port)) as replica:
        assert [member.address for member in replica.members()] == [replica.address] * 2
        replica.barrier()
        assert replica.broadcast("x") == "x"
        assert replica.all_gather("a") == ["a", "b"]
        channel = replica.channel("commands")
        message = channel.receive()
        assert (message.sender, message.value, message.wants_reply) == (1, "ready?", True)
        message.reply("yes")
        assert channel.ask("load") == {1: "ok"}
        assert replica.stop_requested() == "maintenance"
        replica.finish()
        replica.check()
        assert next(channel).value == 0
    assert library_threads() == []
    assert [message.value for message in channel] == [1, 2]
    assert worker.outcome() == {0: "yes"}
    with pytest.raises(trio.ClosedResourceError):
        replica.barrier()


@pytest.mark.parametrize(
    ("argument", "error"),
    [
        ({"exit_after": -1}, ValueError),
        ({"exit_after": math.nan}, ValueError),
        ({"exit_after": None}, TypeError),
        ({"on_loss": "stop"}, TypeError),
        ({"on_loss": peers.idle}, TypeError),
        ({"attempt": -1}, ValueError),
    ],
)
def test_bad_arguments(argument, error):
    with pytest.raises(error, match=next(iter(argument))), open_replica(**argument):
        pass


def test_failed_assemblies(port, peer):
    with pytest.raises(AssemblyTimeout), open_replica(**settings(port, timeout=0.01)):
        pass
    assert library_threads() == []
    peer(rank=0, name="theirs")
    with pytest.raises(JoinRefused), open_replica(**settings(port, rank=1, name="ours")):
        pass


def test_a_name_lookup_leaves_no_thread(port, peer, monkeypatch):
    def getaddrinfo(*args, **kwargs):
        threads.add(threading.current_thread())
        return real(*args, **kwargs)

    threads, real = set(), socket.getaddrinfo
    peer(peers.finish, rank=0)
    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    with open_replica(**settings(port, rank=1, addr=f"localhost:{port}")) as replica:
        replica.finish()
    assert "trio-replica lookup" in {thread.name for thread in threads}
    assert library_threads() == []


def test_timeouts(port, peer):
    peer(peers.finish)
    with open_replica(**settings(port)) as replica:
        channel = replica.channel("a")
        for call in channel.receive, replica.stop_requested:
            with pytest.raises(TimeoutError):
                call(timeout=0)
        with pytest.raises(TimeoutError):
            channel.ask("anyone?", timeout=0.01)
        with pytest.raises(ValueError, match="timeout must be 0 or more"):
            channel.receive(timeout=-1)
        replica.request_stop("now")
        assert replica.stop_requested(timeout=0) == "now"

        sent = 0
        with pytest.raises(TimeoutError):  # Nobody reads, so the room runs out.
            while True:
                channel.send([sent, "x" * 50_000], to=0, timeout=0)
                sent += 1
        assert sent
        assert [channel.receive(timeout=0).value[0] for _ in range(sent)] == list(range(sent))
        replica.finish()
        assert list(channel) == []


def test_a_timeout_of_zero_polls_however_many_checkpoints_the_call_passes(monkeypatch):
    async def stop_requested(replica):
        for _ in range(100):
            await trio.lowlevel.checkpoint()
        return "ready"

    monkeypatch.setattr(Replica, "stop_requested", stop_requested)
    with open_replica() as replica:
        assert replica.stop_requested(timeout=0) == "ready"


def test_calls_from_several_threads():
    def send(name):
        for n in range(20):
            replica.channel("a").send([name, n], to=0)

    def receive(_):
        return [tuple(replica.channel("a").receive().value) for _ in range(20)]

    with ThreadPoolExecutor(8) as pool, open_replica() as replica:
        received = pool.map(receive, range(4))
        list(pool.map(send, range(4)))
        everything = sorted(value for values in received for value in values)
    assert everything == [(name, n) for name in range(4) for n in range(20)]


# A loss


def test_a_loss_reaches_on_loss_every_call_and_the_end_of_the_block(port, peer):
    peer(peers.fail_on_request)
    seen = []

    def on_loss(error):
        seen.append((error.detail, threading.current_thread().name))

    with (
        ThreadPoolExecutor() as pool,
        pytest.raises(RankLost, match="the engine crashed"),
        open_replica(**settings(port, on_loss=on_loss)) as replica,
    ):
        replica.check()
        elsewhere = pool.submit(replica.channel("a").receive)
        replica.request_stop()
        for call in replica.barrier, replica.check, replica.stop_requested, elsewhere.result:
            with pytest.raises(RankLost) as caught:
                call()
            assert caught.value.data == {"code": 7}
    assert seen == [("the engine crashed", "trio-replica callbacks")]
    assert library_threads() == []


def test_the_verdict_is_in_reach_without_a_call(port, peer):
    peer(peers.fail_on_request)
    with pytest.raises(RankLost), open_replica(**settings(port)) as replica:
        assert (replica.loss, replica.restarts) == (None, 0)
        replica.request_stop()
        until(lambda: replica.loss)
    assert (replica.loss.rank, replica.loss.data) == (1, {"code": 7})
    with pytest.raises(trio.ClosedResourceError):
        replica.barrier()
    with open_replica() as replica:
        replica.shutdown()
    assert replica.loss is None


def test_fail_passes_its_arguments_on():
    with (
        mock.patch.object(Replica, "fail", autospec=True, side_effect=Replica.fail) as fail,
        pytest.raises(RankLost),
        open_replica() as replica,
    ):
        replica.fail("broken", data=7, final=True)
    fail.assert_called_once_with(mock.ANY, "broken", data=7, final=True)


def test_the_loss_shows_where_the_body_was():
    def train(replica):
        replica.fail("broken")
        replica.check()

    with pytest.raises(RankLost) as caught, open_replica() as replica:
        train(replica)
    assert "train" in [entry.name for entry in caught.traceback]


def test_a_body_that_never_asks_gets_the_loss_at_its_end(port, peer):
    peer(peers.fail_on_request)
    with pytest.raises(RankLost), open_replica(**settings(port)) as replica:
        replica.request_stop()
        until(lambda: replica.ending)


def test_left_is_harmless_to_a_body_that_was_not_cut_short(port, peer, monkeypatch):
    async def other(replica):
        await replica.broadcast("last words", root=1)

    monkeypatch.setattr(blocking, "LEAVING_TOGETHER_SECONDS", PATIENCE)
    worker, losses = peer(other), []
    with open_replica(**settings(port, on_loss=losses.append)) as replica:
        assert replica.broadcast(root=1) == "last words"
        worker.outcome()
    assert (replica.ending.kind, losses) == ("left", [])


@pytest.mark.parametrize("through", ["check", "on_loss"])
def test_left_is_a_loss_to_a_body_that_heard_of_it(port, peer, monkeypatch, through):
    wait = 0 if through == "on_loss" else PATIENCE
    monkeypatch.setattr(blocking, "LEAVING_TOGETHER_SECONDS", wait)
    peer(peers.leave)
    losses = []
    with (
        pytest.raises(RankLost, match="left"),
        open_replica(**settings(port, on_loss=losses.append)) as replica,
        contextlib.suppress(RankLost),
    ):
        until(replica.check if through == "check" else lambda: losses)
    assert len(losses) == 1


@pytest.mark.slow
def test_a_shutdown_that_the_leader_never_confirms_is_a_loss(port, peer):
    leader, losses = peer(rank=0), []
    arguments = settings(port, rank=1, silence_timeout=0.5, on_loss=losses.append)
    with pytest.raises(RankLost, match="silent"), open_replica(**arguments) as replica:
        leader.freeze()
        replica.shutdown()
        until(lambda: losses)


@pytest.mark.parametrize(
    ("error", "detail"),
    [(ValueError("bad shard"), "ValueError: bad shard"), (SystemExit(3), "SystemExit: 3")],
)
def test_the_bodys_exception_comes_out_and_is_reported(port, peer, error, detail):
    worker, losses = peer(), []
    with (
        pytest.raises(type(error)) as caught,
        open_replica(**settings(port, on_loss=losses.append)),
    ):
        raise error
    assert caught.value is error and error.__context__ is None and losses == []
    assert not hasattr(error, "__notes__")
    assert (worker.outcome().reason, worker.outcome().detail) == ("raised", detail)


GLOO_ERROR = "[gloo/transport/tcp/pair.cc:553] Connection closed by peer [127.0.0.1]:4711"


@pytest.mark.parametrize("in_a_group", [False, True])
def test_an_error_that_a_dying_peer_caused_is_not_the_first_cause(
    port, peer, monkeypatch, in_a_group
):
    """gloo sees its own connection to that peer close before the library sees ours."""

    async def fail_a_moment_later(replica):
        await replica.stop_requested()
        await trio.sleep(0.1)
        replica.fail("the true cause")

    monkeypatch.setattr("trio_replica._adapters.thread._VICTIM_SECONDS", PATIENCE)
    peer(fail_a_moment_later)
    error = RuntimeError(GLOO_ERROR)
    error = ExceptionGroup("from a task group", [error]) if in_a_group else error
    with pytest.raises(type(error)), open_replica(**settings(port)) as replica:
        replica.request_stop()
        raise error
    assert (replica.loss.rank, replica.loss.detail) == (1, "the true cause")


@pytest.mark.parametrize("text", ["NCCL: out of memory", "upload: Connection reset by peer"])
def test_any_other_error_is_reported_at_once(port, peer, monkeypatch, text):
    monkeypatch.setattr("trio_replica._adapters.thread._VICTIM_SECONDS", math.inf)
    worker = peer(peers.idle)
    with pytest.raises(RuntimeError), open_replica(**settings(port)):
        raise RuntimeError(text)
    assert worker.outcome().detail == f"RuntimeError: {text}"


def test_the_bodys_exception_beats_a_loss_and_notes_it(port, peer):
    peer(peers.fail_on_request)
    with pytest.raises(ConnectionError) as caught, open_replica(**settings(port)) as replica:
        replica.request_stop()
        until(lambda: replica.ending)
        raise ConnectionError("a neighbour hung up")
    [note] = caught.value.__notes__
    assert "rank 1" in note and "the engine crashed" in note


# A shutdown


@pytest.mark.parametrize("call", ["pending", "next", "in another thread"])
def test_a_shutdown_unwinds_the_block_with_no_exception(port, peer, call):
    peer(peers.shut_down_on_request)
    losses = []
    with (
        ThreadPoolExecutor() as pool,
        open_replica(**settings(port, on_loss=losses.append)) as replica,
    ):
        replica.request_stop()
        if call == "in another thread":
            pool.submit(replica.barrier).result()
        with contextlib.suppress(Exception):
            replica.barrier() if call == "pending" else until(replica.check)
        pytest.fail("the body went on")
    assert (replica.ending.detail, losses) == ("enough", [])
    with pytest.raises(trio.ClosedResourceError):
        replica.check()


def test_the_outer_blocks_shutdown_passes_through_an_inner_block():
    with open_replica() as outer:
        with open_replica():
            outer.shutdown()
            outer.check()
        pytest.fail("the outer body went on")


# Callbacks


def test_callbacks_may_call_the_replica(port, peer, caplog):
    async def other(replica):
        await replica.barrier()
        await peers.fail_on_request(replica)

    def on_event(event):
        if isinstance(event, Ended):
            replica.barrier()

    def on_loss(error):
        replica.request_stop()
        replica.shutdown()
        with pytest.raises(RankLost):
            replica.channel("a").receive()
        done.append(True)
        replica.check()

    peer(other)
    done = []
    arguments = settings(port, on_event=on_event, on_loss=on_loss)
    with pytest.raises(RankLost, match="engine"), open_replica(**arguments) as replica:
        replica.barrier()
        replica.request_stop()
        until(lambda: done)
    assert caplog.records == []


@pytest.mark.parametrize("error", [KeyError("oops"), SystemExit(2)])
def test_an_on_loss_that_raises_is_logged_and_hides_nothing(caplog, error):
    def on_loss(loss):
        raise error

    with pytest.raises(RankLost, match="broken"), open_replica(on_loss=on_loss) as replica:
        replica.fail("broken")
    assert [record.exc_info[1] for record in caplog.records] == [error]


def test_an_on_loss_that_hangs_does_not_hold_the_block_for_ever(monkeypatch, caplog):
    monkeypatch.setattr(blocking, "_CALLBACK_SECONDS", 0.01)
    monkeypatch.setattr(blocking, "end_process", lambda *_: None)
    release = threading.Event()
    arguments = {"on_loss": lambda _: release.wait(), "exit_after": 0}
    with pytest.raises(RankLost), open_replica(**arguments) as replica:
        replica.fail("broken")
    assert "still not returned" in caplog.text
    release.set()
    for thread in library_threads():
        thread.join()


@pytest.mark.parametrize("when", [Listening, Assembled])
def test_an_exception_in_on_event_counts_as_the_bodys(port, peer, when):
    def on_event(event):
        if isinstance(event, when):
            raise KeyError("oops")

    worker = peer() if when is Assembled else None
    with pytest.raises(KeyError), open_replica(**settings(port, on_event=on_event)) as replica:
        replica.barrier()
    if worker:
        assert worker.outcome().detail == "KeyError: 'oops'"


def test_exit_after_spares_a_body_that_has_left_or_was_shut_down(monkeypatch):
    ended = []
    monkeypatch.setattr(blocking, "end_process", lambda loss, *_: ended.append(loss.detail))
    with open_replica(exit_after=0) as replica:
        replica.shutdown()
        time.sleep(0.05)
    with pytest.raises(RankLost), open_replica(exit_after=PATIENCE) as replica:
        replica.fail("left in time")
    assert library_threads() == []  # So nothing can fire later.
    with pytest.raises(RankLost), open_replica(exit_after=0) as replica:
        replica.fail("stuck")
        until(lambda: ended)
    assert ended == ["stuck"]


# Ctrl-C and other signals


def test_ctrl_c_during_assembly(port):
    arguments = settings(
        port, on_event=lambda event: isinstance(event, Listening) and press_ctrl_c()
    )
    with pytest.raises(KeyboardInterrupt), open_replica(**arguments):
        pytest.fail("entered")
    assert library_threads() == []
    assert_port_is_free(port)


@pytest.mark.parametrize("name", ["trio-replica", "trio-replica callbacks"])
def test_ctrl_c_while_a_thread_is_starting(port, monkeypatch, name):
    def slow_to_start(thread):
        if thread.name == name:
            press_ctrl_c()
            time.sleep(0.02)
        bootstrap(thread)

    bootstrap = threading.Thread._bootstrap
    monkeypatch.setattr(threading.Thread, "_bootstrap", slow_to_start)
    with pytest.raises(KeyboardInterrupt), open_replica(**settings(port)):
        pytest.fail("entered")
    assert library_threads() == []


@pytest.mark.parametrize("call", ["barrier", "receive", "ask"])
def test_ctrl_c_in_a_call(port, peer, call):
    async def other(replica):
        await replica.stop_requested()
        await trio.sleep(0.01)
        press_ctrl_c()
        await trio.sleep_forever()

    worker = peer(other)
    with pytest.raises(KeyboardInterrupt), open_replica(**settings(port)) as replica:
        channel = replica.channel("a")
        replica.request_stop()
        {"barrier": replica.barrier, "receive": channel.receive, "ask": lambda: channel.ask(1)}[
            call
        ]()
    assert library_threads() == []
    assert (worker.outcome().reason, worker.outcome().detail) == ("raised", "KeyboardInterrupt")


def test_an_interrupted_receive_loses_nothing():
    def send_and_interrupt(*_):  # The message is received while this handler runs.
        channel.send("kept", to=0)
        replica.barrier()
        raise KeyboardInterrupt

    previous = signal.signal(signal.SIGINT, send_and_interrupt)
    try:
        with open_replica() as replica:
            channel = replica.channel("a")
            timer = threading.Timer(0.02, press_ctrl_c)
            with pytest.raises(KeyboardInterrupt):
                timer.start()
                channel.receive()
            timer.join()
            assert channel.receive(timeout=0).value == "kept"
    finally:
        signal.signal(signal.SIGINT, previous)


@pytest.mark.slow
def test_repeated_ctrl_c_ends_a_long_goodbye_and_leaves_nothing(port, peer):
    async def silent_leader(replica):
        async with replica.allow_silence(600):
            await replica.barrier()
            await trio.sleep_forever()

    def interrupt_the_teardown(number, frame):
        while frame and frame.f_code.co_name != "_join_threads":
            frame = frame.f_back
        if frame:
            raise KeyboardInterrupt

    def keep_pressing():
        while not over.wait(0.01):
            press_ctrl_c()

    leader, over = peer(silent_leader, rank=0), threading.Event()
    previous = signal.signal(signal.SIGINT, interrupt_the_teardown)
    (finger := threading.Thread(target=keep_pressing)).start()
    try:
        with pytest.raises(KeyboardInterrupt), open_replica(**settings(port, rank=1)) as replica:
            replica.barrier()
            leader.freeze()
            replica.shutdown()  # The block would now wait 600 s for the leader's answer.
        assert library_threads() == []
    finally:
        over.set()
        finger.join()
        signal.signal(signal.SIGINT, previous)
