"""`open_child`: a child process that cannot be orphaned. Start at `child.py`."""
