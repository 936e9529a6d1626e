"""`answer_questions` outside trio. The worker asks, as an outsider would, and then finishes."""

import asyncio
import math
import threading

import trio

from tests.library.adapters.peers import in_asyncio, settings
from tests.library.helpers.loopback import PATIENCE
from trio_replica import ReplicaError, aio, ask_leader, blocking


def asks_and_stops(port):
    async def body(replica):
        with trio.fail_after(PATIENCE):
            while True:
                try:
                    answer = await ask_leader(f"127.0.0.1:{port}", "where")
                    break
                except ReplicaError as error:
                    assert "not answering" in str(error)
        replica.request_stop()
        await replica.finish()
        return answer

    return body


@in_asyncio
async def test_under_asyncio_the_handler_runs_on_the_loop(port, peer):
    loop = asyncio.get_running_loop()

    async def handler(question):
        await asyncio.sleep(0)
        return [question, asyncio.get_running_loop() is loop]

    worker = peer(asks_and_stops(port))
    async with aio.open_replica(**settings(port)) as replica:
        answering = asyncio.create_task(replica.answer_questions(handler))
        await replica.stop_requested()
        await replica.finish()
        await answering
    assert worker.outcome() == ["where", True]


def test_in_blocking_code_it_returns_when_the_replica_has_finished(port, peer):
    worker = peer(asks_and_stops(port))
    with blocking.open_replica(**settings(port), exit_after=math.inf) as replica:
        answering = threading.Thread(target=replica.answer_questions, args=(str.upper,))
        answering.start()
        replica.stop_requested()
        replica.finish()
        answering.join(PATIENCE)
        assert not answering.is_alive()
    assert worker.outcome() == "WHERE"
