"""A single node needs no network, and a bad setting is an error before anything is opened."""

import asyncio
import logging
import math
import socket
import subprocess
import sys

import pytest
import trio
import trio.testing

from trio_replica import Assembled, Ended, Ending, RankLost, open_replica


@pytest.fixture(autouse=True)
def no_sockets(monkeypatch):
    real = socket.socket.__init__

    def refuse(self, family=socket.AF_INET, *args, **kwargs):
        assert family == socket.AF_UNIX, "a socket was opened"  # trio has a pair of its own.
        real(self, family, *args, **kwargs)

    monkeypatch.setattr(socket.socket, "__init__", refuse)


@pytest.mark.parametrize(
    "settings",
    [{}, {"addr": ""}, {"nnodes": 1}, {"nnodes": 0}, {"addr": "node0:1", "rank": 0, "nnodes": 1}],
)
async def test_every_method_works_on_a_single_node(settings):
    events = []
    async with open_replica(**settings, attempt=2, on_event=events.append) as replica:
        assert (replica.rank, replica.nnodes, replica.is_leader) == (0, 1, True)
        assert (replica.attempt, replica.rendezvous.multi, replica.ending) == (2, False, None)
        await replica.barrier()
        assert await replica.broadcast({"a": 1}) == {"a": 1}
        assert await replica.all_gather("me") == ["me"]
        with pytest.raises(ValueError, match="limit"):
            await replica.broadcast("x" * 2**20)
        async with replica.allow_silence(5):
            replica.request_stop("first")
        replica.request_stop("second")
        assert await replica.stop_requested() == "first"
        await replica.finish()
        await trio.lowlevel.checkpoint()
    assert events == [Assembled(replica.id, 2), Ended(Ending("finished", 0, ""))]


async def test_a_single_node_shuts_down_and_fails():
    async with open_replica() as first:
        first.shutdown("done")
        await trio.sleep_forever()
    with pytest.raises(RankLost, match=r"rank 0 .* failed: broken") as caught:
        async with open_replica() as second:
            second.fail("broken", data=[1])
            await trio.sleep_forever()
    assert first.ending == Ending("shutdown", 0, "done")
    assert (second.ending, caught.value.data) == (Ending("raised", 0, "broken"), [1])
    assert first.id != second.id


@pytest.mark.parametrize("method", ["barrier", "broadcast", "finish", "stop_requested"])
async def test_a_wait_that_need_not_wait_is_still_a_checkpoint(method):
    async with open_replica() as replica:
        replica.request_stop()
        with trio.testing.assert_checkpoints():
            await getattr(replica, method)()


async def test_a_cancelled_caller_does_not_enter():
    with trio.move_on_after(0) as scope:
        async with open_replica():
            pytest.fail("the body ran")
    assert scope.cancelled_caught


async def test_an_empty_address_overrules_nnodes_with_a_warning(caplog):
    async with open_replica("", rank=0, nnodes=4) as replica:
        assert replica.nnodes == 1
    assert [record.levelno for record in caplog.records] == [logging.WARNING]


async def async_callback(event):
    pass


@pytest.mark.parametrize(
    ("settings", "kind", "words"),
    [
        ({"addr": "", "rank": 1}, ValueError, "addr is empty"),
        ({"addr": None}, ValueError, "addr"),
        ({"addr": "::1:29600"}, ValueError, r"\[::1\]:29600"),
        ({"rank": 2}, ValueError, "rank 2"),
        ({"rank": -1}, ValueError, "rank -1"),
        ({"timeout": math.nan}, ValueError, "timeout"),
        ({"silence_timeout": 0}, ValueError, "silence_timeout"),
        ({"silence_timeout": math.nan}, ValueError, "silence_timeout"),
        ({"silence_timeout": "10"}, TypeError, "silence_timeout"),
        ({"attempt": -1}, ValueError, "attempt"),
        ({"attempt": 1.5}, ValueError, "attempt"),
        ({"name": "x" * 5000}, ValueError, "name"),
        ({"name": 4711}, (TypeError, ValueError), "name"),
        ({"name": b"job"}, (TypeError, ValueError), "name"),
        ({"config": ["a"]}, TypeError, "config"),
        ({"config": {1: 2}}, TypeError, "config"),
        ({"config": {"a": math.inf}}, ValueError, "config"),
        ({"config": {"a": "\udcff"}}, ValueError, "config"),
        ({"config": {"a": "x" * 100_000}}, ValueError, "config"),
        ({"bind": "host:port"}, ValueError, "bind"),
        ({"bind": 29600}, (TypeError, ValueError), "bind"),
        ({"on_event": async_callback}, TypeError, "on_event"),
        ({"on_event": []}, TypeError, "on_event"),
    ],
)
async def test_a_bad_setting_is_named_at_once(settings, kind, words):
    with trio.testing.assert_no_checkpoints(), pytest.raises(kind, match=words):
        async with open_replica(**{"addr": "127.0.0.1:0", "rank": 0, "nnodes": 2, **settings}):
            pass


def test_the_library_imports_little_and_configures_no_logging():
    program = """
import logging, sys, trio, trio_replica
async def main():
    async with trio_replica.open_replica(nnodes=1, rank=0): pass
trio.run(main)
logger = logging.getLogger("trio_replica")
assert (logger.handlers, logger.level, logging.root.handlers) == ([], logging.NOTSET, [])
print(*sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    modules = set(done.stdout.split())
    assert "msgspec" in modules
    assert not modules & {"click", "rich", "h11", "prometheus_client", "trio_replica.testing"}


def test_outside_trio_the_error_names_the_adapter_to_use():
    async def under_asyncio():
        async with open_replica(""):
            pass

    with pytest.raises(RuntimeError, match=r"trio_replica\.aio\.open_replica"):
        asyncio.run(under_asyncio())
    with pytest.raises(TypeError, match=r"trio_replica\.blocking\.open_replica"), open_replica(""):
        pass
