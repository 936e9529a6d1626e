"""This host's names, addresses and interfaces, and the mistakes that loopback invites."""

import ipaddress
import logging
import os
import socket
from collections.abc import Awaitable, Callable
from typing import TypeVar

import trio

from trio_replica import Rendezvous, Replica
from trio_replica.launching import Address, is_loopback, is_this_host

from ..plumbing import quoted

logger = logging.getLogger("trio_replica.run")

T = TypeVar("T")

_PATIENCE_SECONDS = 20  # A resolver waits 5 s for each name server that is down.
_LOOKUP_SECONDS = 2  # A name server that does not answer must not hold up every attempt for long.
_VARIABLES = ("GLOO_SOCKET_IFNAME", "TP_SOCKET_IFNAME")


# While the command line is checked, before the launcher's own `trio.run`


def parse_host(text: str) -> str:
    host = text.strip().strip("[]")
    if host.count(":") == 1:
        raise ValueError(f"give a host alone, not {quoted(text)}; for a port, add --master-port")
    return Address.parse(str(Address(host, 0))).host


def is_our_name(host: str) -> bool:
    return host.lower().removesuffix(".") == socket.gethostname().lower()


def why_not_this_host(host: str) -> str | None:
    if not host or is_loopback(host.removesuffix(".")) or is_our_name(host):
        return None
    try:
        return None if _look_up(host, is_this_host) else f"{host} is another host"
    except ValueError as error:
        # A pod's full name may resolve only once the pod is ready.
        wanted, own = host.removesuffix("."), socket.gethostname().lower()
        differs_by_domain = wanted.startswith(f"{own}.") or own.startswith(f"{wanted}.")
        return None if differs_by_domain else f"we {error}"


def address_to_dial(host: str) -> str:
    """The most useful IP address of `host`. Raises `ValueError` if it has none."""
    found = _look_up(host, lambda host: trio.socket.getaddrinfo(host, None))
    addresses = [ipaddress.ip_address(entry[4][0]) for entry in found]
    best = min(addresses, key=lambda ip: (ip.is_loopback, ip.is_link_local, ip.version))
    if best.is_unspecified or (best.version == 6 and best.is_link_local):
        raise ValueError(
            f"{best} does not say which host is meant; give an address of this node that other "
            "nodes can dial"
        )
    return str(best)


def _look_up(host: str, ask: Callable[[str], Awaitable[T]]) -> T:
    """Return `await ask(host)`. Raises `ValueError` if the resolver fails or takes too long."""

    async def ask_in_time() -> T:
        with trio.fail_after(_PATIENCE_SECONDS):
            return await ask(host)

    try:
        return trio.run(ask_in_time)
    except trio.TooSlowError:
        raise ValueError(f"cannot look up {host}: no answer in {_PATIENCE_SECONDS} s") from None
    except OSError as error:
        cause = str(error.strerror).removeprefix(f"looking up {host}: ")
        raise ValueError(f"cannot look up {host}: {cause}") from None


def listen_as_torchrun(rendezvous: Rendezvous, *, is_all_here: bool) -> str | None:
    """Return the address to bind, if the rendezvous's own will not do.

    torchrun always listens on all interfaces. So its leader may be told `localhost` while the
    others are told its real address, or may be told an address that is only forwarded to it. We
    listen as widely in those two cases, and say so. For an automatic rank, the second is found out
    later, in `forwarded.py`.
    """
    host = rendezvous.host
    # For a name, the library listens on all interfaces anyway.
    is_an_ip_address = ":" in host or host.replace(".", "").isdecimal()
    if is_loopback(host):
        if is_all_here or rendezvous.rank not in (0, "auto"):
            return None
        logger.warning(
            f"the leader listens on all interfaces, as in torchrun, and not only on {host}. If "
            f"every node is on this host, add --bind {rendezvous.addr}"
        )
    elif rendezvous.rank == 0 and is_an_ip_address and not can_listen_at(host):
        logger.warning(
            f"{host} is not an address of this host, so the leader listens on all interfaces, as "
            "in torchrun. The others can join only if that address is forwarded here"
        )
    else:
        return None
    return f":{rendezvous.port}"


# While a node waits for the others


async def explain_loopback(leader_host: str, listening: Address | None) -> None:
    """Log why assembly is slow, if loopback may be the cause. The leader gives `listening`."""
    advice = "If the leader is on another host, give its IP address"
    if listening is not None:
        if is_loopback(listening.host):
            logger.warning(
                f"listening only on {listening}, which no other host can reach. If there are other "
                "hosts, give this one's name or IP address as the leader's"
            )
    elif is_loopback(leader_host):
        logger.warning(f"{leader_host} means this host itself. {advice}")
    else:
        addresses = await own_addresses(leader_host)
        if addresses and is_loopback(addresses[0]):
            logger.warning(
                f"{leader_host} resolves to {addresses[0]} here, which is this host itself. "
                f"{advice}, or correct /etc/hosts"
            )


# Once the nodes have met


async def interface_variables(replica: Replica, local_addr: str | None = None) -> dict[str, str]:
    """Variables that keep the children's traffic off loopback. Usually none are needed.

    gloo and TensorPipe tell their peers to connect to the address that this host's name resolves
    to. Debian and Ubuntu write that name into /etc/hosts as 127.0.1.1, so on those every peer
    connects to itself. If the name does not resolve, gloo falls back to loopback too. The launchers
    have just met, so they know an address that works.

    NCCL is left alone. It chooses among the interfaces without asking for a name, and prefers
    InfiniBand, which may well be faster than the network on which the launchers met.

    `local_addr` is this node's address if the user named it. No other node need call this.
    """
    met_at = await _address_among_hosts(replica)
    if met_at is None:
        return {}
    for variable in (*_VARIABLES, "NCCL_SOCKET_IFNAME"):
        if os.environ.get(variable, "").removeprefix("=") in ("lo", "lo0") and replica.attempt == 0:
            logger.warning(
                f"{variable} names loopback, but the job's other hosts cannot reach that; unset it"
            )
    unset = [variable for variable in _VARIABLES if not os.environ.get(variable)]
    if not unset:
        return {}
    host = socket.gethostname()
    default = next(iter(await own_addresses(host)), None)
    if default and not is_loopback(default):
        return {}
    named = [a for a in await own_addresses(local_addr) if not is_loopback(a)] if local_addr else []
    address = named[0] if named else met_at
    interface = interface_with(address)
    if interface is None:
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
    """The name of the interface that has this IP address."""
    import psutil  # Few jobs get here.

    try:
        interfaces = psutil.net_if_addrs()
    except OSError:
        return None  # A sandbox may forbid it, and then forbids it to gloo as well.
    wanted = address.partition("%")[0]  # A link-local address may end with its interface.
    for name, entries in interfaces.items():
        if any(entry.address.partition("%")[0] == wanted for entry in entries):
            return name
    return None
