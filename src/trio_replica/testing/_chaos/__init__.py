"""`Simulation.chaos`: faults that the seed picks, and the search for the fewest that still fail.

`plan` draws the faults as data. `driver` turns them into `steps`, each of which is one call of a
public verb, and applies `checks`. `shrink` reruns a failure with smaller plans, by way of
`journal`, and `script` writes the steps down as lines of Python.
"""
