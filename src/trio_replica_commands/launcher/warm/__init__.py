"""`--warm`: children whose slowest imports were done before their attempt began.

`standbys` is the launcher's side, and `../hook/` has the side that runs in the children.
"""
