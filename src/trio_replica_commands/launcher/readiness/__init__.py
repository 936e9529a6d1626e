"""Whether the replica is ready, and if it is not, why.

This file has the options. A header may hold a token, so no message here repeats any part of one.

One of the `checks`, or the `http_check`, asks an engine once. A `probe` repeats a check, and asks
`owners` whose process holds the port. Through the `tally`, every node learns how the others stand.
"""

import os
import re
import ssl
from dataclasses import dataclass
from functools import cached_property
from urllib.parse import urlsplit

import msgspec

from trio_replica.launching import Address

from ...options import existing_file, flag, one_of, seconds, switch, whole_number
from ...plumbing import quoted
from ...security import loading_pem
from ..placement import PLACEHOLDER, parse_worker_port

_MOST_BYTES = 1024 * 1024
_MOST_HEADER_BYTES = 32 * 1024
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_VARIABLE = re.compile(r"\$\{\w+\}|(?<!\S)\$[A-Za-z_]\w*(?!\S)", re.ASCII)
_EXAMPLE = "as in --probe-header 'Authorization: Bearer ${API_KEY}', with the quotes"


def _parse_url(text: str) -> str:
    url = text.strip()
    try:
        parts = urlsplit(PLACEHOLDER.sub("1", url))
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if usable and "@" in parts.netloc:
        raise ValueError("it takes no user or password, since it is logged; use --probe-header")
    if not (usable and url.isascii() and url.isprintable() and " " not in url):
        raise ValueError(f"give a URL such as http://localhost:8000/health, not {quoted(url)}")
    return url


def _parse_body(text: str) -> bytes:
    body = _text_or_file(text).strip().encode(errors="surrogateescape")
    try:
        msgspec.json.decode(body)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise ValueError(
            f"it is not JSON ({error}). In a shell, put it in single quotes, as in "
            """'{"prompt": "Hi", "max_tokens": 1}', or give @FILE"""
        ) from None
    return body


def _parse_headers(texts: list[str]) -> dict[str, str]:
    """The names are put in lower case."""
    lines = "\n".join(map(_text_or_file, texts))
    if len(lines) > _MOST_HEADER_BYTES:
        raise ValueError(f"the headers are over {_MOST_HEADER_BYTES} bytes, which servers refuse")
    headers: dict[str, str] = {}
    for line in filter(str.strip, lines.splitlines()):
        name, value = _parse_header(line)
        if headers.setdefault(name, value) != value:
            raise ValueError("one header has two values; keep one")
    return headers


def _parse_header(line: str) -> tuple[str, str]:
    name, _, text = (part.strip() for part in line.partition(":"))
    if not (_HEADER_NAME.fullmatch(name) and text):
        raise ValueError(f"give a name, a colon and a value, {_EXAMPLE}")
    name, value = name.lower(), _VARIABLE.sub(_read_variable, text)
    if name in ("content-length", "transfer-encoding"):
        raise ValueError(f"it cannot set {name}, which follows from --probe-body")
    if not (value.isascii() and value.isprintable()):
        raise ValueError("a value must be printable ASCII, on one line")
    if name == "authorization" and value.lower() in ("bearer", "basic"):
        raise ValueError(f"there is no token after {value}; is a variable unset?")
    if name == "host" and not _is_a_host(value):
        raise ValueError("'Host: NAME' takes a host's name, with no scheme or path")
    return name, value


def _is_a_host(text: str) -> bool:
    try:
        return "/" not in text and bool(Address.parse(text).host)
    except ValueError:
        return False


def _read_variable(match: re.Match[str]) -> str:
    # A Kubernetes Secret that was made with `echo` ends in a newline.
    value = os.environ.get(match[0].strip("${}"), "").strip()
    if not value:
        raise ValueError(f"it uses {match[0]}, but that variable is unset or empty")
    return value


def _text_or_file(text: str) -> str:
    """As in curl, @FILE stands for what the file holds."""
    if not text.startswith("@"):
        return text
    try:
        with open(os.path.expanduser(text[1:]), encoding="utf-8-sig") as file:
            contents = file.read(_MOST_BYTES + 1)
    except OSError as error:
        raise ValueError(f"cannot read the file after @ ({error.strerror})") from None
    except UnicodeError:
        raise ValueError("the file after @ is not UTF-8; save it as that") from None
    if not contents.strip() or len(contents) > _MOST_BYTES:
        raise ValueError("the file after @ is empty, or is over 1 MiB")
    return contents


@dataclass(frozen=True, kw_only=True, repr=False)
class ReadinessOptions:
    probe: str | None = flag(
        None,
        _parse_url,
        "URL",
        "Ask this URL. A 2xx means ready, and later failures end the replica.",
    )
    probe_body: bytes | None = flag(
        None,
        _parse_body,
        "JSON|@FILE",
        "POST this to the URL, to make it do work. It passes once the whole answer has come. A "
        "FILE is read once, and holds up to 1 MiB of UTF-8.",
    )
    probe_header: dict[str, str] | None = flag(
        None,
        _parse_headers,
        "'NAME: VALUE'|@FILE",
        "Sent with the probe, and never logged. It may be repeated, and a FILE has one on each "
        "line. ${NAME} in it, or a word that is $NAME, is read from the environment. With any "
        "header but Host and Content-Type, only an answer's status is logged.",
        repeated=True,
    )
    probe_ca: str | None = flag(
        None,
        existing_file,
        "FILE",
        "For an https:// URL, trust these PEM certificates in place of the system's: an "
        "authority's, or the engine's own.",
    )
    probe_command: str | None = flag(
        None,
        str,
        "COMMAND",
        "/bin/sh runs this in place of a URL, with the children's variables. Exit code 0 passes. "
        "The log has its last line of output, but never its text.",
    )
    probe_any_server: bool = switch(
        "Believe a pass even from a server that was there before our child."
    )
    probe_on: str = flag(
        "leader", one_of("leader", "all"), "leader|all", "Which nodes probe. [default: leader]"
    )
    probe_interval: float = flag(
        5, seconds, "SECONDS", "Time between probes. Until the first pass, it is a second at most."
    )
    probe_timeout: float = flag(
        5, seconds, "SECONDS", "Time for one answer. A slower command is killed."
    )
    probe_failures: int = flag(3, whole_number(1), "N", "Failures in a row that end the replica.")
    worker_port: str | None = flag(
        None,
        parse_worker_port,
        "PORT",
        "Workers start first. The leader's child starts once this port accepts on them all. Each "
        "has --startup-timeout to listen at {node_addr}, and the leader then has 30 s to reach it. "
        "PORT may hold {node_rank}, {nnodes}, {master_port} and ${local_rank}.",
    )

    def __post_init__(self) -> None:
        if self.probe and self.probe_command:
            raise ValueError("--probe-command takes the place of --probe URL; give one of them")
        if not self.probe and (self.probe_body or self.probe_header or self.probe_ca):
            raise ValueError("--probe-body, --probe-header and --probe-ca need --probe URL")
        if self.tls is None and self.probe_ca:
            raise ValueError("--probe-ca is for an https:// URL, but --probe has http://")

    @property
    def any_probe(self) -> str:
        """The URL or the command. It may hold placeholders."""
        return self.probe or self.probe_command or ""

    @property
    def has_checks(self) -> bool:
        """Whether readiness takes more than starting the children."""
        return bool(self.any_probe or self.worker_port)

    @cached_property
    def tls(self) -> ssl.SSLContext | None:
        if not (self.probe or "").lower().startswith("https:"):
            return None
        with loading_pem(f"--probe-ca {self.probe_ca!a}", "certificates"):
            context = ssl.create_default_context(cafile=self.probe_ca)
        # So that the file may hold the engine's own certificate, or an intermediate authority's.
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
        return context
