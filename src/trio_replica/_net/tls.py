"""TLS as a pure filter on bytes, so that it shares the transport's way of sending and closing."""

import ssl

from .._events import RefusalReason
from .._wire.losses import ProtocolError, Refusal


class Tls:
    def __init__(self, context: ssl.SSLContext, leader_host: str | None) -> None:
        """The dialling side names the host that it expects; the leader passes `None`."""
        self._incoming = ssl.MemoryBIO()
        self._outgoing = ssl.MemoryBIO()
        self._ssl = context.wrap_bio(
            self._incoming,
            self._outgoing,
            server_side=leader_host is None,
            server_hostname=leader_host,
        )
        self._unsent = b""
        self._broken = False

    def encrypt(self, data: bytes = b"") -> bytes:
        """Return what is due on the wire. `data` waits here until the TLS handshake is done."""
        self._unsent += data
        if self._unsent and not self._broken:
            try:
                self._unsent = self._unsent[self._ssl.write(self._unsent) :]
            except ssl.SSLWantReadError:
                pass
            except ssl.SSLError:
                self._broken = True  # The next read says why.
        return self._outgoing.read()

    def decrypt(self, data: bytes) -> bytes:
        self._incoming.write(data)
        chunks = []
        try:
            while chunk := self._ssl.read(64 * 1024):
                chunks.append(chunk)
        except (ssl.SSLWantReadError, ssl.SSLZeroReturnError):
            pass
        except ssl.SSLError as error:
            self._broken = True
            raise self._explain(error) from None
        return b"".join(chunks)

    def _explain(self, error: ssl.SSLError) -> Exception:
        peer = "worker" if self._ssl.server_side else "leader"
        reason = (error.reason or "unknown error").lower().replace("_", " ")
        if isinstance(error, ssl.SSLCertVerificationError):
            detail = f"the {peer}'s TLS certificate was rejected: {error.verify_message}"
        elif "alert" in reason:
            detail = f"the {peer} rejected the TLS handshake: {reason.partition('alert ')[2]}"
        elif any(word in reason for word in ("certificate", "cipher", "unsupported protocol")):
            detail = f"the TLS handshake with the {peer} failed: {reason}"
        else:
            return ProtocolError(f"bytes that are not TLS ({reason})")
        return Refusal(RefusalReason.TLS, detail.rstrip("."))
