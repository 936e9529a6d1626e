"""When the kernel gives up on a connection that the user's own code has opened.

An idle connection to a machine that has vanished stays open for ever, unless keepalive is on.
One with bytes to deliver fails after a quarter of an hour, or after `TCP_USER_TIMEOUT`.
"""

import math
from functools import partial

from .._kernel.cluster import Cluster
from .._kernel.sockets import Socket
from .socket_options import Options

_RETRANSMISSION_SECONDS = 924.6  # what Linux's default net.ipv4.tcp_retries2 comes to


class Watchdog:
    def __init__(self, cluster: Cluster, connection: Socket, options: Options) -> None:
        self._cluster = cluster
        self._connection = connection
        self._options = options
        self._written = 0
        self._trouble: object = None
        self._since = 0.0
        self._deadline = math.inf
        cluster.keepalives[self.check] = None

    def stop(self) -> None:
        self._cluster.keepalives.pop(self.check, None)
        self._deadline = math.inf

    def wrote(self, nbytes: int) -> None:
        self._written += nbytes
        self.check()

    def check(self) -> None:
        """Call this when a path opens or closes, or an option changes."""
        trouble, patience = self._diagnose()
        if trouble != self._trouble:
            self._trouble, self._since = trouble, self._cluster.timers.now()
        if (deadline := self._since + patience) != self._deadline:
            self._deadline = deadline
            if deadline < math.inf:
                self._cluster.timers.call_at(deadline, partial(self._expire, deadline))

    def _diagnose(self) -> tuple[object, float]:
        """What is wrong, and for how many seconds the kernel bears that."""
        connection, options = self._connection, self._options
        user_timeout = options["TCP_USER_TIMEOUT"] / 1000
        idle = options["TCP_KEEPIDLE"] if options["SO_KEEPALIVE"] else math.inf
        if not connection.connected:
            return None, math.inf
        if not connection.peer_is_reachable:
            if connection.unacknowledged():
                return "undelivered", user_timeout or _RETRANSMISSION_SECONDS
            interval = options["TCP_KEEPINTVL"]
            if user_timeout:
                return "silent", max(user_timeout, idle + interval)
            return "silent", idle + interval * options["TCP_KEEPCNT"]
        if connection.peer_has_forgotten:
            return "forgotten", idle
        if connection.unsent and user_timeout:  # Any progress makes this a new trouble.
            return ("unread", self._written - connection.unsent), user_timeout
        return None, math.inf

    def _expire(self, deadline: float) -> None:
        if deadline != self._deadline:
            return
        self.check()
        if deadline == self._deadline:
            if self._trouble == "forgotten":
                self._connection.probe()
            else:
                self._connection.time_out()
