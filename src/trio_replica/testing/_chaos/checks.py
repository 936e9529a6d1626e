"""What chaos demands of any launcher.

Each finding comes with lines that make the same demand of a plain test, and fail the same way.
"""

import dataclasses

from ..._errors import AssemblyTimeout, NotNeeded, RankLost
from ..._util.groups import leaves
from .._node import Node
from .._trace import Trace

# The kinds of trace entries after which a healthy rank may be taken for silent.
_EXCUSES_FOR_SILENCE = frozenset({"freeze", "partition", "slow", "power off"})


@dataclasses.dataclass(frozen=True, slots=True)
class Finding:
    error: BaseException
    lines: tuple[str, ...]  # `{sim}` stands for the simulation.
    waits: bool = False  # The lines need no sleep before them.
    at_a_deadline: bool = True  # As opposed to the instant of something that a node did.


def is_loss_or_timeout(error: BaseException) -> bool:
    """`sys.exit(1)` counts too, if that is how the launcher answers one."""
    return all(
        is_loss_or_timeout(leaf.__context__)
        if isinstance(leaf, SystemExit) and leaf.__context__
        else isinstance(leaf, RankLost | AssemblyTimeout)
        for leaf in leaves(error)
    )


def is_a_good_end(error: BaseException) -> bool:
    if isinstance(error, SystemExit):
        return not error.code
    return all(isinstance(leaf, NotNeeded) for leaf in leaves(error))


def excuses_silence(trace: Trace) -> bool:
    return any(entry.kind in _EXCUSES_FOR_SILENCE for entry in trace)


def raised(node: Node[object], error: BaseException) -> Finding:
    return Finding(error, (f"await {in_a_script(node.host)}.wait()",), waits=True)


def went_silent(rank: int) -> Finding:
    finding = _assertion(
        '"kind=silent" not in str({sim}.trace)',
        f"rank {rank} went silent with no fault to explain it: does it block its event loop?",
    )
    return dataclasses.replace(finding, at_a_deadline=False)


def ignored_sigterm(node: Node[object]) -> Finding:
    who = node.host if node._automatic else f"rank {node.rank}"
    message = f"{who} still runs long after SIGTERM"
    return _assertion(f"not {in_a_script(node.host)}.running", message)


def never_formed(patience: float) -> Finding:
    return _assertion(
        "not waiting.cancelled_caught",
        "the replica has not formed, long after the last fault was healed",
        f"with trio.move_on_after({patience:g}) as waiting:",
        "    await {sim}.assembled()",
    )


def in_a_script(host: str) -> str:
    """How the printed lines spell the latest node on this machine."""
    return f"nodes[{host.removeprefix('node')}]"


def _assertion(condition: str, message: str, *before: str) -> Finding:
    return Finding(AssertionError(message), (*before, f'assert {condition}, "{message}"'))
