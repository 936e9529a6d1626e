"""`trio-replica run`: any command as an all-or-nothing replica, on the public API alone.

`supervisor` handles signals and restarts, and runs a `node` for each attempt. A node holds the
replica's block and its `children`, whose parent is the `guardian`.
"""
