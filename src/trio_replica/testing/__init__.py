"""A simulated cluster on trio's mock clock, for testing code that calls `open_replica()`."""

from ._chaos.steps import ChaosResult, ChaosStep
from ._child import ChildProcess
from ._errors import NodeCrashed, SimulationError
from ._node import Node
from ._seeds import run
from ._simulation import Simulation, open_simulation
from ._trace import Trace, TraceEntry

__all__ = [
    "ChaosResult",
    "ChaosStep",
    "ChildProcess",
    "Node",
    "NodeCrashed",
    "Simulation",
    "SimulationError",
    "Trace",
    "TraceEntry",
    "open_simulation",
    "run",
]
