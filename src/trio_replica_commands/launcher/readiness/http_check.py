"""--probe URL: one HTTP request."""

import ssl
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, suppress
from urllib.parse import urlsplit

import h11
import trio

from trio_replica.launching import Address

from . import ReadinessOptions
from .checks import Check, CheckFailed, describe, root_cause

_QUOTED_BYTES = 300
_QUOTE_SECONDS = 0.5  # The status is known by then, so the body is not worth a long wait.

_NEEDS_A_TOKEN = "if it needs a token, give --probe-header 'Authorization: Bearer ${VARIABLE}'"
_ADVICE = {
    **dict.fromkeys([301, 302, 303, 307, 308], "a redirect is not followed, so give its target"),
    401: _NEEDS_A_TOKEN,
    403: _NEEDS_A_TOKEN,
    404: "check the URL's path, and any model's name in --probe-body",
    405: "a probe is a POST with --probe-body, and a GET without",
}
# OpenSSL's codes for a certificate that is good, but is for another host name or IP address.
_WRONG_NAME = (62, 64)


class HttpCheck(Check):
    def __init__(self, options: ReadinessOptions, url: str) -> None:
        super().__init__(url, public_name="--probe")  # A URL may hold a token.
        self._options = options
        parts = urlsplit(url)
        self._address = Address(parts.hostname or "", parts.port or (443 if options.tls else 80))
        headers = {"host": parts.netloc, "connection": "close"}
        if options.probe_body is not None:
            headers["content-type"] = "application/json"
            headers["content-length"] = str(len(options.probe_body))
        headers |= options.probe_header or {}
        # A certificate seldom names 127.0.0.1, so a Host header also says which name to expect.
        self._server_name = urlsplit(f"//{headers['host']}").hostname
        self._request = h11.Request(
            method="GET" if options.probe_body is None else "POST",
            target=(parts.path or "/") + (f"?{parts.query}" if parts.query else ""),
            headers=list(headers.items()),
        )

    async def run(self) -> None:
        async with self._connect(self._address) as tcp:
            stream: trio.abc.Stream = tcp
            if tls := self._options.tls:
                name = self._server_name
                stream = trio.SSLStream(tcp, tls, server_hostname=name, https_compatible=True)
            try:
                async with aclosing(self._exchange(stream)) as answer:
                    await self._judge(answer)
            except h11.ProtocolError as error:
                raise CheckFailed("bad HTTP", quote=self._quote(str(error))) from None
            except trio.BrokenResourceError as error:
                raise CheckFailed(_explain_break(root_cause(error))) from None

    async def _exchange(self, stream: trio.abc.Stream) -> AsyncGenerator[h11.Response | h11.Data]:
        """Send the request. Yield the response's head, and then each piece of its body."""
        http = h11.Connection(h11.CLIENT)
        parts = self._request, h11.Data(self._options.probe_body or b""), h11.EndOfMessage()
        await stream.send_all(b"".join(http.send(part) or b"" for part in parts))
        while not isinstance(event := http.next_event(), h11.EndOfMessage):
            if isinstance(event, h11.Response | h11.Data):
                yield event
            elif event is h11.PAUSED:
                raise CheckFailed("the server switched protocols")
            elif event is h11.NEED_DATA:
                data = await stream.receive_some()
                if not data and http.their_state is h11.SEND_RESPONSE:
                    advice = "" if self._options.tls else "; if it speaks TLS, use https://"
                    raise CheckFailed(f"the connection closed without an answer{advice}")
                http.receive_data(bytes(data))

    async def _judge(self, answer: AsyncIterator[h11.Response | h11.Data]) -> None:
        head = await anext(answer)
        assert isinstance(head, h11.Response)
        if not 200 <= (status := head.status_code) < 300:
            advice = f"; {_ADVICE[status]}" if status in _ADVICE else ""
            quote = self._quote(await _beginning(answer))
            raise CheckFailed(f"status {status}", quote=quote, advice=advice)
        if self._options.probe_body is not None:
            # An engine that streams says 200 before it has done any work.
            async for _ in answer:
                pass

    def _quote(self, theirs: str) -> str:
        """A server may repeat a token in any form, so with one we repeat nothing that it says."""
        if not theirs.strip():
            return ""
        if set(self._options.probe_header or ()) - {"host", "content-type"}:
            return " (its text is not shown, since it might repeat a --probe-header)"
        return f" ({' '.join(theirs.split())[:_QUOTED_BYTES]})"


async def _beginning(body: AsyncIterator[h11.Response | h11.Data]) -> str:
    data = b""
    broken = h11.ProtocolError, trio.BrokenResourceError
    with trio.move_on_after(_QUOTE_SECONDS), suppress(*broken):
        while len(data) < _QUOTED_BYTES and isinstance(piece := await anext(body, None), h11.Data):
            data += piece.data
    return data[:_QUOTED_BYTES].decode(errors="replace")


def _explain_break(error: BaseException) -> str:
    if isinstance(error, ssl.SSLCertVerificationError):
        problem = f"its certificate is not trusted ({error.verify_message.removesuffix('.')})"
        if error.verify_code in _WRONG_NAME:
            return f"{problem}; give the name in the certificate as --probe-header 'Host: NAME'"
        return f"{problem}; if its authority is a private one, give --probe-ca FILE"
    if isinstance(error, ssl.SSLError):
        return f"TLS failed ({error.reason or error}); if it speaks plain HTTP, use http://"
    return describe(error)
