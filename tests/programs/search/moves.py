"""The kinds of move, by what they use up.

The system's own steps use up nothing, and they alone must be able to deliver whatever is owed.
A body's calls and its return are up to the body. The other three are counted.
"""

SYSTEM, BODY, FAULT, ACT, START = "system", "body", "fault", "act", "start"
