"""`Simulation.chaos`: faults that the seed picks, and the search for the fewest that still fail.

`plan` draws the faults as data. `driver` carries them out, stands in for a scheduler, and judges
the launcher. Each thing that it does is one call of a public verb, so `steps` can write the run
down as lines of a plain test. `shrink` reruns a failure with smaller plans.
"""
