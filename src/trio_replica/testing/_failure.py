"""What a failed simulation says: which exception comes out, and who was waiting for what."""

import traceback
from collections.abc import Sequence

from .._util.text import printable
from ._errors import SimulationError
from ._node import Node
from ._runner import _Runner
from ._tasks import family, waiting_at


def census(nodes: Sequence[_Runner], nnodes: int) -> str:
    lines = []
    for node in nodes:
        if node._task is not None:
            waits = sorted(filter(None, map(waiting_at, family(node._task))))
            # The tasks of a blocked node have run ahead, so where they wait would mislead.
            waits = node._blocking_calls() + ([] if node._debt.sleep else waits)
            state = " is frozen" if node._frozen else ""
            lines.append(f"{node}{state}: {'; '.join(dict.fromkeys(waits))}")
        elif node._frozen:
            lines.append(f"{node} is frozen, and has yet to run")
        elif isinstance(node, Node) and not node._replaced:
            lines.append(f"{node} {printable(node._outcome())}")
    idle = sorted(set(range(nnodes)) - {node.rank for node in nodes if isinstance(node, Node)})
    lines += [f"rank {rank} was never started" for rank in idle]
    return "\n".join(f"  {line}" for line in lines)


def choose_failure(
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
