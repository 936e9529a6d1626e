"""Evidence about one child: its `errors` and `tracebacks`, whether its command is `unstartable`,
and what the `machine` knows of it.

`facts` has the records in which nodes tell each other of this, and of the children's stacks.
"""
