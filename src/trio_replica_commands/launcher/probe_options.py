"""The --probe options of `run`, and what they come to.

A header may hold a token, so no message here repeats any part of one.
"""

import math
import os
import re
import ssl
from urllib.parse import urlsplit

import msgspec

from trio_replica._util.address import parse_address
from trio_replica_commands.click_options import loading_pem

from .job import HttpProbe, ProbeTiming
from .placement import PLACEHOLDER
from .run_options import RunOptions

_MOST_BYTES = 1024 * 1024
_HEADER = re.compile(r"([\w!#$%&'*+.^`|~-]+)\s*:\s*(.*?)\s*", re.ASCII | re.DOTALL)
_VARIABLE = re.compile(r"\$\{\w+\}|(?<!\S)\$[A-Za-z_]\w*(?!\S)", re.ASCII)
_EXAMPLE = "as in --probe-header 'Authorization: Bearer ${API_KEY}', with the quotes"


def build_probe(given: RunOptions) -> HttpProbe | str | None:
    if given.probe is not None and given.probe_command is not None:
        raise ValueError("--probe-command takes the place of --probe URL; give one of them")
    if given.probe is None:
        if given.probe_body or any(map(str.strip, given.probe_header)) or given.probe_ca:
            raise ValueError("--probe-body, --probe-header and --probe-ca need --probe URL")
        return given.probe_command
    url = _check_url(given.probe.strip())
    is_secure = url.lower().startswith("https:")
    if given.probe_ca and not is_secure:
        raise ValueError("--probe-ca is for an https:// URL, but --probe has http://")
    return HttpProbe(
        url=url,
        body=_parse_body(given.probe_body) if given.probe_body else None,
        headers=_parse_headers(given.probe_header),
        tls=_trust(given.probe_ca) if is_secure else None,
    )


def build_timing(given: RunOptions) -> ProbeTiming:
    waits = given.probe, given.probe_command, given.worker_port, given.hang_timeout
    if math.isfinite(given.startup_timeout) and not any(waits):
        raise ValueError(
            "--startup-timeout limits the wait for --probe URL, --probe-command, --worker-port, "
            "or the first progress under --hang-timeout; add one of those too"
        )
    return ProbeTiming(
        interval=given.probe_interval,
        timeout=given.probe_timeout,
        failures=given.probe_failures,
        startup_timeout=given.startup_timeout,
    )


def _check_url(url: str) -> str:
    try:
        parts = urlsplit(PLACEHOLDER.sub("1", url))
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if usable and "@" in parts.netloc:
        raise ValueError(
            "--probe takes no user or password, since its URL is logged; use --probe-header"
        )
    if not (usable and url.isascii() and url.isprintable() and " " not in url):
        raise ValueError(f"--probe takes a URL such as http://localhost:8000/health, not {url!a}")
    return url


def _parse_body(text: str) -> bytes:
    body = _text_or_file("--probe-body", text).strip().encode(errors="surrogateescape")
    try:
        msgspec.json.decode(body)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise ValueError(
            f"--probe-body is not JSON ({error}). In a shell, put it in single quotes, as in "
            """'{"prompt": "Hi", "max_tokens": 1}', or give @FILE"""
        ) from None
    return body


def _parse_headers(texts: tuple[str, ...]) -> dict[str, str]:
    headers: dict[str, str] = {}
    for text in texts:
        for line in filter(str.strip, _text_or_file("--probe-header", text).splitlines()):
            name, value = _parse_header(line.strip())
            if headers.setdefault(name, value) != value:
                raise ValueError("--probe-header gives one header two values; keep one")
    return headers


def _parse_header(line: str) -> tuple[str, str]:
    if not (match := _HEADER.fullmatch(line)) or not match[2]:
        raise ValueError(f"--probe-header takes a name, a colon and a value, {_EXAMPLE}")
    name, value = match[1].lower(), _VARIABLE.sub(_read_variable, match[2])
    if name in ("content-length", "transfer-encoding"):
        raise ValueError(f"--probe-header cannot set {name}, which follows from --probe-body")
    if not (value.isascii() and value.isprintable()):
        raise ValueError("a --probe-header's value must be printable ASCII, on one line")
    if name == "authorization" and value.lower() in ("bearer", "basic"):
        raise ValueError(f"--probe-header has no token after {value}; is a variable unset?")
    if name == "host" and not _is_a_host(value):
        raise ValueError("--probe-header 'Host: NAME' takes a host's name, with no scheme or path")
    return name, value


def _is_a_host(text: str) -> bool:
    try:
        return "/" not in text and bool(parse_address(text).host)
    except ValueError:
        return False


def _read_variable(match: re.Match[str]) -> str:
    # A Kubernetes Secret that was made with `echo` ends in a newline.
    if value := os.environ.get(match[0].strip("${}"), "").strip():
        return value
    raise ValueError(f"--probe-header uses {match[0]}, but that variable is unset or empty")


def _text_or_file(flag: str, text: str) -> str:
    """As in curl, @FILE stands for what the file holds."""
    if not text.startswith("@"):
        return text
    try:
        with open(os.path.expanduser(text[1:]), encoding="utf-8-sig") as file:
            contents = file.read(_MOST_BYTES + 1)
    except OSError as error:
        raise ValueError(f"{flag}: cannot read the file after @ ({error.strerror})") from None
    except UnicodeError:
        raise ValueError(f"{flag}: the file after @ is not UTF-8; save it as that") from None
    if not contents.strip() or len(contents) > _MOST_BYTES:
        raise ValueError(f"{flag}: the file after @ is empty, or is over 1 MiB")
    return contents


def _trust(authority: str | None) -> ssl.SSLContext:
    with loading_pem(f"--probe-ca {authority!a}", "certificates"):
        context = ssl.create_default_context(cafile=authority)
    # So that the file may hold the engine's own certificate, or an intermediate authority's.
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    return context
