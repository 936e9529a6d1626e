from .._errors import AssemblyTimeout, BindError, JoinRefused, NotNeeded, RankLost
from .._util.groups import leaves


class NodeCrashed(Exception):
    """The node has no result: it crashed, lost power, or outlived the simulation."""


class SimulationError(RuntimeError):
    """The simulation ran out of time, or was asked for something that it cannot simulate."""


def is_ordinary(error: BaseException) -> bool:
    """Whether a process may end with this, unseen, and leave the test passing.

    A loss and a timeout are what faults lead to. A refusal and a taken port are what a test asks
    for when it starts a misfit, which never got into the replica. A spare that was not needed
    has done its job. Any other error is a bug.
    """
    ordinary = RankLost | AssemblyTimeout | JoinRefused | BindError | NotNeeded
    return all(isinstance(leaf, ordinary) for leaf in leaves(error))
