"""What `trio_replica.aio` and `trio_replica.blocking` share. Start at `thread.py`."""
