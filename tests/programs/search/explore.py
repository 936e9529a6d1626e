"""Breadth-first search, so that the first counterexample is a shortest one."""

import gc
from array import array
from typing import NamedTuple

from tests.programs.promises import Violation

from .channels import limits_of
from .clockless import world as clockless
from .memo import forget
from .moves import SYSTEM
from .seating import world as seating
from .seating.bounds import SeatingBounds
from .timed import world as timed
from .timed.bounds import TimedBounds


class Counterexample(Exception):
    def __init__(self, problem, steps):
        lines = [f"{number:4}. {step}" for number, step in enumerate(steps, 1)]
        super().__init__("\n".join([problem, *lines]))
        self.problem = problem
        self.steps = steps


class Size(NamedTuple):
    states: int
    transitions: int
    depth: int


def explore(bounds):
    """Visit every world within `bounds`, or raise a `Counterexample`."""
    gc.disable()  # Millions of tuples and no garbage: collecting would take most of the time.
    try:
        with limits_of(bounds.talk):
            return _Search(bounds).run()
    finally:
        forget()
        gc.enable()


class _Search:
    def __init__(self, bounds):
        self.bounds = bounds
        self.model = {TimedBounds: timed, SeatingBounds: seating}.get(type(bounds), clockless)
        self.worlds = [self.model.first_world(bounds)]
        self.parents = array("i", [0])
        self.owing = {}  # for each world with something undone: where the system's steps lead

    def run(self):
        worlds, bounds, model = self.worlds, self.bounds, self.model
        numbers = {worlds[0]: 0}
        transitions = 0
        for number, world in enumerate(worlds):  # The list grows as we go.
            onward = []
            for move in model.moves(world, bounds):
                try:
                    successor = model.after(world, move, bounds)
                    found = numbers.setdefault(successor, len(worlds))
                    if found == len(worlds):
                        worlds.append(successor)
                        self.parents.append(number)
                except Exception as error:
                    problem = f"broken: {error}" if isinstance(error, Violation) else repr(error)
                    steps = [*self._steps_to(number), model.tell(world, move)]
                    raise Counterexample(problem, steps) from error
                transitions += 1
                if move.kind == SYSTEM:
                    onward.append(found)
            if model.undone(world, bounds):
                if not onward:
                    raise self._stuck(number)
                self.owing[number] = tuple(onward)
        self._check_for_endless_loops()
        return Size(len(worlds), transitions, len(self._steps_to(len(worlds) - 1)))

    def _check_for_endless_loops(self):
        """Strike out each world that leads to one that owes nothing. None may be left."""
        owing, before = self.owing, None
        while len(owing) != before:
            before = len(owing)
            for number in list(reversed(owing)):
                if not all(map(owing.__contains__, owing[number])):
                    del owing[number]
        if owing:
            raise self._stuck(min(owing))

    def _stuck(self, number):
        owed = self.model.undone(self.worlds[number], self.bounds)
        return Counterexample(f"stuck: {owed}", self._steps_to(number))

    def _steps_to(self, number):
        model, bounds, steps = self.model, self.bounds, []
        while number:
            world, number = self.worlds[number], self.parents[number]
            parent = self.worlds[number]
            moves = model.moves(parent, bounds)
            move = next(move for move in moves if model.after(parent, move, bounds) == world)
            steps.append(model.tell(parent, move))
        return steps[::-1]
