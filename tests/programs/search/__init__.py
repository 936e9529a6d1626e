"""An exhaustive search of three ranks' real decisions. See docs/verification.md.

ranks.py       a process: the real `LeaderState` and `MemberState`, and a stand-in for the tasks
world.py       the processes and connections together, and everything that can happen next
invariants.py  what must always hold, and what must not stay undone
explore.py     the breadth-first search
bounds.py      how much may happen in each search
"""
