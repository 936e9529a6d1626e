"""Plays a scenario from transcripts/ on the simulated cluster. Its README has the language."""

import ast
import builtins
import inspect
import math
import re
import textwrap

import trio

from trio_replica import CollectiveMismatch, open_replica
from trio_replica.testing import open_simulation, run

DIVIDER = "----"
LATENCY = 0.001
BLOCK_SECONDS = 0.1

_NARRATED_EVENTS = ("Dropped(", "Refused(", "Departed(")


def replay(text, *, seed=0):
    """Return the transcript `text` with each block's output as it is today."""
    return run(_replay, text, seed=seed)


async def _replay(text):
    header, *paragraphs = text.strip().split("\n\n")
    if not (size := re.search(r"^nnodes (\d+)$", header, re.MULTILINE)):
        raise ValueError("a transcript's first paragraph must have a line such as 'nnodes 3'")
    written = [header]
    async with open_simulation(int(size[1]), latency=LATENCY) as sim:
        stage = Stage(sim)
        for paragraph in paragraphs:
            script = paragraph.partition(f"\n{DIVIDER}")[0].splitlines()
            commands = [line for line in script if not line.startswith("#")]
            output = [DIVIDER, *await stage.play(commands)] if commands else []
            written.append("\n".join(script + output))
    return "\n\n".join(written) + "\n"


def _parse_call(source):
    call = ast.parse(source, mode="eval").body
    if not isinstance(call, ast.Call):
        raise ValueError(f"expected a call such as barrier(), not {source!r}")
    keywords = {keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords}
    return call.func.id, [ast.literal_eval(argument) for argument in call.args], keywords


class Stage:
    def __init__(self, sim):
        self._sim = sim
        self._began = trio.current_time()
        self._nodes = {}
        self._orders = {}
        self._replicas = {}
        self._remarks = []
        self._shown = 0
        self._beats = False
        self._random_names = {}

    async def play(self, commands):
        self._seconds = BLOCK_SECONDS
        for command in commands:
            host, is_order, order = command.partition(": ")
            if not is_order:
                verb, *words = command.split()
                if not (direction := getattr(self, f"do_{verb}", None)):
                    raise ValueError(f"unknown command {command!r}: see transcripts/README.md")
                await direction(*words)
            elif order.startswith("open_replica("):
                self._start(host, _parse_call(order)[2])
            else:
                self._orders[host].send_nowait(order)
        await trio.sleep(self._seconds)
        return self._news()

    # What can happen to the cluster

    async def do_assemble(self):
        for rank in range(self._sim.nnodes):
            self._start(f"node{rank}", {})
            await trio.sleep(BLOCK_SECONDS / self._sim.nnodes)
        with trio.fail_after(BLOCK_SECONDS):
            await self._sim.assembled()
        self._news()
        self._seconds = 0

    async def do_wait(self, seconds):
        self._seconds = float(seconds)

    async def do_crash(self, host):
        self._nodes[host].crash()

    async def do_power_off(self, host):
        self._nodes[host].power_off()

    async def do_partition(self, one, other):
        self._sim.partition([one], [other])

    async def do_hold(self, source, arrow, target):
        self._sim.partition([source], [target], one_way=True)

    async def do_freeze(self, host, seconds):
        self._nodes[host].freeze(float(seconds))

    async def do_thaw(self, host):
        self._nodes[host].thaw()

    async def do_slow(self, one, other, *settings):
        pairs = (setting.split("=") for setting in settings)
        keywords = {name: float(value) for name, value in pairs}
        self._sim.slow(one.split(","), other.split(","), **keywords)

    async def do_dns(self, name, host, delay="0"):
        self._sim.dns(name, None if host == "none" else host, delay=float(delay))

    async def do_heal(self):
        self._sim.heal()

    async def do_beats(self, state):
        self._beats = {"on": True, "off": False}[state]

    # What a rank does

    def _start(self, host, settings):
        rank = settings["rank"] if "rank" in settings else int(host.removeprefix("node"))
        rank = 0 if rank == "auto" else rank  # Only for the environment, which `rank=` overrides.
        if settings.get("previous"):
            settings["previous"] = self._replicas[host]
        self._orders[host], orders = trio.open_memory_channel(math.inf)
        self._nodes[host] = self._sim.start(rank, self._rank, host, settings, orders, host=host)

    async def _rank(self, host, settings, orders):
        node = self._nodes[host]
        try:
            async with open_replica(**settings) as replica:
                self._replicas[host] = replica
                seat = f" as rank {replica.rank}" if settings.get("rank") == "auto" else ""
                self._remark(host, f"enters its block{seat}, with attempt={replica.attempt}")
                try:
                    while (order := await orders.receive()) != "return":
                        await self._obey(host, replica, order)
                except trio.Cancelled:
                    if node.running:
                        self._remark(host, "has its body cancelled")
                    raise
        except Exception as error:
            self._remark(host, f"exits with {type(error).__name__}: {error}")
        else:
            self._remark(host, f"exits normally; ending.kind is {replica.ending.kind}")

    async def _obey(self, host, replica, order):
        name, args, keywords = _parse_call(order.removeprefix("raise "))
        if order.startswith("raise "):
            raise getattr(builtins, name)(*args)
        if name == "allow_silence":
            async with replica.allow_silence(*args):
                return await trio.sleep(*args)
        result = getattr(replica, name)(*args, **keywords)
        if inspect.isawaitable(result):
            try:
                self._remark(host, f"{name}() returns {await result!r}")
            except CollectiveMismatch as error:
                self._remark(host, f"{name}() raises CollectiveMismatch: {error}")

    def _remark(self, host, text):
        self._remarks.append((trio.current_time() - self._began, host, 1, None, text))

    # Writing it down

    def _news(self):
        trace = self._sim.trace
        entries, self._shown = trace[self._shown :], len(trace)
        news, self._remarks = self._remarks, []
        for entry in entries:
            if entry.kind == "send" and (self._beats or entry.text != '{"type":"beat"}'):
                news.append((entry.time, entry.host, 0, entry.peer, entry.text))
            elif entry.kind == "event" and entry.text.startswith(_NARRATED_EVENTS):
                news.append((entry.time, entry.host, 1, None, f"reports {entry.text}"))
        # Within one instant, trio's order is random. Each machine's own order is kept.
        news.sort(key=lambda item: (round(item[0], 6), *item[1:3]))
        return [self._line(time, host, peer, text) for time, host, _, peer, text in news]

    def _line(self, time, host, peer, text):
        start = f"{time:7.3f}  {host} "
        if peer:
            return f"{start}-> {peer}  {re.sub('[0-9a-f]{16,}', self._name_random, text)}"
        return textwrap.fill(text, 100, initial_indent=start, subsequent_indent=" " * len(start))

    def _name_random(self, found):
        return self._random_names.setdefault(found[0], f"<random {len(self._random_names) + 1}>")
