"""The simulated machines and the wires between them."""

from __future__ import annotations

import ipaddress
import itertools
import random
import socket
from collections.abc import Iterable
from typing import TYPE_CHECKING

from ._trace import Recorder
from ._waiting import Timers

if TYPE_CHECKING:
    from ._sockets import Listener, Socket

_FIRST_IP = ipaddress.IPv4Address("10.0.0.1")


def is_loopback(host: str) -> bool:
    return host in ("localhost", "::1") or host.startswith("127.")


class Host:
    def __init__(self, name: str, ip: str) -> None:
        self.name = name
        self.ip = ip
        self.powered = True
        self.listeners: dict[int, Listener] = {}


class Cluster:
    """Dicts stand in for sets wherever they are iterated, since order must follow the seed."""

    def __init__(self, seed: int, latency: tuple[float, float]) -> None:
        self.random = random.Random(f"network {seed}")
        self.timers = Timers()
        self.recorder = Recorder()
        self.pids = itertools.count(1000)
        self.ports = itertools.count(32768)
        self.hosts: dict[str, Host] = {}
        self.stalled: dict[Socket, None] = {}
        self.watching: dict[Socket, None] = {}
        self._by_ip: dict[str, Host] = {}
        self._cuts: set[tuple[Host, Host]] = set()
        self._least_latency = latency[0]
        self._jitter = latency[1] - latency[0]

    def host(self, name: str) -> Host:
        """Return the machine of this name, which exists from its first mention."""
        if name not in self.hosts:
            ip = str(_FIRST_IP + len(self.hosts))
            self.hosts[name] = self._by_ip[ip] = Host(name, ip)
        return self.hosts[name]

    def resolve(self, name: str, asker: Host) -> Host:
        host = asker if is_loopback(name) else self.hosts.get(name) or self._by_ip.get(name)
        if host is None:
            raise socket.gaierror(
                socket.EAI_NONAME, "Name or service not known (the simulated leader is node0)"
            )
        return host

    def latency(self) -> float:
        return self._least_latency + self._jitter * self.random.random()

    def reaches(self, source: Host, target: Host) -> bool:
        return target.powered and (source, target) not in self._cuts

    def connects(self, one: Host, other: Host) -> bool:
        return self.reaches(one, other) and self.reaches(other, one)

    def cut(self, paths: Iterable[tuple[Host, Host]]) -> None:
        self._cuts.update(paths)
        self._paths_changed()

    def heal(self) -> None:
        self._cuts.clear()
        self._paths_changed()

    def set_power(self, host: Host, powered: bool) -> None:
        if host.powered != powered:
            host.powered = powered
            self._paths_changed()

    def _paths_changed(self) -> None:
        for sock in list(self.stalled):
            sock.retransmit()
        for sock in list(self.watching):
            sock.probe()
