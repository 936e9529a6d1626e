"""`--warm`: children whose imports were done before their attempt began.

A `standby` is the next attempt's child, started early and held before it opens the script. `starts`
keeps one for each local rank, and `command` decides whether a command can be held like that. The
other side is in `../hook/`.

Forking every child from one warm parent would take less memory. But a fork loses the threads that
an import started, repeats its random state, and is no child of its own guardian. A standby is an
ordinary process from an ordinary `open_child`, so none of that needs mending.
"""
