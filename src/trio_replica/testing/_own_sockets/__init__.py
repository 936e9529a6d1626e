"""Users' own sockets and lookups, on that kernel. Start at `network_hooks.py`."""
