"""`setsockopt` and `getsockopt` for simulated sockets, with Linux's defaults and limits."""

import errno
import math
import socket
import struct

from .cluster import os_error
from .connection import LARGEST_SEND_BUFFER, RECEIVE_BUFFER, SEND_BUFFER, Timeouts

_DEFAULTS = {
    socket.SOL_SOCKET: {
        "SO_KEEPALIVE": 0,
        "SO_LINGER": 0,
        "SO_RCVBUF": RECEIVE_BUFFER,
        "SO_REUSEADDR": 0,
        "SO_REUSEPORT": 0,
        "SO_SNDBUF": SEND_BUFFER,
        # These can only be read, and the socket itself knows the answer.
        "SO_ACCEPTCONN": 0,
        "SO_ERROR": 0,
        "SO_TYPE": int(socket.SOCK_STREAM),
    },
    socket.IPPROTO_TCP: {
        "TCP_KEEPCNT": 9,
        "TCP_KEEPIDLE": 7200,
        "TCP_KEEPINTVL": 75,
        "TCP_NODELAY": 0,
        "TCP_NOTSENT_LOWAT": 0,
        "TCP_QUICKACK": 1,
        "TCP_USER_TIMEOUT": 0,
    },
    socket.IPPROTO_IP: {"IP_BIND_ADDRESS_NO_PORT": 0, "IP_TOS": 0},
    socket.IPPROTO_IPV6: {"IPV6_V6ONLY": 0},
}
# The options that are simulated, by level and number.
OPTION_NAMES = {
    (level, getattr(socket, name)): name
    for level, options in _DEFAULTS.items()
    for name in options
    if hasattr(socket, name)
}
DEFAULT_OPTIONS = {name: value for options in _DEFAULTS.values() for name, value in options.items()}
_READ_ONLY = ("SO_ACCEPTCONN", "SO_ERROR", "SO_TYPE")
_SWITCHES = ("SO_KEEPALIVE", "SO_REUSEADDR", "SO_REUSEPORT", "TCP_NODELAY", "IPV6_V6ONLY")
_RANGES = {
    "TCP_KEEPCNT": range(1, 128),
    "TCP_KEEPIDLE": range(1, 32768),
    "TCP_KEEPINTVL": range(1, 32768),
    "TCP_USER_TIMEOUT": range(2**31),
}
_SMALLEST_BUFFERS = {"SO_RCVBUF": 2304, "SO_SNDBUF": 4608}
_INT, _LINGER = struct.Struct("i"), struct.Struct("ii")
_RETRANSMISSION_SECONDS = 924.6  # what Linux's default net.ipv4.tcp_retries2 comes to


class Options(dict[str, int]):
    """The options of one socket, by name. SO_LINGER's second number is under "linger seconds"."""

    @property
    def resets_on_close(self) -> bool:
        return bool(self["SO_LINGER"]) and not self["linger seconds"]

    @property
    def timeouts(self) -> Timeouts:
        user_timeout = self["TCP_USER_TIMEOUT"] / 1000
        idle = self["TCP_KEEPIDLE"] if self["SO_KEEPALIVE"] else math.inf
        interval = self["TCP_KEEPINTVL"]
        if user_timeout:  # It takes the place of the count of probes, but one is always sent.
            silent = max(user_timeout, idle + interval)
            return Timeouts(user_timeout, silent, unread=user_timeout, probe=idle)
        silent = idle + interval * self["TCP_KEEPCNT"]
        return Timeouts(_RETRANSMISSION_SECONDS, silent, unread=math.inf, probe=idle)

    def set(self, name: str, given: int | bytes) -> None:
        if name in _READ_ONLY:
            raise os_error(errno.ENOPROTOOPT)
        try:
            raw = _INT.pack(given) if isinstance(given, int) else given
            if name == "SO_LINGER":
                self["linger seconds"] = _LINGER.unpack_from(raw)[1]
            (value,) = _INT.unpack_from(raw)
        except struct.error:
            raise os_error(errno.EINVAL) from None
        if name in _RANGES and value not in _RANGES[name]:
            raise os_error(errno.EINVAL)
        if name in _SMALLEST_BUFFERS:
            value = max(min(2 * value, LARGEST_SEND_BUFFER), _SMALLEST_BUFFERS[name])
        self[name] = int(bool(value)) if name in _SWITCHES else value

    def pack(self, name: str, value: int) -> bytes:
        if name == "SO_LINGER":
            return _LINGER.pack(value, self.get("linger seconds", 0))
        return _INT.pack(value)
