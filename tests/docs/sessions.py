"""The terminal sessions that the tutorial shows, played on chapter 6's fake network."""

import contextlib
import math
import os
import sys
from dataclasses import dataclass
from unittest import mock

import trio
import trio.testing

from tests.docs.pages import ROOT

TUTORIAL = ROOT / "docs/protocol/tutorial"
sys.path.append(str(TUTORIAL))

from ch6_testing import MY_RANK, Network  # noqa: E402

CURL = "curl -s -m 1 127.0.0.1:29600"
HTTP_REQUEST = b"GET / HTTP/1.1\r\nHost: 127.0.0.1:29600\r\n\r\n"
HANGS = "(still running, an hour later)"
_SECONDS_BETWEEN_STEPS = 2


def everybody(program, *arguments):
    return [
        (terminal, f"python {program}.py {rank} {rest}".strip())
        for rank, (terminal, rest) in enumerate(zip("ABC", arguments or [""] * 3, strict=True))
    ]


# What the reader types, and in which terminal.
SESSIONS = {
    "ch1-together": [everybody("ch1_rendezvous")[rank] for rank in (1, 0, 2)],
    "ch1-failure": [
        ("A", "TIMEOUT=inf python ch1_rendezvous.py 0"),
        ("B", "python ch1_rendezvous.py 1"),
    ],
    "ch1-cure": [
        ("A", "TIMEOUT=5 python ch1_rendezvous.py 0"),
        ("B", "python ch1_rendezvous.py 1"),
    ],
    "ch2-failure": [*everybody("ch1_rendezvous"), ("C", "Ctrl-C")],
    "ch2-cure": [*everybody("ch2_liveness"), ("C", "Ctrl-C")],
    "ch3-failure": [*everybody("ch2_liveness")[:2], ("C", CURL)],
    "ch3-cure": [
        *everybody("ch3_handshake")[:2],
        ("C", CURL),
        ("C", "python ch3_handshake.py 1"),
        ("C", "python ch3_handshake.py 2"),
    ],
    "ch4-failure": [*everybody("ch3_handshake"), ("C", "Ctrl-Z")],
    "ch4-cure": [*everybody("ch4_silence"), ("C", "Ctrl-Z")],
    "ch5-failure": everybody("ch4_silence", "3", "2", "1"),
    "ch5-cure": everybody("ch5_ending", "3", "2", "1"),
    "ch5-shutdown": everybody("ch5_ending", "", "1 shutdown", ""),
    "ch5-again": [*everybody("ch5_ending"), ("C", "Ctrl-C"), ("C", "python ch5_ending.py 2")],
    "ch7-failure": [
        ("A", "MATCH=name python ch7_collectives.py 0"),
        *everybody("ch7_collectives", "", "", "skip")[1:],
    ],
    "ch7-cure": everybody("ch7_collectives", "", "", "skip"),
    "ch7-intruder": everybody("ch5_ending", "", "", "1 shutdown"),
    "ch7-secret": [
        *everybody("ch7_collectives")[:2],
        ("C", "SECRET=guess python ch7_collectives.py 2"),
        ("C", "python ch7_collectives.py 2"),
    ],
}
# In these, to be still running is the fault, so they are watched for an hour.
_HANGING = {"ch1-failure", "ch2-failure", "ch4-failure", "ch7-failure"}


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
    def __init__(self, nursery, network, folder):
        self.lines = []
        self.running = {}
        self._nursery = nursery
        self._network = network
        self._folder = folder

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
            exec(compile((self._folder / program).read_text(), program, "exec"), names)
        MY_RANK.set(terminal)
        with trio.CancelScope() as self.running[terminal]:
            try:
                await names["main"](int(rank), *rest)
                show("(exit status 0)")
            except SystemExit as exit:
                show(exit.code)
                show("(exit status 1)")
            except Exception as error:
                show(f"(a traceback of {type(error).__name__})")
            del self.running[terminal]


@contextlib.contextmanager
def importing_from(folder):
    """The programs import each other. Make them find those in `folder`, and forget them after."""
    with mock.patch.dict(sys.modules), mock.patch.object(sys, "path", [str(folder), *sys.path]):
        for program in folder.glob("*.py"):
            sys.modules.pop(program.stem, None)
        yield


def play(name):
    return play_steps(SESSIONS[name], watch=3600 if name in _HANGING else 10)


def play_steps(steps, *, watch=10, folder=TUTORIAL):
    async def session():
        network = Network()
        with network.in_place_of_tcp():
            async with trio.open_nursery() as nursery:
                desk = _Desk(nursery, network, folder)
                for terminal, text in steps:
                    await trio.testing.wait_all_tasks_blocked()
                    desk.type(terminal, text)
                    await trio.sleep(_SECONDS_BETWEEN_STEPS)
                await trio.sleep(watch)
                if watch >= 3600:
                    desk.lines += [Line(math.inf, terminal, HANGS) for terminal in desk.running]
                lines = desk.lines.copy()
                nursery.cancel_scope.cancel()
        return sorted(lines, key=lambda line: (line.time, not line.typed, line.terminal))

    with importing_from(folder):
        return trio.run(session, clock=trio.testing.MockClock(autojump_threshold=0))


def printed(lines):
    """What terminals A, B and C showed, without what was typed."""
    shown = [line for line in lines if not line.typed]
    return [[line.text for line in shown if line.terminal == terminal] for terminal in "ABC"]


def transcript(name):
    return "```text\n" + "".join(f"{line}\n" for line in play(name)) + "```"
