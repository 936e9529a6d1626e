"""Each story runs twice, on simulated sockets and on Linux's, and must end the same way."""

import contextlib
import socket
import sys
from pathlib import Path

import pytest
import trio

from tests.library.testing.network.test_network import connected
from trio_replica._net.tcp import current_network
from trio_replica.testing import run

KIB = 1024
LINGER = 0.3  # longer than a round trip, and than Linux delays an acknowledgement or a probe


@contextlib.asynccontextmanager
async def connected_on_loopback():
    network = current_network()
    with contextlib.closing(network.listen("127.0.0.1", 0, 1)) as listener:
        sender = await network.dial("127.0.0.1", listener.port)
        await listener.wait_acceptable()
        with contextlib.closing(sender), contextlib.closing(listener.accept_nowait()) as receiver:
            # Linux doubles these, to the simulator's sizes, and then no longer tunes them.
            sender._socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 64 * KIB)
            receiver._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 64 * KIB)
            yield sender, receiver


@pytest.fixture(params=["simulated", "linux"])
def play(request):
    """Runs `story(sender, receiver)`. Its `wmem_max` is the kernel's limit on send buffers."""

    async def simulated(story):
        async with connected(latency=0.001) as (_, _, sender, receiver):
            await story(sender, receiver)

    async def real(story):
        with trio.fail_after(60):
            async with connected_on_loopback() as ends:
                await story(*ends)

    def play(story):
        return run(simulated, story, seed=0) if request.param != "linux" else trio.run(real, story)

    play.wmem_max = 212_992
    if request.param == "linux":
        limit = Path("/proc/sys/net/core/wmem_max")
        if sys.platform != "linux" or not limit.exists():
            pytest.skip("the simulator models Linux")
        play.wmem_max = int(limit.read_text())
    return play


async def fill(sender):
    """Send until neither kernel takes any more. Returns how many bytes they took."""
    total, before = 0, None
    while total != before:
        before = total
        while taken := sender.send_nowait(bytes(16 * KIB)):
            total += taken
        await trio.sleep(LINGER)
    return total


async def drain(receiver):
    """Read to the end. Returns how many bytes came, and whether the end was a reset."""
    total = 0
    while True:
        await receiver.wait_readable()
        try:
            data = receiver.receive_nowait()
        except ConnectionResetError:
            return total, True
        if data == b"":
            return total, False
        total += len(data or b"")


def test_what_the_reader_has_no_room_for_stays_unacknowledged_until_it_reads(play):
    async def story(sender, receiver):
        sent = await fill(sender)
        waiting = sender.unacknowledged()
        assert 0 < waiting < sent
        await trio.sleep(LINGER)
        assert sender.unacknowledged() == waiting
        while sent:
            await receiver.wait_readable()
            sent -= len(receiver.receive_nowait())
        await trio.sleep(LINGER)
        assert sender.unacknowledged() == 0

    play(story)


def test_a_closed_sender_goes_on_delivering(play):
    async def story(sender, receiver):
        sent = await fill(sender)
        sender.close()
        await trio.sleep(LINGER)
        assert await drain(receiver) == (sent, False)

    play(story)


@pytest.mark.parametrize("speaks", ["before the close", "after the close"])
def test_a_word_from_the_reader_makes_a_closed_sender_discard_what_it_has_not_sent(play, speaks):
    async def story(sender, receiver):
        arrived = await fill(sender) - sender.unacknowledged()
        if speaks == "before the close":
            receiver.send_nowait(b"beat")
            await sender.wait_readable()
        sender.close()
        if speaks == "after the close":
            receiver.send_nowait(b"beat")
        await trio.sleep(LINGER)
        assert await drain(receiver) == (arrived, True)

    play(story)


def test_reading_straight_after_that_word_is_too_late(play):
    async def story(sender, receiver):
        sent = await fill(sender)
        sender.close()
        receiver.send_nowait(b"beat")
        received, reset = await drain(receiver)
        assert reset and 0 < received < sent

    play(story)


def test_the_send_buffer_grows_on_request_up_to_twice_wmem_max(play):
    async def story(sender, receiver):
        sent = await fill(sender)
        sender.enlarge_send_buffer(200 * KIB)
        sent += (more := await fill(sender))
        assert more >= 150 * KIB
        sender.enlarge_send_buffer(2**30)
        sent += await fill(sender)
        # Linux counts its own overhead too, and may overshoot by one packet.
        assert play.wmem_max < sender.unacknowledged() <= 2 * play.wmem_max + 64 * KIB
        sender.close()
        assert await drain(receiver) == (sent, False)

    play(story)


def test_watching_a_host_gives_up_on_a_live_one_whose_buffer_stays_full(play):
    async def story(sender, receiver):
        await fill(sender)
        sender.watch_host(1)
        await sender.wait_readable()
        with pytest.raises(TimeoutError):
            sender.receive_nowait()

    play(story)
