"""An exhaustive search of the protocol's real rules. See docs/protocol/verification.md.

driver.py      one process: the real rules, driven by hand
record.py      what a process did and saw, watched from outside
talker.py      its use of channels, and what it saw there
process.py     a process as a value that can be compared and remembered
invariants.py  holds the processes to ../promises.py, and says what must not stay undone
channels.py    the same for channels, whose limits it makes tiny
explore.py     the breadth-first search, over the worlds of any folder
clockless/     worlds in which a timeout may happen at any moment
timed/         worlds with a clock, in which the real timers run
seating/       worlds without a clock, with automatic ranks and spares

In each folder, `world.py` says what can happen next and `bounds.py` how much may happen in all.
"""
