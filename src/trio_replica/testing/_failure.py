"""What a failed simulation says: which exception comes out, and who was waiting for what."""

import traceback
from collections.abc import Sequence

from trio.lowlevel import Task

from .._util.groups import leaves
from .._util.text import describe_exception, printable
from ._errors import SimulationError
from ._node import Node
from ._report.story import Story
from ._runner import _Runner
from ._tasks import family, waiting_at


def census(nodes: Sequence[_Runner], nnodes: int, test: Task | None = None) -> str:
    lines = []
    if test is not None and (wait := waiting_at(test)):
        lines.append(f"the test: {wait}")
    for node in nodes:
        if node._task is not None:
            tasks = (task for task in family(node._task) if task is not node._freezer.blocker)
            waits = sorted(filter(None, map(waiting_at, tasks)))
            waits = node._blocking_calls() + waits
            state = " is frozen" if node._frozen else ""
            if not state and isinstance(node, Node) and node._is_spare and node.rank is not None:
                state = " is a spare"  # Its seat was given away before it came.
            lines.append(f"{node}{state}: {'; '.join(dict.fromkeys(waits)) or 'in library code'}")
        elif node._frozen:
            lines.append(f"{node} is frozen, and has yet to run")
        elif isinstance(node, Node) and not node._replaced:
            lines.append(f"{node} {printable(node._outcome())}")
    lines += _never_started([node for node in nodes if isinstance(node, Node)], nnodes)
    return "\n".join(f"  {line}" for line in lines)


def _never_started(nodes: Sequence[Node[object]], nnodes: int) -> list[str]:
    fixed = {node.rank for node in nodes if not node._automatic}
    if not (automatic := sum(node._automatic for node in nodes)):
        return [f"rank {rank} was never started" for rank in range(nnodes) if rank not in fixed]
    started = len(fixed) + automatic
    return [f"only {started} of {nnodes} nodes were started"] if started < nnodes else []


def failure_of(
    story: Story,
    error: BaseException | None,
    nodes: Sequence[_Runner],
    overtime: SimulationError | None,
) -> BaseException | None:
    """What the simulation raises, if anything, with the report as its first note."""
    failure = _choose(error, nodes, overtime)
    if failure is not None:
        raised = set(map(id, leaves(failure)))
        story.failure = describe_exception(failure)
        story.culprits = {
            node.pid
            for node in nodes
            if node._error and (node._unseen_error() or id(leaves(node._error)[0]) in raised)
        }
        # The error for `max_time` says who waits for what in its own message.
        assert story.end is not None
        story.attach(failure, census=overtime is None or story.end.census not in str(overtime))
    return failure


def _choose(
    failure: BaseException | None, nodes: Sequence[_Runner], overtime: SimulationError | None
) -> BaseException | None:
    """Choose the exception nearest to the cause, and note the others on it.

    That is `failure` if there is one, then the nodes' own exceptions, and last `overtime`.
    """
    unseen = {error: node for node in nodes if (error := node._unseen_error())}
    if failure is None and len(unseen) > 1:
        failure = BaseExceptionGroup("exceptions in nodes that nobody waited for", list(unseen))
        for error, node in unseen.items():
            error.add_note(f"Raised in {node}.")
        unseen = {}
    failure = failure or next(iter(unseen), overtime)
    if failure is None:
        return None
    for error, node in unseen.items():
        if error is failure:
            failure.add_note(f"Raised in {node}.")
        else:
            story = "".join(traceback.format_exception(error))
            failure.add_note(f"Nobody waited for {node}, which raised:\n{story}")
    if overtime not in (None, failure):
        failure.add_note(f"Also, {overtime}")
    return failure
