"""Prefixes, prompts and whole lines, on the mock clock."""

import os

import pytest
import trio

from trio_replica_commands.launcher.output.console import Sink
from trio_replica_commands.launcher.output.lines import (
    HELD_BYTES,
    PAUSE_SECONDS,
    TAIL_LINES,
    TURN_SECONDS,
    MatchingLines,
    PlainLines,
    PrefixedLines,
    Tail,
)
from trio_replica_commands.launcher.output.relay import Relay


class Screen(Sink):
    """Takes everything at once."""

    def __init__(self):
        super().__init__(-1, "the screen")
        self.shown = b""

    def _queue(self, data):
        self.shown += data
        return True


@pytest.fixture
def screen():
    return Screen()


@pytest.fixture
async def children(screen, nursery):
    """The write ends of two children's pipes, whose prefixes are `A ` and `B `."""
    relays = [Relay(screen, b"A "), Relay(screen, b"B ")]
    for relay in relays:
        nursery.start_soon(relay.run)
    yield [relay.write_end for relay in relays]
    for relay in relays:
        relay.write_end.close()
        relay.stop_reading()


async def say(child, data, then_wait=2 * PAUSE_SECONDS):
    child.write(data)
    await trio.sleep(then_wait)


async def test_a_prompt_shows_and_what_follows_it_is_not_held(autojump_clock, screen, children):
    a, _ = children
    await say(a, b"hello\nname? ")
    assert screen.shown == b"A hello\nA name? "
    await say(a, b"x", then_wait=PAUSE_SECONDS / 10)  # as readline echoes a key
    assert screen.shown == b"A hello\nA name? x"


async def test_a_trickle_of_dots_shows(autojump_clock, screen, children):
    for _ in range(10):
        await say(children[0], b".", then_wait=PAUSE_SECONDS / 3)
    assert screen.shown == b"A .........."


async def test_lines_that_are_written_slowly_stay_whole(autojump_clock, screen, children):
    a, b = children
    await say(a, b"loading...")
    await say(b, b"ready\nloading...", then_wait=TURN_SECONDS / 2)
    await say(b, b"done\n")
    b.close()
    await say(a, b"done\n")
    assert screen.shown == b"A loading...done\nB ready\nB loading...done\n"


async def test_a_prompt_holds_up_the_others_only_so_long(autojump_clock, screen, children):
    a, b = children
    await say(a, b"name? ")
    await say(b, b"news\n", then_wait=TURN_SECONDS + PAUSE_SECONDS)
    assert screen.shown == b"A name? \nB news\n"
    await say(a, b"thanks\n")
    assert screen.shown == b"A name? \nB news\nA thanks\n"


async def test_on_a_terminal_nobody_waits_for_a_prompt(autojump_clock, screen, children):
    screen.is_terminal = True
    a, b = children
    await say(a, b"name? ")
    await say(b, b"news\n")
    assert screen.shown == b"A name? \nB news\n"


async def test_a_full_stdio_buffer_is_no_prompt(autojump_clock, screen, children):
    a, b = children
    await say(a, b"x" * 4096, then_wait=60)
    await say(b, b"news\n", then_wait=60)
    await say(a, b"y\n")
    assert screen.shown == b"B news\nA " + b"x" * 4096 + b"y\n"


async def test_our_own_line_never_cuts_a_character(autojump_clock, screen, children):
    await say(children[0], "5 €".encode()[:-1])
    screen.write_own(b"ours\n")
    await say(children[0], "€".encode()[-1:] + b"\n")
    assert screen.shown.decode() == "A 5 \nours\nA €\n"


@pytest.mark.parametrize(
    ("pieces", "shown"),
    [
        ([b"a\n\nb"], b"A a\nA \nA b\n"),
        ([b"a\r", b"\nb\r\n"], b"A a\r\nA b\r\n"),
        ([b"1%\r", b"2%\r", b"3%"], b"A 1%\rA 2%\rA 3%\n"),
        ([b"\xff\x00", b"\xe2"], b"A \xff\x00\xe2\n"),
        ([], b""),
    ],
    ids=["blank and unfinished", "CRLF in two reads", "a progress bar", "not UTF-8", "nothing"],
)
async def test_each_line_gets_one_prefix(autojump_clock, screen, children, pieces, shown):
    for piece in pieces:
        await say(children[0], piece)
    children[0].close()
    await trio.sleep(1)
    assert screen.shown == shown


async def test_lines_too_long_to_hold_take_turns(autojump_clock, screen):
    line = ("€" * HELD_BYTES).encode() + b"\n"

    async def write(lines):
        for start in range(0, len(line), 50_000):
            await lines.wait_for_room()
            lines.write(line[start : start + 50_000])
            assert len(lines._held) < HELD_BYTES + 50_000
            await trio.sleep(0.001)

    async with trio.open_nursery() as nursery:
        for prefix in b"A ", b"B ":
            nursery.start_soon(write, PrefixedLines(screen, prefix))
    assert sorted(screen.shown.splitlines(keepends=True)) == [b"A " + line, b"B " + line]


def test_a_match_may_span_two_reads(screen):
    matching = MatchingLines(screen, b"A ", [b"apple", b"pear"])
    for piece in b"an app", b"le\na plum\n", b"a pear":
        matching.write(piece)
    matching.end()
    assert screen.shown == b"A an apple\nA a pear\n"


async def test_a_child_gets_a_pipe_if_no_terminal_is_free(screen, monkeypatch, caplog):
    def exhausted():
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "openpty", exhausted)
    screen.is_terminal = True
    relay = Relay(screen)
    with relay.write_end as child:
        child.write(b"fine\n")
    relay.catch_up()
    assert screen.shown == b"fine\n"
    assert "no terminal is free" in caplog.text


@pytest.mark.parametrize(
    ("written", "lines"),
    [
        (b"", []),
        (b"a\r\n\n  \nb", ["a", "b"]),
        (b"caf\xe9\n", ["caf\\xe9"]),
        (b"x\n" * 5000, ["x"] * TAIL_LINES),
        (b"a" * 999 + b"z", ["a" * 250 + " ... " + "a" * 249 + "z"]),
        (b"\x1b[1;35mValueError\x1b[0m: no\n\x1b[?25h", ["ValueError: no"]),
        (b"".join(b"\r%d%%" % n for n in range(101)) + b"\nfailed\n", ["100%", "failed"]),
        (b"\r50%\r   \rfailed\n\r50%\r   \r", ["failed"]),
    ],
    ids=[
        "nothing",
        "blank lines",
        "not UTF-8",
        "many lines",
        "a long line",
        "colours",
        "a bar",
        "a wiped bar",
    ],
)
def test_last_lines(written, lines):
    tail = Tail()
    tail.write(written)
    assert tail.last_lines() == lines


async def test_a_read_that_ends_inside_a_line_lets_nobody_cut_in(autojump_clock, screen):
    line = b"x" * 99 + b"\n"
    first, second = PlainLines(screen), PlainLines(screen)
    first.write(line * 30 + line[:50])
    second.write(b"other\n")
    first.write(line[50:])
    assert screen.shown == line * 30 + b"other\n" + line


async def test_with_no_prefix_a_prompt_shows_and_nothing_is_added(autojump_clock, screen, nursery):
    relay = Relay(screen)
    nursery.start_soon(relay.run)
    with relay.write_end as child:
        await say(child, b"name? ", then_wait=PAUSE_SECONDS / 10)
        assert screen.shown == b"name? "
        page = b"text\n" * 1000 + b"more? "
        await say(child, page)
        assert screen.shown == b"name? " + page
        child.write(page)
    relay.catch_up()
    assert screen.shown == b"name? " + page * 2
