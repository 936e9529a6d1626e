"""The children's output, on its way to our own streams and to log files.

`routing` decides where each stream goes, and a `relay` takes it there, through `lines` if it needs
a prefix. Each destination is a `sink`. The `console` holds them all, and flushes them at the end.
"""
