"""An exhaustive search of three ranks' real decisions. See docs/verification.md.

driver.py      one process: a real endpoint, driven by hand
record.py      what a process did and saw, watched from outside
process.py     a process as a value that can be compared and remembered
clockless.py   a process whose timers run out on request
world.py       the processes and connections together, and everything that can happen next
invariants.py  what must always hold, and what must not stay undone
explore.py     the breadth-first search
bounds.py      how much may happen in each search
"""
