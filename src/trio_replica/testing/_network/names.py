"""The resolver of a simulated machine. Each function stands in for its namesake in `socket`.

The system's own functions still check arguments and lay results out. They are only ever given
numeric addresses, with the flag that keeps them from asking anybody.
"""

import _socket
import socket
import time
from typing import Any

from ..._util.address import is_loopback
from .cluster import ANY_IPV4, ANY_IPV6, LOOPBACK_IPV4, LOOPBACK_IPV6
from .kernel import Address, Process, plain_ip

_system_getaddrinfo = _socket.getaddrinfo
_system_getnameinfo = _socket.getnameinfo

Name = str | bytes


def as_text(name: Name) -> str:
    return name if isinstance(name, str) else str(name, "ascii", "replace")


def is_numeric(name: str) -> bool:
    try:
        plain_ip(name)
    except ValueError:
        return False
    return True


def _ips(process: Process, name: str, target_ip: str) -> list[str]:
    if name.lower().removesuffix(".") == "localhost" and target_ip == process.host.ip:
        return [LOOPBACK_IPV6, LOOPBACK_IPV4]  # in the order of most Linux machines
    return [target_ip]


def _resolve_blocking(process: Process, name: str) -> list[str]:
    if is_numeric(name):
        return [name]
    delay = process.cluster.lookup_delay(name)
    if delay:
        time.sleep(delay)  # On a node, this takes virtual time.
    return _ips(process, name, process.cluster.answer(name, process.host).ip)


async def resolve(process: Process, name: str) -> list[str]:
    if is_numeric(name):
        return [name]
    target = await process.cluster.look_up(name, process.host)
    return _ips(process, name, target.ip)


def address_info(
    ips: list[str], name: str, port: Any, family: int, type: int, proto: int, flags: int
) -> list[Any]:
    if family != socket.AF_UNSPEC:
        ips = [ip for ip in ips if (":" in ip) == (family == socket.AF_INET6)] or ips
    # AI_ADDRCONFIG would ask about the real machine's interfaces.
    numeric = int(flags) & ~int(socket.AI_ADDRCONFIG | socket.AI_CANONNAME) | socket.AI_NUMERICHOST
    found = [
        each for ip in ips for each in _system_getaddrinfo(ip, port, family, type, proto, numeric)
    ]
    if flags & socket.AI_CANONNAME:
        found[0] = (*found[0][:3], name, found[0][4])
    return found


def getaddrinfo(
    process: Process,
    host: Name | None,
    port: Any,
    family: int = 0,
    type: int = 0,
    proto: int = 0,
    flags: int = 0,
) -> list[Any]:
    if host is None and port is not None:
        passive = flags & socket.AI_PASSIVE
        ips = [ANY_IPV4, ANY_IPV6] if passive else [LOOPBACK_IPV6, LOOPBACK_IPV4]
        return address_info(ips, "", port, family, type, proto, flags)
    if host is None or flags & socket.AI_NUMERICHOST:
        flags = int(flags) & ~int(socket.AI_ADDRCONFIG)
        return list(_system_getaddrinfo(host, port, family, type, proto, flags))
    name = as_text(host)
    return address_info(_resolve_blocking(process, name), name, port, family, type, proto, flags)


def gethostname(process: Process) -> str:
    return process.hostname


def gethostbyname(process: Process, name: Name) -> str:
    return str(getaddrinfo(process, name or ANY_IPV4, 0, socket.AF_INET)[0][4][0])


def gethostbyname_ex(process: Process, name: Name) -> tuple[str, list[str], list[str]]:
    ip = gethostbyname(process, name)
    return as_text(name), [], [ip]


def _name_of(process: Process, ip: str) -> str | None:
    ip = plain_ip(ip)
    if is_loopback(ip):
        return "localhost"
    return process.cluster.host_at(ip).name if process.cluster.knows(ip) else None


def gethostbyaddr(process: Process, address: Name) -> tuple[str, list[str], list[str]]:
    ip = _resolve_blocking(process, as_text(address))[-1]
    name = _name_of(process, ip)
    if name is None:
        raise socket.herror(1, "Unknown host")
    return name, [], [ip]


def getnameinfo(process: Process, address: Address, flags: int) -> tuple[str, str]:
    numeric = flags & ~socket.NI_NAMEREQD | socket.NI_NUMERICHOST
    ip, service = _system_getnameinfo(address, numeric)
    name = None if flags & socket.NI_NUMERICHOST else _name_of(process, ip)
    if name is None and flags & socket.NI_NAMEREQD:
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
    return name or ip, service
