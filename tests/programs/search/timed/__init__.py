"""The searches with a clock: the real timers run, and ranks, links and dials can be slow."""
