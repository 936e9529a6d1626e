"""The options of `open_replica`, and their checks, which come before anything is opened."""

import ipaddress
import ssl
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, TypedDict

import msgspec

from .._events import Event
from .._net.seam import Network
from .._net.tcp import current_network, network_towards
from .._util.address import Address, parse_address
from .._util.callbacks import check_callback
from .._util.seconds import check_seconds
from .._util.text import clip
from .._wire import limits
from .._wire.messages import FEATURES, NO_RANK, VERSION, Join, Previous
from .._wire.values import TooLarge, json_copy
from .rendezvous import DEFAULT_TIMEOUT, Rendezvous, resolve
from .secret import (
    NONE_VARIABLE,
    VARIABLE,
    SecretArgument,
    advice_after_refusal,
    chosen_secret,
    own_file,
    read_own_file,
)

TlsContexts = ssl.SSLContext | tuple[ssl.SSLContext, ssl.SSLContext]

_TICKET_BYTES = 8
_DEFAULT_SILENCE_TIMEOUT = 10.0
_LONGEST_DEFAULT_SEAT_TIMEOUT = 60.0


class ReplicaOptions(TypedDict, total=False):
    """The keyword arguments of `open_replica`, as a type. They are explained there.

    Use it to pass them on, so that a type checker still finds a misspelt one::

        async def launch(addr: str, **options: Unpack[ReplicaOptions]) -> None:
            async with open_replica(addr, **options) as replica:
                ...

    `previous` is not among them, since each interface has its own `Replica`.
    """

    rank: int | Literal["auto"] | None
    nnodes: int | None
    timeout: float | None
    silence_timeout: float
    name: str | None
    attempt: int
    restarts: int | None
    config: Mapping[str, Any] | None
    secret: str | bytes | Literal[False] | None
    tls: TlsContexts | None
    bind: str | None
    on_event: Callable[[Event], object] | None
    preferred_rank: int | None
    seat_timeout: float | None
    restart_timeout: float | None


@dataclass(frozen=True)
class Credentials:
    secret: bytes | None = field(repr=False)
    server_tls: ssl.SSLContext | None
    client_tls: ssl.SSLContext | None
    checks_diallers: bool  # Whether whoever dials us must prove who it is.
    secret_advice: str  # For a refusal because of the secret.


@dataclass(frozen=True)
class Settings:
    rendezvous: Rendezvous
    leader: Address
    me: Join  # What this process claims. The rank that it has got is in `Member.me`.
    credentials: Credentials
    bind: Address
    on_event: Callable[[Event], object] | None
    network: Network
    seat_timeout: float
    restart_timeout: float  # How long a spare dials for the next assembly.
    may_lead: bool  # Whether a process without a rank tries to bind the leader's port.

    def as_leader(self) -> "Settings":
        """For a process without a rank that has bound the port. It gets no second turn."""
        return replace(self, me=msgspec.structs.replace(self.me, rank=0), may_lead=False)

    def as_worker(self) -> "Settings":
        return replace(self, me=msgspec.structs.replace(self.me, rank=NO_RANK))


def check_options(
    addr: str | None,
    previous: Previous | None,
    options: ReplicaOptions,
    *,
    gave_notice: bool = False,
) -> Settings:
    """`gave_notice` is whether this process did so in the assembly that `previous` describes."""
    if unknown := options.keys() - ReplicaOptions.__optional_keys__:
        known = ", ".join(ReplicaOptions.__annotations__)
        raise TypeError(f"there is no option {min(unknown)!r}. The options are {known}")
    rank, name, bind = options.get("rank"), options.get("name"), options.get("bind")
    for what, text in ("name", name), ("bind", bind):
        if not isinstance(text, str | None):
            raise TypeError(f"{what} must be a string, not {text!r}")
    network = current_network()
    nnodes, timeout = options.get("nnodes"), options.get("timeout", DEFAULT_TIMEOUT)
    rendezvous, name = resolve(
        network.environ, addr=addr, rank=rank, nnodes=nnodes, timeout=timeout, name=name
    )
    if clip(name, limits.MAX_NAME_CHARS) != name:
        raise ValueError(f"name must be valid text of at most {limits.MAX_NAME_CHARS} characters")
    attempt, restarts = options.get("attempt", 0), options.get("restarts")
    if not isinstance(attempt, int) or not 0 <= attempt < 2**53:
        raise ValueError(f"attempt counts from 0, so it cannot be {attempt!r}")
    if restarts is not None and not (isinstance(restarts, int) and 0 <= restarts <= attempt):
        raise ValueError(
            f"restarts must be from 0 to attempt, which is {attempt}, not {restarts!r}"
        )
    silence_timeout = options.get("silence_timeout", _DEFAULT_SILENCE_TIMEOUT)
    automatic = rendezvous.rank == "auto"
    me = Join(
        VERSION,
        NO_RANK if rendezvous.rank == "auto" else rendezvous.rank,
        rendezvous.nnodes,
        clip(network.hostname, 255),
        network.pid,
        float(min(check_seconds("silence_timeout", silence_timeout), limits.MAX_SECONDS)),
        name,
        int(attempt),
        _check_config(options.get("config")),
        FEATURES,
        ticket=network.random_hex(_TICKET_BYTES) if automatic else "",
        prefers=_check_preferred_rank(options.get("preferred_rank"), rendezvous),
        previous=previous,
        restarts=None if restarts is None else int(restarts),
        last_in_line=automatic and gave_notice,
    )
    # A single node that asked for any rank opens nothing, so a client's context is no mistake.
    must_lead = rendezvous.is_leader and rank != "auto"
    server_tls, client_tls = _check_tls(options.get("tls"), must_lead)
    can_listen = client_tls is None or server_tls is not None
    is_new_or_led = previous is None or previous.rank == 0
    may_lead = automatic and can_listen and is_new_or_led and not me.last_in_line
    secret = options.get("secret")
    seat_timeout, restart_timeout = options.get("seat_timeout"), options.get("restart_timeout")
    if seat_timeout is None:
        seat_timeout = min(rendezvous.timeout / 2, _LONGEST_DEFAULT_SEAT_TIMEOUT)
    if restart_timeout is None:
        restart_timeout = rendezvous.timeout
    check_seconds("seat_timeout", seat_timeout, may_be_zero=True, may_be_infinite=True)
    check_seconds("restart_timeout", restart_timeout, may_be_infinite=True)
    on_event = check_callback("on_event", options.get("on_event"))
    leader = parse_address(rendezvous.addr) if rendezvous.addr else Address("", 0)
    return Settings(
        rendezvous,
        leader,
        me,
        _rank_credentials(rendezvous, secret, server_tls, client_tls, may_lead=may_lead),
        _bind_address(leader, bind) if rendezvous.multi else Address("", 0),
        on_event,
        network,
        seat_timeout,
        restart_timeout,
        may_lead,
    )


def _check_preferred_rank(preferred: int | None, rendezvous: Rendezvous) -> int | None:
    if preferred is None:
        return None
    if isinstance(preferred, bool) or not isinstance(preferred, int) or preferred < 0:
        raise ValueError(f"preferred_rank must be a whole number from 0, not {preferred!r}")
    if rendezvous.rank != "auto" and rendezvous.multi:
        raise ValueError(f'preferred_rank goes with rank="auto", but rank is {rendezvous.rank}')
    return int(preferred) if preferred < rendezvous.nnodes else None


def _rank_credentials(
    rendezvous: Rendezvous,
    argument: SecretArgument,
    server_tls: ssl.SSLContext | None,
    client_tls: ssl.SSLContext | None,
    *,
    may_lead: bool,
) -> Credentials:
    secret, file = chosen_secret(argument, current_network().environ), None
    # With `post_handshake_auth`, TLS 1.3 asks for no certificate in the handshake.
    checks_diallers = (
        server_tls is not None
        and server_tls.verify_mode == ssl.CERT_REQUIRED
        and not server_tls.post_handshake_auth
    )
    if secret is None and rendezvous.multi:
        if server_tls is None and client_tls is None:
            file = _own_file_towards(rendezvous.host)
            secret = read_own_file(file, make=True) if file else None
            checks_diallers = True  # In a simulation too, where all nodes are the user's own.
        elif (rendezvous.is_leader or may_lead) and not checks_diallers:
            raise ValueError(
                "with TLS and no client certificates, anyone who reaches the leader could join. "
                f"Demand those certificates, or give every node a secret in {VARIABLE}. To let "
                f"anyone join, set {NONE_VARIABLE}=1"
            )
    advice = advice_after_refusal(file, secret or None)
    return Credentials(
        secret or None, server_tls, client_tls, checks_diallers or bool(secret), advice
    )


def observer_credentials(
    leader: Address, argument: SecretArgument, tls: TlsContexts | None
) -> Credentials:
    """An observer makes no file, since a new secret could not be the leader's."""
    _, client_tls = _check_tls(tls, is_leader=False)
    secret, file = chosen_secret(argument, current_network().environ), None
    if secret is None and client_tls is None:
        file = _own_file_towards(leader.host)
        secret = read_own_file(file, make=False) if file else None
    advice = advice_after_refusal(file, secret or None)
    return Credentials(secret or None, None, client_tls, False, advice)


def _own_file_towards(leader_host: str) -> Path | None:
    network = network_towards(leader_host)
    return own_file(network.environ) if network.has_files else None


def _check_tls(
    tls: TlsContexts | None, is_leader: bool
) -> tuple[ssl.SSLContext | None, ssl.SSLContext | None]:
    """Return the server's context and the client's."""
    match tls:
        case None:
            return None, None
        case ssl.SSLContext():
            server, client = (tls, None) if is_leader else (None, tls)
        case (ssl.SSLContext(), ssl.SSLContext()):
            server, client = tls
        case _:
            raise TypeError(
                "tls must be an ssl.SSLContext, or a pair of them as (server, client), "
                f"not {type(tls).__name__}"
            )
    if (server and server.protocol == ssl.PROTOCOL_TLS_CLIENT) or (
        client and client.protocol == ssl.PROTOCOL_TLS_SERVER
    ):
        raise ValueError(
            "tls is a context for the wrong side: the leader needs a server's "
            "(ssl.Purpose.CLIENT_AUTH), and the others a client's (ssl.Purpose.SERVER_AUTH). "
            'With rank="auto", give both, as (server, client)'
        )
    return server, client


def _check_config(config: Mapping[str, Any] | None) -> dict[str, Any]:
    if config is None:
        return {}
    if not isinstance(config, Mapping):
        raise TypeError(f"config must be a mapping, not {type(config).__name__}")
    try:
        copy: dict[str, Any] = json_copy(config, limits.MAX_CONFIG_BYTES)
    except TooLarge:
        raise ValueError(
            f"config is over {limits.MAX_CONFIG_BYTES} bytes; put in a hash of the large parts"
        ) from None
    except TypeError as error:
        raise TypeError(f"in config: {error}") from None
    except ValueError as error:
        raise ValueError(f"in config: {error}") from None
    return copy


def _bind_address(leader: Address, bind: str | None) -> Address:
    if bind is None or not bind.strip():
        return leader
    try:
        return parse_address(bind, default_port=leader.port)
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
