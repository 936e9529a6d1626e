"""Whether a name or an address is this machine's."""

import socket
from collections.abc import Callable
from typing import Any

import trio

# Given a family and a socket address, as `getaddrinfo` returns them.
HasAddress = Callable[[int, Any], bool]


def has_address(family: int, address: Any) -> bool:
    try:
        with socket.socket(family, socket.SOCK_DGRAM) as trial:
            trial.bind((address[0], 0, *address[2:]))
            # A host that is set up for a floating address lets any address be bound. It still
            # has no route from one that it lacks. Connecting a UDP socket sends nothing.
            trial.connect(address)
    except OSError:
        return False
    return True


async def is_this_host(host: str) -> bool:
    """Whether `host` resolves to one of this machine's addresses.

    This is the test by which a process with an automatic rank finds out that it may lead. Nothing
    is sent to `host`, and the lookup has no time limit of its own.

    Raises:
        socket.gaierror: The name does not resolve.
    """
    return await resolves_to(host, has_address)


async def resolves_to(host: str, has_address: HasAddress) -> bool:
    return any(has_address(family, address) for family, address in await _look_up(host))


async def find_other_hosts(host: str, has_address: HasAddress) -> list[str]:
    """The IP addresses of `host` that seem to be other machines'."""
    own_families = set()
    others = []
    for family, address in await _look_up(host):
        if has_address(family, address):
            own_families.add(family)
        elif not address[0].startswith("fe80:"):  # Without its zone, even our own cannot be bound.
            others.append((family, address[0]))
    # One machine's name may have an IPv6 address that its container lacks, or the other way round.
    return sorted({ip for family, ip in others if family in own_families or not own_families})


async def _look_up(host: str) -> list[tuple[int, Any]]:
    try:
        found = await trio.socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM)
    except socket.gaierror as error:
        raise lookup_failed(host, error) from None
    return [(family, address) for family, _, _, _, address in found]


def lookup_failed(host: str, error: socket.gaierror) -> socket.gaierror:
    return socket.gaierror(error.errno, f"looking up {host}: {error.strerror}")
