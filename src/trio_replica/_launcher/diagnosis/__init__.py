"""Finding out why an attempt has failed, when the first thing that went wrong may not be the cause.

`facts` has the records that nodes exchange. A node reads its children's `errors` and `stacks`.
"""
