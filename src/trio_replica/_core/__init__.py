"""The trio side of a replica. Start with `open_replica`, in `block.py`."""
