"""The leader's address, as people type it."""

import functools
import ipaddress
import re
from typing import NamedTuple

DEFAULT_PORT = 29600
MAX_PORT = 65535
MAX_HOST_LENGTH = 253

_LABEL = re.compile(r"[a-z0-9_-]{1,63}")
# The resolver reads a name that ends like this as an IPv4 address: 010.1 would be 8.0.0.1.
_NUMERIC_LABEL = re.compile(r"[0-9]+|0x[0-9a-f]*")
_INTERFACE = re.compile(r"(?=.{1,15}\Z)[\w-]+(\.[\w-]+)*", re.ASCII)


class Address(NamedTuple):
    """A host and a port. `str()` gives `host:port`, with brackets round an IPv6 address.

    Attributes:
        host: A name or an IP address, without brackets. `""` means all interfaces.
        port: From 0 to 65535.
    """

    host: str
    port: int

    @staticmethod
    def parse(text: str, default_port: int = DEFAULT_PORT) -> "Address":
        """Read an address as `open_replica` does: `host:port`, `host`, `[v6]:port` or `:port`.

        Raises:
            ValueError: It is none of those. The message says what to write.
        """
        return parse_address(text, default_port)

    @property
    def host_to_dial(self) -> str:
        """The host, or loopback in place of all interfaces."""
        return self.host or "127.0.0.1"

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def reachable_address(own: str, leaders: str) -> str:
    """A worker that came over loopback is on the leader's host, so the leader's address is its."""
    return leaders if leaders and (not own or is_loopback(own)) else own


def is_loopback(host: str) -> bool:
    """Whether `host` is `localhost` or a loopback address. No name is looked up."""
    return host in ("localhost", "::1") or host.startswith("127.")


def quoted(value: object) -> str:
    """Show someone's input in a message: escaped, and short whatever its size."""
    text = ascii(value)
    return text if len(text) <= 100 else f"{text[:100]}..."


def parse_address(text: str, default_port: int = DEFAULT_PORT) -> Address:
    """Parse `host:port`, `host`, `[v6]:port`, `[v6]` or `:port`, each also after `tcp://`."""
    if not isinstance(text, str):
        raise ValueError(f"bad address {quoted(text)}: give a string, as in 'node0:{DEFAULT_PORT}'")
    return _parse_address(text, default_port)


@functools.lru_cache(maxsize=16)  # One address is parsed several times for each block.
def _parse_address(text: str, default_port: int) -> Address:
    try:
        host, port = _split(_without_scheme(text.strip()))
        return Address(
            parse_host(host) if host else "", default_port if port is None else parse_port(port)
        )
    except ValueError as error:
        raise ValueError(f"bad address {quoted(text)}: {error}") from None


def parse_host(text: str) -> str:
    """Return the usual spelling of a host name or an IP address, safe for `getaddrinfo`."""
    if text.startswith("[") and text.endswith("]"):
        return _parse_ipv6(text[1:-1].strip())
    if text.count(":") > 1:
        return _parse_ipv6(text)
    if not text.isascii():
        raise ValueError("a host name is ASCII; write an international name in its xn-- form")
    if text == "*":
        raise ValueError(f"for all interfaces leave the host out, as in :{DEFAULT_PORT}")
    host = text.lower()
    labels = host.removesuffix(".").split(".")
    if len(host) > MAX_HOST_LENGTH or not all(map(_LABEL.fullmatch, labels)):
        raise ValueError(
            f"{quoted(text)} is not a host name; give one name of at most {MAX_HOST_LENGTH} "
            "characters, whose parts between dots are 1 to 63 letters, digits, '-' or '_'"
        )
    if host.isdigit():
        raise ValueError(f"a number is not a host; for a port write HOST:{host} or :{host}")
    if _NUMERIC_LABEL.fullmatch(labels[-1]):
        try:
            ipaddress.IPv4Address(host)
        except ValueError:
            raise ValueError(
                f"{quoted(text)} is not an IPv4 address; write four numbers from 0 to 255 "
                "without leading zeros, and a colon before the port"
            ) from None
    return host


def parse_port(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,5}", text) or int(text) > MAX_PORT:
        raise ValueError(f"the port must be a number from 0 to {MAX_PORT}, not {quoted(text)}")
    return int(text)


def _without_scheme(text: str) -> str:
    scheme, separator, rest = text.partition("://")
    if not separator:
        return text
    if scheme.lower() != "tcp":
        raise ValueError("the rendezvous speaks plain TCP; write HOST:PORT or tcp://HOST:PORT")
    return rest.removesuffix("/").strip()


def _split(text: str) -> tuple[str, str | None]:
    if not text:
        raise ValueError("it names no host and no port; write HOST:PORT")
    if re.search(r"[/?#@]", text):
        raise ValueError("an address has no user, path or query; write only HOST:PORT")
    if text.startswith("["):
        match = re.fullmatch(r"(\[[^\]]*\])\s*(?::(.*))?", text, re.DOTALL)
        if not match:
            raise ValueError(f"brackets go round the IPv6 address only, as in [::1]:{DEFAULT_PORT}")
        return match[1], match[2] and match[2].strip()
    if text.count(":") > 1:
        raise ValueError(_bracket_hint(text))
    host, colon, port = text.partition(":")
    return host.strip(), port.strip() if colon else None


def _bracket_hint(text: str) -> str:
    """Offer each reading, and pick none: `::1:8080` is a whole address, or one and a port."""
    host, _, port = text.rpartition(":")
    readings = []
    for candidate_host, candidate_port in (host, port), (text, str(DEFAULT_PORT)):
        try:
            readings.append(str(Address(_parse_ipv6(candidate_host), parse_port(candidate_port))))
        except ValueError:
            continue
    if readings:
        return f"an IPv6 address needs brackets; write {' or '.join(readings)}"
    return f"too many colons; write HOST:PORT, or IPv6 in brackets as in [::1]:{DEFAULT_PORT}"


def _parse_ipv6(text: str) -> str:
    try:
        address = ipaddress.IPv6Address(text)
    except ValueError:
        raise ValueError(
            f"{quoted(text)} is not an IPv6 address; host names and IPv4 take no brackets"
        ) from None
    if address.scope_id and not _INTERFACE.fullmatch(address.scope_id):
        raise ValueError("'%' must be followed by a network interface, as in [fe80::1%eth0]")
    return str(address)
