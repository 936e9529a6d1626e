"""Checking the arguments of `open_replica`, before anything is opened."""

import ipaddress
import math
import os
import ssl
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from .._events import Event
from .._net.seam import Network
from .._net.tcp import current_network
from .._protocol import limits
from .._protocol.messages import FEATURES, VERSION, Join
from .._protocol.values import json_copy, json_size
from .._util.address import Address, parse_address
from .._util.callbacks import check_callback
from .._util.text import clip
from .rendezvous import Rendezvous, resolve


@dataclass(frozen=True)
class Credentials:
    secret: bytes | None = field(repr=False)
    tls: ssl.SSLContext | None


@dataclass(frozen=True)
class Settings:
    rendezvous: Rendezvous
    me: Join
    credentials: Credentials
    bind: Address
    on_event: Callable[[Event], object] | None
    network: Network

    @property
    def leader(self) -> Address:
        return Address(self.rendezvous.host, self.rendezvous.port)


def check_settings(
    addr: str | None,
    rank: int | None,
    nnodes: int | None,
    timeout: float | None,
    silence_timeout: float,
    name: str | None,
    attempt: int,
    config: Mapping[str, Any] | None,
    secret: str | bytes | None,
    tls: ssl.SSLContext | None,
    bind: str | None,
    on_event: Callable[[Event], object] | None,
) -> Settings:
    for what, text in ("name", name), ("bind", bind):
        if not isinstance(text, str | None):
            raise TypeError(f"{what} must be a string, not {text!r}")
    network = current_network()
    rendezvous, name = resolve(
        network.environ, addr=addr, rank=rank, nnodes=nnodes, timeout=timeout, name=name
    )
    if clip(name, limits.MAX_NAME_CHARS) != name:
        raise ValueError(f"name must be valid text of at most {limits.MAX_NAME_CHARS} characters")
    if not isinstance(attempt, int) or not 0 <= attempt < 2**53:
        raise ValueError(f"attempt counts restarts from 0, so it cannot be {attempt!r}")
    check_callback("on_event", on_event)
    me = Join(
        VERSION,
        rendezvous.rank,
        rendezvous.nnodes,
        clip(network.hostname, 255),
        network.pid,
        check_seconds("silence_timeout", silence_timeout),
        name,
        int(attempt),
        _check_config(config),
        FEATURES,
    )
    credentials = check_credentials(network, secret, tls, is_leader=rendezvous.is_leader)
    return Settings(rendezvous, me, credentials, _bind_address(rendezvous, bind), on_event, network)


def check_seconds(what: str, seconds: float) -> float:
    if not isinstance(seconds, int | float):
        raise TypeError(f"{what} must be a number of seconds, not {seconds!r}")
    if not 0 < seconds < math.inf:
        raise ValueError(
            f"{what} must be above zero and finite, so that a hang is noticed; got {seconds!r}"
        )
    return min(float(seconds), limits.MAX_SECONDS)


def check_credentials(
    network: Network, secret: str | bytes | None, tls: ssl.SSLContext | None, *, is_leader: bool
) -> Credentials:
    if secret is None:
        secret = network.environ.get("TRIO_REPLICA_SECRET") or None
    if not isinstance(secret, str | bytes | None):
        raise TypeError(f"secret must be str or bytes, not {type(secret).__name__}")
    if secret is not None and not secret:
        raise ValueError("the secret is empty; give one, or None to go without")
    if tls is not None:
        if not isinstance(tls, ssl.SSLContext):
            raise TypeError(f"tls must be an ssl.SSLContext, not {type(tls).__name__}")
        if tls.protocol == (ssl.PROTOCOL_TLS_CLIENT if is_leader else ssl.PROTOCOL_TLS_SERVER):
            raise ValueError(
                "tls is a context for the wrong side: the leader needs a server's "
                "(ssl.Purpose.CLIENT_AUTH), and the others a client's (ssl.Purpose.SERVER_AUTH)"
            )
    return Credentials(None if secret is None else os.fsencode(secret), tls)


def _check_config(config: Mapping[str, Any] | None) -> dict[str, Any]:
    if not isinstance(config, Mapping | None):
        raise TypeError(f"config must be a mapping, not {type(config).__name__}")
    try:
        copy: dict[str, Any] = json_copy(config or {})
        size = json_size(copy)
    except TypeError as error:
        raise TypeError(f"in config: {error}") from None
    except ValueError as error:
        raise ValueError(f"in config: {error}") from None
    if size > limits.MAX_CONFIG_BYTES:
        raise ValueError(
            f"config is over {limits.MAX_CONFIG_BYTES} bytes; put in a hash of the large parts"
        )
    return copy


def _bind_address(rendezvous: Rendezvous, bind: str | None) -> Address:
    if not rendezvous.multi:
        return Address("", 0)
    if bind is None or not bind.strip():
        return Address(rendezvous.host, rendezvous.port)
    try:
        return parse_address(bind, default_port=rendezvous.port)
    except ValueError as error:
        raise ValueError(f"in bind: {error}") from None


def interface_for(host: str) -> str:
    """The IP address to bind for `host`, or `""` for all interfaces.

    A name is never looked up: on its own machine it may give 127.0.1.1, a service's address,
    or nothing at all.
    """
    if host == "localhost":
        return "127.0.0.1"
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return ""
    return host
