"""A run of chaos, written down as lines of a plain test."""

import ast
import dataclasses
import dis
import itertools
import json
import linecache
import math
from collections.abc import Awaitable, Sequence
from types import CodeType, FrameType
from typing import Any

from .checks import Finding, in_a_script
from .steps import ChaosStep

FILENAME = "<shrunk chaos>"


@dataclasses.dataclass(frozen=True, slots=True)
class Names:
    """What the test calls its simulation, and how it spells the function and its arguments."""

    sim: str = "sim"
    call: str = "async_fn, *args"


@dataclasses.dataclass(frozen=True, slots=True)
class Caller:
    """Where `chaos` was awaited. The source is read only if a script is needed."""

    code: CodeType
    offset: int

    @classmethod
    def of(cls, frame: FrameType) -> "Caller":
        return cls(frame.f_code, frame.f_lasti)

    def names(self) -> Names:
        here = (each for each in dis.get_instructions(self.code) if each.offset <= self.offset)
        *_, last = here
        line = last.positions.lineno if last.positions else None
        try:
            tree = ast.parse("".join(linecache.getlines(self.code.co_filename)))
        except SyntaxError:  # The file has been edited since.
            return Names()
        for node in ast.walk(tree):
            match node:
                case ast.Await(ast.Call(ast.Attribute(sim, "chaos"), [_, *_] as args)):
                    if node.lineno == line:
                        return Names(ast.unparse(sim), ", ".join(map(ast.unparse, args)))
        return Names()


@dataclasses.dataclass(frozen=True, slots=True)
class Story:
    """All that is needed to write the lines."""

    began: float
    steps: Sequence[ChaosStep]
    ended: float
    ending: tuple[str, ...]

    def lines(self, names: Names) -> list[str]:
        lines, now = ["nodes = {}"], self.began
        for time, steps in itertools.groupby(self.steps, lambda step: step.time):
            if time > now:
                lines.append(_sleep(now := time))
            lines += [_line(step, names) for step in steps]
        if self.ended > now:
            lines.append(_sleep(self.ended))
        return lines + [line.format(sim=names.sim) for line in self.ending]


def story(
    began: float, steps: Sequence[ChaosStep], now: float, finding: Finding | None, returned: bool
) -> Story:
    steps = [dataclasses.replace(step, node=None) for step in steps]  # Let the simulation go.
    if finding is not None and finding.waits:
        return Story(began, steps, began, finding.lines)
    # Where something else cut chaos short, the lines must outlast that moment.
    ended = now if returned or (finding and finding.at_a_deadline) else math.floor(now) + 1
    return Story(began, steps, ended, finding.lines if finding else ())


def _sleep(time: float) -> str:
    return f"await trio.sleep_until({_number(time)})"


def _number(value: float | None) -> str:
    """Exact for a time on the agenda, which is a whole number of microseconds."""
    return f"{value:.6f}".rstrip("0").removesuffix(".")


def _line(step: ChaosStep, names: Names) -> str:
    sim, node = names.sim, in_a_script(step.host or "")
    sides = ", ".join(json.dumps(side) for side in step.sides)
    machine = json.dumps(step.host if step.rank is None else step.rank)
    match step.kind:
        case "start" if step.rank is None:
            return f'{node} = {sim}.start("auto", {names.call}, host={machine})'
        case "start":
            return f"{node} = {sim}.start({step.rank}, {names.call})"
        case "crash" | "power_off" | "thaw":
            return f"{node}.{step.kind}()"
        case "freeze":
            return f"{node}.freeze({step.seconds!r})"
        case "kill_child":
            return f"{node}.children[{step.child}].kill()"
        case "sigterm":
            return f"{node}.send_signal(signal.SIGTERM)"
        case "partition":
            return f"{sim}.partition({sides}{', one_way=True' * step.one_way})"
        case "slow":
            settings = {"latency": step.latency, "bytes_per_second": step.bytes_per_second}
            given = ", ".join(f"{name}={value!r}" for name, value in settings.items() if value)
            return f"{sim}.slow({sides}, {given})"
        case "dns":
            host = machine if step.answers else None
            return f'{sim}.dns("{step.host}", {host}, delay={step.latency!r})'
        case "restore_dns":
            return f'{sim}.dns("{step.host}", {machine})'
        case _:
            return f"{sim}.heal()"


async def perform(story: Story, namespace: dict[str, Any]) -> None:
    """Run the very lines that would be printed, with the default `Names`."""
    source = "\n".join(story.lines(Names()))
    code = compile(source, FILENAME, "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, optimize=0)
    running: Awaitable[None] | None = eval(code, namespace)
    if running is not None:
        await running
