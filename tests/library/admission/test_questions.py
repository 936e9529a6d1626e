"""`ask_leader` puts a question to the leader's program, which may be slow, broken or absent."""

import pytest
import trio

from tests.library.helpers.fixtures import no_scheduler  # noqa: F401
from tests.library.helpers.loopback import PATIENCE, join
from tests.library.helpers.peers import connect
from tests.library.helpers.story import Rank, finish, idle, seeded, simulate, start
from tests.library.net.test_tls import CA, WORKERS, client, server
from trio_replica import ReplicaError, ask_leader
from trio_replica._wire.limits import MAX_WAITING_QUESTIONS

pytestmark = seeded

SECRET = "a secret of some length"


def answering(handler):
    return lambda replica: replica.answer_questions(handler)


async def echo(question):
    return {"you asked": question}


async def never(question):
    await trio.sleep_forever()


def ask(sim, question="why", host="laptop", **options):
    async def asker():
        try:
            return await ask_leader("node0", question, **{"secret": SECRET} | options)
        except ReplicaError as error:
            return str(error)

    return sim.start(0, asker, host=host)


async def test_the_answer_comes_from_the_leaders_handler(autojump_clock):
    async with simulate(2) as sim:
        start(sim, answering(echo), answering(never), secret=SECRET)
        await trio.sleep(1)
        assert await ask(sim, "où?").wait() == {"you asked": "où?"}


@pytest.mark.parametrize(
    ("leaders", "askers", "answered"),
    [
        (None, None, False),
        (server(), client(), False),  # Plain TLS proves only who the leader is.
        (server(clients_from=CA), client(WORKERS), True),
    ],
)
async def test_with_no_secret_an_asker_needs_a_certificate(
    autojump_clock, leaders, askers, answered
):
    async with simulate(2) as sim:
        Rank(sim, 0, answering(echo), tls=leaders, secret=False)
        Rank(sim, 1, tls=askers)
        await trio.sleep(1)
        answer = await ask(sim, secret=None, tls=askers).wait()
    assert answer == {"you asked": "why"} if answered else "cannot tell who asks" in answer


async def test_the_default_answers_in_a_simulation_as_it_would_for_real(autojump_clock):
    async with simulate(2) as sim:
        start(sim, answering(echo))
        await trio.sleep(1)
        assert await ask(sim, secret=None).wait() == {"you asked": "why"}


@pytest.mark.parametrize("secret", [None, False])
async def test_coming_over_loopback_counts_for_nothing(port, secret):
    async def work():
        async with join(port, 1, secret=secret) as replica:
            await replica.finish()

    async with trio.open_nursery() as nursery:
        nursery.start_soon(work)
        async with join(port, 0, secret=secret) as replica, trio.open_nursery() as inner:
            inner.start_soon(replica.answer_questions, echo)
            await trio.testing.wait_all_tasks_blocked()
            try:
                answer = await ask_leader(
                    f"127.0.0.1:{port}", "why", secret=secret, timeout=PATIENCE
                )
            except ReplicaError as error:
                answer = str(error)
            await replica.finish()  # which also ends `answer_questions`
    assert answer == {"you asked": "why"} if secret is None else "cannot tell who asks" in answer


async def test_it_says_why_there_is_no_answer(autojump_clock):
    async with simulate(2) as sim:
        Rank(sim, 0, secret=SECRET)
        await trio.sleep(1)
        assert "still assembling" in await ask(sim).wait()
        Rank(sim, 1, secret=SECRET)
        await trio.sleep(1)
        assert "not answering questions" in await ask(sim).wait()


@pytest.mark.parametrize(
    ("result", "words"),
    [
        (KeyError("\x1b[2J"), "raised KeyError"),
        (object(), "raised TypeError"),
        ("x" * 2**20, "the limit is 1048576"),
    ],
    ids=["an exception", "not JSON", "too large"],
)
async def test_a_broken_handler_ends_nothing(autojump_clock, result, words):
    async def handler(question):
        if question == "again":
            return "fine"
        if isinstance(result, Exception):
            raise result
        return result

    async with simulate(2) as sim:
        start(sim, answering(handler), idle, secret=SECRET)
        await trio.sleep(1)
        answer = await ask(sim).wait()
        assert words in answer and answer.isprintable()
        assert await ask(sim, "again").wait() == "fine"


@pytest.mark.parametrize(("timeout", "words"), [(2, "no answer within 2 s"), (99, "within 30 s")])
async def test_a_handler_is_cancelled_once_nobody_waits(autojump_clock, timeout, words):
    seconds = []

    async def handler(question):
        began = trio.current_time()
        try:
            await trio.sleep_forever()
        finally:
            seconds.append(trio.current_time() - began)

    async with simulate(2) as sim:
        leader, _ = start(sim, answering(handler), idle, secret=SECRET)
        await trio.sleep(1)
        assert words in await ask(sim, timeout=timeout).wait()
        await trio.sleep(1)
        assert seconds == [pytest.approx(min(timeout, 30), abs=0.2)]
        assert leader.replica.ending is None


async def test_only_so_many_wait_and_the_end_dismisses_them(autojump_clock):
    async def leader(replica):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(replica.answer_questions, never)
            await trio.sleep_until(5)
            await replica.finish()

    async with simulate(2) as sim:
        ranks = start(sim, leader, finish, secret=SECRET)
        await trio.sleep(1)
        askers = [ask(sim, host=f"laptop{n}") for n in range(MAX_WAITING_QUESTIONS + 1)]
        answers = [await asker.wait() for asker in askers]
        for rank in ranks:
            await rank.returns()
    assert sum("are waiting already" in answer for answer in answers) == 1
    assert sum("the replica has ended" in answer for answer in answers) == MAX_WAITING_QUESTIONS
    assert ranks[0].left_at < 6


async def test_one_connection_cannot_both_ask_and_join(autojump_clock):
    query = {"type": "query", "version": 1}
    seat = {"type": "join", "version": 1, "rank": 1, "nnodes": 2, "host": "raw", "pid": 7}
    async with simulate(2) as sim:
        leader = Rank(sim, 0)
        peer = await connect(sim, query, seat | {"silence_timeout": 10})
        assert [message["type"] for message in await peer.receive_all()] == ["report"]
        assert leader.replica is None


async def test_bad_arguments_are_named(autojump_clock):
    for question, kind in (None, TypeError), ("", ValueError), ("x" * 1025, ValueError):
        with pytest.raises(kind, match="question must be"):
            await ask_leader("127.0.0.1:1", question)

    async def twice(replica):
        with pytest.raises(TypeError, match="handler must be"):
            await replica.answer_questions("echo")
        async with trio.open_nursery() as nursery:
            nursery.start_soon(replica.answer_questions, echo)
            await trio.sleep(1)
            with pytest.raises(trio.BusyResourceError):
                await replica.answer_questions(echo)
            await replica.finish()

    async with simulate(2) as sim:
        await start(sim, twice, finish)[0].returns()


async def test_an_error_in_a_cancelled_handlers_cleanup_ends_nothing(autojump_clock, caplog):
    async def break_when_cancelled():
        try:
            await trio.sleep_forever()
        finally:
            raise ValueError("in the cleanup")

    async def handler(question):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(break_when_cancelled)
            await trio.sleep_forever()

    async with simulate(2) as sim:
        leader, _ = start(sim, answering(handler), idle, secret=SECRET)
        await trio.sleep(1)
        await ask(sim, timeout=2).wait()
        await trio.sleep(1)
        assert leader.replica.ending is None
    assert "ValueError: in the cleanup" in caplog.text


async def test_a_cancellation_comes_out_of_answer_questions_bare(autojump_clock):
    async def body(replica):
        with trio.move_on_after(1):
            try:
                await replica.answer_questions(echo)
            except BaseException as error:
                kinds.append(type(error))
                raise

    kinds = []
    async with simulate(1) as sim:
        await Rank(sim, 0, body).returns()
    assert kinds == [trio.Cancelled]
