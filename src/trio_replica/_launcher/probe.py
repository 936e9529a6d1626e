"""Notice an engine that is alive but no longer answers."""

import logging
import ssl
from collections.abc import Callable
from functools import cache
from urllib.parse import urlsplit

import h11
import trio

from trio_replica._util.groups import leaves
from trio_replica._util.logs import log

from .job import ProbeSettings

logger = logging.getLogger("trio_replica.run")

_FIRST_PAUSE, _LONGEST_STARTUP_PAUSE = 0.05, 1


async def watch(probe: ProbeSettings, url: str, set_healthy: Callable[[bool], None]) -> str:
    """Poll `url` for as long as it is healthy enough, then return what was wrong."""
    problem: str | None = "no answer yet"
    with trio.move_on_after(probe.startup_timeout):
        pause = _FIRST_PAUSE
        while problem := await check(url, probe.timeout):
            await trio.sleep(min(pause, probe.interval))
            pause = min(2 * pause, _LONGEST_STARTUP_PAUSE)
    if problem:
        return f"{url} was not ready within --startup-timeout {probe.startup_timeout:g}: {problem}"

    failures = 0
    while failures < probe.failures:
        set_healthy(failures == 0)
        await trio.sleep(probe.interval)
        problem = await check(url, probe.timeout)
        failures = failures + 1 if problem else 0
        if problem:
            text = f"probe {failures} of {probe.failures} failed: {url}: {problem}"
            log(logger, logging.WARNING, text)
    return f"{failures} probes of {url} failed in a row; the last: {problem}"


async def check(url: str, timeout: float) -> str | None:
    """Return what is wrong, or `None` for a 2xx."""
    with trio.move_on_after(timeout):
        try:
            status = await _get_status(url)
        except h11.ProtocolError as error:
            return f"bad HTTP: {error}"
        except (OSError, ValueError, trio.BrokenResourceError) as error:
            return _root_cause(error)
        return None if 200 <= status < 300 else f"status {status}"
    return f"no answer within {timeout:g} s"


async def _get_status(url: str) -> int:
    parts = urlsplit(url)
    host, secure = parts.hostname or "", parts.scheme == "https"
    target = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
    http = h11.Connection(h11.CLIENT)
    headers = [("host", parts.netloc), ("connection", "close")]
    request = http.send(h11.Request(method="GET", target=target, headers=headers))
    async with await trio.open_tcp_stream(host, parts.port or (443 if secure else 80)) as tcp:
        stream: trio.abc.Stream = tcp
        if secure:
            stream = trio.SSLStream(tcp, _tls(), server_hostname=host, https_compatible=True)
        await stream.send_all(request + (http.send(h11.EndOfMessage()) or b""))
        while not isinstance(event := http.next_event(), h11.Response):
            if event is h11.PAUSED:
                raise ValueError("the server switched protocols")
            if event is h11.NEED_DATA:
                if not (data := await stream.receive_some()):
                    raise ValueError("the connection closed without an answer")
                http.receive_data(bytes(data))
        return event.status_code


@cache
def _tls() -> ssl.SSLContext:
    return ssl.create_default_context()


def _root_cause(error: BaseException) -> str:
    # A failed dial's cause is a group, with an error for each address that was tried.
    while error.__cause__:
        error = leaves(error.__cause__)[-1]
    return str(error) or type(error).__name__
