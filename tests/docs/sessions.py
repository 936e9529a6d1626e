"""The terminal sessions that the tutorial shows, played on chapter 6's fake network."""

import math
import os
import sys
from dataclasses import dataclass
from unittest import mock

import trio
import trio.testing

from tests.docs.pages import ROOT

TUTORIAL = ROOT / "docs/tutorial"
sys.path.append(str(TUTORIAL))

from ch6_testing import MY_RANK, Network  # noqa: E402

CURL = "curl -s -m 1 127.0.0.1:29600"
HTTP_REQUEST = b"GET / HTTP/1.1\r\nHost: 127.0.0.1:29600\r\n\r\n"
HANGS = "(still running, an hour later)"
_SECONDS_BETWEEN_STEPS = 2


def _everybody(program, *arguments):
    return [
        (terminal, f"python {program}.py {rank} {rest}".strip())
        for rank, (terminal, rest) in enumerate(zip("ABC", arguments or [""] * 3, strict=True))
    ]


# What the reader types, and in which terminal.
SESSIONS = {
    "ch1-together": [_everybody("ch1_rendezvous")[rank] for rank in (1, 0, 2)],
    "ch1-failure": [
        ("A", "TIMEOUT=inf python ch1_rendezvous.py 0"),
        ("B", "python ch1_rendezvous.py 1"),
    ],
    "ch1-cure": [
        ("A", "TIMEOUT=5 python ch1_rendezvous.py 0"),
        ("B", "python ch1_rendezvous.py 1"),
    ],
    "ch2-failure": [*_everybody("ch1_rendezvous"), ("C", "Ctrl-C")],
    "ch2-cure": [*_everybody("ch2_liveness"), ("C", "Ctrl-C")],
    "ch3-failure": [*_everybody("ch2_liveness")[:2], ("C", CURL)],
    "ch3-cure": [
        *_everybody("ch3_handshake")[:2],
        ("C", CURL),
        ("C", "python ch3_handshake.py 1"),
        ("C", "python ch3_handshake.py 2"),
    ],
    "ch4-failure": [*_everybody("ch3_handshake"), ("C", "Ctrl-Z")],
    "ch4-cure": [*_everybody("ch4_silence"), ("C", "Ctrl-Z")],
    "ch5-failure": _everybody("ch4_silence", "3", "2", "1"),
    "ch5-cure": _everybody("ch5_ending", "3", "2", "1"),
    "ch5-shutdown": _everybody("ch5_ending", "", "1 shutdown", ""),
    "ch5-again": [*_everybody("ch5_ending"), ("C", "Ctrl-C"), ("C", "python ch5_ending.py 2")],
}
# In these, to be still running is the fault, so they are watched for an hour.
_HANGING = {"ch1-failure", "ch2-failure", "ch4-failure"}


@dataclass(frozen=True)
class Line:
    time: float
    terminal: str
    text: str
    typed: bool = False

    def __str__(self):
        if self.time == math.inf:
            return f"      {self.terminal} | {self.text}"
        prompt = "$ " if self.typed and not self.text.startswith("Ctrl-") else ""
        return f"{int(self.time):2} s  {self.terminal} | {prompt}{self.text}"


def parse_command(command):
    """The variables, and what follows `python`."""
    variables, _, arguments = command.partition("python ")
    return dict(pair.split("=") for pair in variables.split()), arguments.split()


class _Desk:
    def __init__(self, nursery, network):
        self.lines = []
        self.running = {}
        self._nursery = nursery
        self._network = network

    def type(self, terminal, text):
        self.lines.append(Line(trio.current_time(), terminal, text, typed=True))
        if text == CURL:
            self._nursery.start_soon(self._curl)
        elif text.startswith("Ctrl-"):
            if text == "Ctrl-Z":  # To the others, a frozen process and a pulled cable are alike.
                self._network.unplug(terminal)
            self.running.pop(terminal).cancel()
        else:
            self._nursery.start_soon(self._python, terminal, *parse_command(text))

    async def _curl(self):
        async with await trio.open_tcp_stream("127.0.0.1", 29600) as stream:
            await stream.send_all(HTTP_REQUEST)
            with trio.move_on_after(1):
                await stream.receive_some()

    async def _python(self, terminal, variables, arguments):
        def show(text):
            self.lines.append(Line(trio.current_time(), terminal, text))

        program, rank, *rest = arguments
        names = {"__name__": "tutorial", "print": show}
        with mock.patch.dict(os.environ, variables):
            exec(compile((TUTORIAL / program).read_text(), program, "exec"), names)
        MY_RANK.set(terminal)
        with trio.CancelScope() as self.running[terminal]:
            try:
                await names["main"](int(rank), *rest)
                show("(exit status 0)")
            except SystemExit as exit:
                show(exit.code)
                show("(exit status 1)")
            del self.running[terminal]


def play(name):
    async def session():
        network = Network()
        with network.in_place_of_tcp():
            async with trio.open_nursery() as nursery:
                desk = _Desk(nursery, network)
                for terminal, text in SESSIONS[name]:
                    await trio.testing.wait_all_tasks_blocked()
                    desk.type(terminal, text)
                    await trio.sleep(_SECONDS_BETWEEN_STEPS)
                await trio.sleep(3600 if name in _HANGING else 10)
                if name in _HANGING:
                    desk.lines += [Line(math.inf, terminal, HANGS) for terminal in desk.running]
                nursery.cancel_scope.cancel()
        return sorted(desk.lines, key=lambda line: (line.time, not line.typed, line.terminal))

    return trio.run(session, clock=trio.testing.MockClock(autojump_threshold=0))


def transcript(name):
    return "```text\n" + "".join(f"{line}\n" for line in play(name)) + "```"
