"""`setsockopt` and `getsockopt` for simulated sockets, with Linux's defaults and limits."""

import errno
import socket
import struct

from .._kernel.pipe import LARGEST_SEND_BUFFER, RECEIVE_BUFFER, SEND_BUFFER
from .._kernel.ports import os_error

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
_NAMES = {
    (level, getattr(socket, name)): name
    for level, options in _DEFAULTS.items()
    for name in options
    if hasattr(socket, name)
}
_VALUES = {name: value for options in _DEFAULTS.values() for name, value in options.items()}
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


def option_name(level: int, number: int) -> str | None:
    """`None` for an option that is not simulated."""
    return _NAMES.get((level, number))


class Options:
    def __init__(self, inherited: "Options | None" = None) -> None:
        self._values: dict[str, int] = dict(inherited._values if inherited else _VALUES)
        self._linger_seconds: int = inherited._linger_seconds if inherited else 0

    def __getitem__(self, name: str) -> int:
        return self._values[name]

    @property
    def resets_on_close(self) -> bool:
        return bool(self["SO_LINGER"]) and not self._linger_seconds

    def set(self, name: str, given: int | bytes) -> None:
        if name in _READ_ONLY:
            raise os_error(errno.ENOPROTOOPT)
        try:
            raw = _INT.pack(given) if isinstance(given, int) else given
            if name == "SO_LINGER":
                self._linger_seconds = _LINGER.unpack_from(raw)[1]
            (value,) = _INT.unpack_from(raw)
        except struct.error:
            raise os_error(errno.EINVAL) from None
        if name in _RANGES and value not in _RANGES[name]:
            raise os_error(errno.EINVAL)
        if name in _SMALLEST_BUFFERS:
            value = max(min(2 * value, LARGEST_SEND_BUFFER), _SMALLEST_BUFFERS[name])
        self._values[name] = int(bool(value)) if name in _SWITCHES else value

    def pack(self, name: str, value: int) -> bytes:
        if name == "SO_LINGER":
            return _LINGER.pack(value, self._linger_seconds)
        return _INT.pack(value)
