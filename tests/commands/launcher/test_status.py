"""Where a node believes that it stands, given the library's events."""

import os
import socket

from trio_replica import (
    Arrived,
    Assembled,
    Departed,
    Dropped,
    Joined,
    Listening,
    StandingBy,
    Waiting,
)
from trio_replica_commands.launcher.status import NodeStatus, _describe


def test_progress_counts_nodes_that_have_no_rank_yet():
    status = NodeStatus(None, 4)
    assert _describe(status, "a:1") == "dialling the leader at a:1"
    for event in Listening("", 1), Arrived("b", 1), Arrived("c", 1):
        status.observe(event)
    assert _describe(status, "a:1").endswith("] 3 of 4 nodes")
    status.observe(Waiting(2, 4, (3,)))
    assert _describe(status, "a:1").endswith("] 3 of 4 nodes; missing 3")
    status.observe(Departed("b", 1, "left", ""))
    assert (status.rank, status.nodes_missing) == (0, 2)


def test_a_node_forgets_a_rank_that_it_no_longer_has():
    me = socket.gethostname(), os.getpid()
    status = NodeStatus(None, 2)
    ranks = []
    for event in Listening("", 1), Arrived(*me), Joined(1, *me), StandingBy(*me):
        status.observe(event)
        ranks.append(status.rank)
    assert ranks == [0, None, 1, None]
    status.observe(Dropped(0, "a", 1, "silent", ""))
    assert (status.state, status.missing) == ("spare", {0})


def test_a_leader_does_not_take_a_spare_with_its_own_host_and_pid_for_itself():
    """Two containers on the host's network have its name, and each launcher is process 1."""
    twin = socket.gethostname(), os.getpid()
    status = NodeStatus(None, 2)
    for event in Listening("", 1), Assembled("id", 0), Arrived(*twin), StandingBy(*twin):
        status.observe(event)
    assert (status.rank, status.state, status.spares.total()) == (0, "starting", 1)
