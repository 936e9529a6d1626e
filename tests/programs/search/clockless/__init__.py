"""The searches without a clock: three ranks, and a timeout may happen at any moment."""
