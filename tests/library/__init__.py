"""Tests of src/trio_replica, with a folder for each of its parts.

`block` has the tests of `open_replica` as a whole, and `services` also has those of the `Replica`
methods that use the services. What several folders share is in `helpers` and in conftest.py.
"""
