"""What keeps a restart from failing as the last attempt did.

`before_attempt` has every node `check` itself before any child starts. `leftovers` names what the
last attempt left in shared memory, and `stuck` ends the job if it left a process.
"""
