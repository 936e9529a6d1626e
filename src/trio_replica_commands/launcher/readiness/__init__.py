"""Whether the replica is ready, and if it is not, why.

A check asks an engine once: `http_check`, `command_check` or `port_check`. A `probe` repeats a
check, and asks `owners` whose process holds the port. `node` is all that one node does with
those, and through the `tally` every node learns how the others stand.
"""
