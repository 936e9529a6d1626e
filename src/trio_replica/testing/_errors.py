class NodeCrashed(Exception):
    """The node has no result: it crashed, lost power, or outlived the simulation."""


class SimulationError(RuntimeError):
    """The simulation ran out of time, or was asked for something that it cannot simulate."""
