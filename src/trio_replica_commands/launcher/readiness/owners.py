"""Which processes listen at a port on this host, whether we started them, and whose a client is.

Only Linux can tell us, and only about processes that we may inspect. Where it cannot, a listener
has no known owner, and `probe` goes by what it saw before the children started.

psutil's table of connections would not do. It names only one of the processes that share a socket,
gives no user for a process that we may not inspect, and reads every descriptor on the host.
"""

import ipaddress
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import psutil
import trio

from trio_replica.launching import Address

from ..network import can_listen_at
from ..processes import family_of

_PROC = Path("/proc")
_ESTABLISHED, _LISTENING = "01", "0A"  # a socket's states in /proc/net/tcp
_EVERY_UID = [b"0", b"0", b"4294967295"]  # /proc/self/uid_map, outside any user namespace


# Any local user can make us look for a client, and must not take every thread of trio's that way.
_ONE_CLIENT_AT_A_TIME = trio.CapacityLimiter(1)


@dataclass(frozen=True)
class Owners:
    """Who listens at an address."""

    has_ours: bool = False  # whether a process of this attempt does
    outsider: str | None = None  # another that does, as in "nginx (pid 812)"
    outsider_pid: int | None = None  # its pid, if we may inspect it
    is_another_attempts: bool = False  # whether a launcher started that one, but not for us
    ours_listen_elsewhere: bool = False  # If so, that one may be a proxy for them.


async def find_owners(address: Address, children: Iterable[int], replica_id: str) -> Owners:
    # A busy host has many sockets and processes to read through.
    return await trio.to_thread.run_sync(
        _find_owners, address, list(children), replica_id, abandon_on_cancel=True
    )


async def listening_hosts(port: int) -> set[str]:
    listeners = await trio.to_thread.run_sync(_listeners, port, abandon_on_cancel=True)
    return set(listeners.values())


async def user_at(theirs: Address, ours: Address) -> int | None:
    """The uid that owns the other end of one of our connections, or `None` if we cannot tell."""
    return await trio.to_thread.run_sync(
        _user_at, theirs, ours, abandon_on_cancel=True, limiter=_ONE_CLIENT_AT_A_TIME
    )


def _user_at(theirs: Address, ours: Address) -> int | None:
    # A client on another host or in another namespace has no row, even if it dialled loopback.
    wanted = [Address(_unmapped(ipaddress.ip_address(host)), port) for host, port in (theirs, ours)]
    for _, local, remote, state, _, _, _, uid, _, inode, *_ in _socket_table():
        # A socket that its process has closed has no inode, and is shown as root's.
        is_open = state == _ESTABLISHED and inode != "0"
        if is_open and [_parse_address(local), _parse_address(remote)] == wanted:
            return None if _stands_for_many_users(uid) else int(uid)
    return None


def _stands_for_many_users(uid: str) -> bool:
    """Inside a user namespace, all the users that it does not map are shown with one uid."""
    try:
        if (_PROC / "self/uid_map").read_bytes().split() == _EVERY_UID:
            return False
    except FileNotFoundError:  # This kernel has no user namespaces.
        return False
    try:
        return uid == (_PROC / "sys/kernel/overflowuid").read_text().strip()
    except OSError:
        return uid == "65534"  # the default


def _find_owners(address: Address, children: list[int], replica_id: str) -> Owners:
    sockets = _sockets_that_answer(address)
    ours = {each for child in children for pid in family_of(child) for each in _open_files(pid)}
    owners = Owners(bool(sockets & ours), ours_listen_elsewhere=bool(_listeners().keys() & ours))
    others = sockets - ours
    if not others:
        return owners
    # A server that forks has the lowest pid of those that hold its socket.
    pid = next((pid for pid in psutil.pids() if others & _open_files(pid)), None)
    if pid is None:
        return replace(owners, outsider="a process that we cannot inspect")
    name, its_replica = "a process", ""
    with suppress(psutil.Error):
        name = psutil.Process(pid).name()
        its_replica = psutil.Process(pid).environ().get("TRIO_REPLICA_NAME", "")
    if its_replica == f"run-{replica_id}":  # It has left its parent, or is another node's child.
        return Owners(has_ours=True)
    return replace(
        owners,
        outsider=f"{name} (pid {pid})",
        outsider_pid=pid,
        is_another_attempts=its_replica.startswith("run-"),
    )


def _sockets_that_answer(address: Address) -> set[str]:
    """Linux gives a connection to the listeners whose address fits it most closely."""
    if not can_listen_at(address.host):
        return set()  # It is another host's.
    listeners = _listeners(address.port)
    any_address = "::" if ":" in address.host else "0.0.0.0"
    for wanted in address.host, any_address, "::":
        found = {name for name, host in listeners.items() if host == wanted}
        if found:
            return found
    return set()


def _listeners(port: int | None = None) -> dict[str, str]:
    """Each listening socket, named as in /proc/PID/fd, with its IP address."""
    found = {}
    for _, local, _, state, _, _, _, _, _, inode, *_ in _socket_table():
        host, _, its_port = local.partition(":")
        if state == _LISTENING and port in (None, int(its_port, 16)):
            found[f"socket:[{inode}]"] = _parse_host(host)
    return found


def _socket_table() -> Iterator[list[str]]:
    for name in "tcp", "tcp6":
        with suppress(OSError), open(_PROC / "net" / name) as table:
            yield from map(str.split, table)


def _parse_address(field: str) -> Address:
    host, _, port = field.partition(":")
    return Address(_parse_host(host), int(port, 16))


def _parse_host(digits: str) -> str:
    """The address is written as 32-bit numbers, each in this machine's byte order."""
    numbers = (int(digits[start : start + 8], 16) for start in range(0, len(digits), 8))
    packed = b"".join(number.to_bytes(4, sys.byteorder) for number in numbers)
    return _unmapped(ipaddress.ip_address(packed))


def _unmapped(host: ipaddress.IPv4Address | ipaddress.IPv6Address) -> str:
    return str(getattr(host, "ipv4_mapped", None) or host)


def _open_files(pid: int) -> set[str]:
    names = set()
    with suppress(OSError):
        for descriptor in (_PROC / str(pid) / "fd").iterdir():
            with suppress(OSError):  # It has just been closed.
                names.add(os.readlink(descriptor))
    return names
