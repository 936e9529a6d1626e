from .._errors import AssemblyTimeout, BindError, JoinRefused, NotNeeded, RankLost
from .._util.groups import leaves


class NodeCrashed(Exception):
    """Raised by `node.wait()`, if the node has no result.

    It crashed, lost power, or outlived the simulation, and the message says which. If the test
    killed the node on purpose, expect this with `pytest.raises`, or wait only for the survivors.
    """


class SimulationError(RuntimeError):
    """Raised if the simulation runs out of time, or is asked for what it cannot simulate.

    After `max_time`, the message lists the line at which the test and each node are waiting. Look
    there for the hang, or raise `max_time` if the story is meant to be that long. Otherwise the
    message names what cannot be simulated.
    """


class Unwind(BaseException):
    """Ends code that for real would never run again, because its process is dead."""


def is_ordinary(error: BaseException) -> bool:
    """Whether a process may end with this, unseen, and leave the test passing.

    A loss and a timeout are what faults lead to. A refusal and a taken port are what a test asks
    for when it starts a misfit, which never got into the replica. A spare that was not needed
    has done its job. Any other error is a bug.
    """
    ordinary = RankLost | AssemblyTimeout | JoinRefused | BindError | NotNeeded
    return all(isinstance(leaf, ordinary) for leaf in leaves(error))
