"""Which processes listen at a port on this host, and whether we started them.

The system tells us only about processes that we may inspect. Where it does not, a listener has no
known owner, and `probe` goes by what it saw before the children started.
"""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

import psutil
import trio

from trio_replica.launching import Address

from ..diagnosis.machine import family_of
from ..network import can_listen_at


@dataclass(frozen=True)
class Owners:
    """Who listens at an address."""

    has_ours: bool = False  # whether a process of this attempt does
    outsider: str | None = None  # another that does, as in "nginx (pid 812)"
    outsider_pid: int | None = None  # its pid, if we may inspect it
    is_another_attempts: bool = False  # whether a launcher started that one, but not for us
    ours_listen_elsewhere: bool = False  # If so, that one may be a proxy for them.


class _Listener(NamedTuple):
    host: str
    port: int
    pid: int | None  # One of the processes that hold it, if we may inspect any.


async def find_owners(address: Address, children: Iterable[int], replica_id: str) -> Owners:
    # A busy host has many sockets and processes to read through.
    return await trio.to_thread.run_sync(
        _find_owners, address, list(children), replica_id, abandon_on_cancel=True
    )


async def listening_hosts(port: int) -> set[str]:
    listeners = await trio.to_thread.run_sync(_listeners, abandon_on_cancel=True)
    return {each.host for each in listeners if each.port == port}


def _find_owners(address: Address, children: list[int], replica_id: str) -> Owners:
    listeners = _listeners()
    ours = {pid for child in children for pid in family_of(child)}
    answering = {each.pid for each in _those_that_answer(address, listeners)}
    owners = Owners(
        has_ours=bool(answering & ours),
        ours_listen_elsewhere=any(each.pid in ours for each in listeners),
    )
    others = answering - ours
    if not others:
        return owners
    pid = next(filter(None, others), None)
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


def _those_that_answer(address: Address, listeners: list[_Listener]) -> list[_Listener]:
    """Linux gives a connection to the listeners whose address fits it most closely."""
    if not can_listen_at(address.host):
        return []  # It is another host's.
    any_address = "::" if ":" in address.host else "0.0.0.0"
    for host in address.host, any_address, "::":
        found = [each for each in listeners if (each.host, each.port) == (host, address.port)]
        if found:
            return found
    return []


def _listeners() -> list[_Listener]:
    try:
        sockets = psutil.net_connections("tcp")
    except (psutil.Error, OSError):  # macOS shows them only to root.
        return []
    return [
        _Listener(each.laddr.ip.removeprefix("::ffff:"), each.laddr.port, each.pid)
        for each in sockets
        if each.status == psutil.CONN_LISTEN and each.laddr
    ]
