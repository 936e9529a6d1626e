"""Whether a name or an address is this machine's."""

import socket

import trio


async def is_this_host(host: str) -> bool:
    """Whether `host` resolves to one of this machine's addresses. Raises `socket.gaierror`."""
    for family, kind, _, _, address in await trio.socket.getaddrinfo(
        host, 9, type=socket.SOCK_DGRAM
    ):
        try:
            with socket.socket(family, kind) as trial:
                trial.bind((address[0], 0, *address[2:]))
                # A host that is set up for a floating address lets any address be bound. It still
                # has no route from one that it lacks. Connecting a UDP socket sends nothing.
                trial.connect(address)
        except OSError:
            continue
        return True
    return False
