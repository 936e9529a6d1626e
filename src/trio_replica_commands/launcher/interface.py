"""Which network interface the children should use, where their own choice would be loopback.

gloo and TensorPipe tell their peers to connect to the address that this host's name resolves to.
Debian and Ubuntu write that name into /etc/hosts as 127.0.1.1, so on those every peer connects to
itself. If the name does not resolve, gloo falls back to loopback too. The launchers have just met,
so they know an address that works.

NCCL is left alone. It chooses among the interfaces without asking for a name, and prefers
InfiniBand, which may well be faster than the network on which the launchers met.
"""

import ipaddress
import logging
import os
import socket
import sys

import trio

from trio_replica import Replica
from trio_replica.launching import is_loopback

logger = logging.getLogger("trio_replica.run")

_VARIABLES = ("GLOO_SOCKET_IFNAME", "TP_SOCKET_IFNAME")
_LOOKUP_SECONDS = 2  # A name server that does not answer must not hold up every attempt for long.


async def interface_variables(replica: Replica, local_addr: str | None = None) -> dict[str, str]:
    """Return the variables to give the children, which is usually none.

    `local_addr` is this node's address if the user named it. No other node need call this.
    """
    if not (met_at := await _address_among_hosts(replica)):
        return {}
    for variable in (*_VARIABLES, "NCCL_SOCKET_IFNAME"):
        if os.environ.get(variable, "").removeprefix("=") in ("lo", "lo0") and replica.attempt == 0:
            text = "names loopback, but the job's other hosts cannot reach that; unset it"
            logger.warning(f"{variable} {text}")
    if not (unset := [variable for variable in _VARIABLES if not os.environ.get(variable)]):
        return {}
    host = socket.gethostname()
    default = next(iter(await own_addresses(host)), None)
    if default and not is_loopback(default):
        return {}
    named = [a for a in await own_addresses(local_addr) if not is_loopback(a)] if local_addr else []
    address = named[0] if named else met_at
    if (interface := interface_with(address)) is None:
        return {}
    if _VARIABLES[0] in unset and replica.attempt == 0:
        meaning = default or "none of its addresses"
        text = f"this host's name, {host}, resolves to {meaning}, so the children get"
        logger.info(f"{text} {_VARIABLES[0]}={interface} ({address})")
    return dict.fromkeys(unset, interface)


async def _address_among_hosts(replica: Replica) -> str | None:
    """The address at which other hosts reach this node, or `None` if all nodes are on this one."""
    if replica.nnodes == 1:
        return None
    if replica.address != replica.leader_host and not is_loopback(replica.address):
        return replica.address
    # We are on the leader's host, and may have met it over loopback. Only these few nodes ask for
    # the whole list.
    members = await replica.members()
    if len({member.address for member in members}) == 1:
        return None
    return members[replica.rank].address


async def own_addresses(name: str) -> list[str]:
    """Those of the addresses of `name` that this host can listen at, in the resolver's order."""
    try:
        with trio.fail_after(_LOOKUP_SECONDS):
            answers = await trio.socket.getaddrinfo(name, 0, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError, trio.TooSlowError):
        return []
    addresses = [str(answer[4][0]) for answer in answers]
    return [address for address in addresses if can_listen_at(address)]


def can_listen_at(address: str) -> bool:
    """Whether a socket can be bound to this IP address."""
    try:
        # Only getaddrinfo understands a zone, as in fe80::1%eth0.
        family, *_, where = socket.getaddrinfo(address, 0, flags=socket.AI_NUMERICHOST)[0]
        with socket.socket(family) as trial:
            trial.bind(where)
    except OSError:
        return False
    return True


def interface_with(address: str) -> str | None:
    """The name of the interface that has this IP address, as getifaddrs(3) gives it."""
    import ctypes  # Few jobs get here.

    class Entry(ctypes.Structure):  # The start of `struct ifaddrs`.
        _fields_ = (
            ("next", ctypes.c_void_p),
            ("name", ctypes.c_char_p),
            ("flags", ctypes.c_uint),
            ("address", ctypes.c_void_p),
        )

    wanted = ipaddress.ip_address(address).packed
    # Where the address lies in a `sockaddr_in` or a `sockaddr_in6`.
    family, offset = (socket.AF_INET, 4) if len(wanted) == 4 else (socket.AF_INET6, 8)
    libc, first = ctypes.CDLL(None), ctypes.c_void_p()
    if libc.getifaddrs(ctypes.byref(first)) != 0:
        return None  # A sandbox may forbid it, and then forbids it to gloo as well.
    try:
        pointer = first.value
        while pointer:
            entry = Entry.from_address(pointer)
            pointer = entry.next
            if not entry.address:
                continue
            head = ctypes.string_at(entry.address, 2)  # The BSDs put a length before the family.
            found = int.from_bytes(head, sys.byteorder) if sys.platform == "linux" else head[1]
            if found == family and ctypes.string_at(entry.address + offset, len(wanted)) == wanted:
                return os.fsdecode(entry.name)
        return None
    finally:
        libc.freeifaddrs(first)
