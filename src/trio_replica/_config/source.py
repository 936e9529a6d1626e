"""What can be asked of one system's variables.

Every field is read on demand, so a malformed variable does no harm once an argument overrides it.
"""

import re
from collections.abc import Callable, Mapping
from typing import Literal, TypeVar

from .._util.address import DEFAULT_PORT, MAX_PORT, Address, parse_host, parse_port, quoted

T = TypeVar("T")

# MASTER_PORT belongs to the engine's own store. Its usual 29500 gives DEFAULT_PORT.
_MASTER_PORT_OFFSET = 100


def parse_integer(text: str) -> int:
    if not re.fullmatch(r"[+-]?[0-9]{1,18}", text.strip()):
        raise ValueError("expected a whole number")
    return int(text)


def port_beside(master_port: int) -> int:
    """The rendezvous port that goes with a MASTER_PORT: 100 above, or below if there is no room."""
    above = master_port + _MASTER_PORT_OFFSET
    return above if above <= MAX_PORT else master_port - _MASTER_PORT_OFFSET


class Source:
    """One system's variables. A field that it does not give is `None`."""

    label: str
    rank_variable: str
    size_variable = ""
    leader_variable = ""
    name_variable = ""

    def __init__(self, environ: Mapping[str, str]) -> None:
        self._environ = environ

    def text(self, variable: str) -> str:
        return self._environ.get(variable, "").strip() if variable else ""

    def read(self, variable: str, parse: Callable[[str], T]) -> T | None:
        if not (text := self.text(variable)):
            return None
        try:
            return parse(text)
        except ValueError as error:
            raise ValueError(f"{variable}={quoted(self._environ[variable])}: {error}") from None

    def variable_for(self, field: str) -> str:
        return {
            "rank": self.rank_variable,
            "nnodes": self.size_variable,
            "addr": self.leader_variable,
        }.get(field, "")

    def is_present(self) -> bool:
        return bool(self.text(self.rank_variable))

    def rank(self) -> int | Literal["auto"] | None:
        return self.read(self.rank_variable, parse_integer)

    def nnodes(self) -> int | None:
        return self.read(self.size_variable, parse_integer)

    def name(self) -> str | None:
        return self.text(self.name_variable) or None

    def shared_name(self, nnodes: int) -> str | None:
        """The name, once it is known whether processes that were started apart may belong."""
        return self.name()

    def rank_at_own_address(self) -> int | Literal["auto"] | None:
        """The rank, once it is known that the leader's address is this source's too."""
        return self.rank()

    def spans_hosts(self) -> bool | None:
        """Whether the ranks are on several hosts, or `None` if there is no telling."""
        return self.nnodes() != 1  # Most of these systems count machines.

    def addr(self) -> str | None:
        host = self.host()
        return None if host is None else str(Address(host, self.port()))

    def host(self) -> str | None:
        return self.read(self.leader_variable, parse_host)

    def port(self) -> int:
        master_port = self.master_port()
        return port_beside(master_port) if master_port else self.default_port()

    def master_port(self) -> int | None:
        return self.read("MASTER_PORT", parse_port)

    def default_port(self) -> int:
        return DEFAULT_PORT
