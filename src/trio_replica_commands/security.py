"""The options for the secret and for TLS, which every command that meets a leader takes."""

import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal, NoReturn

from trio_replica.launching import choose_secret

from .options import UsageError, existing_file, flag, switch


def _read_secret_file(path: str) -> bytes | Literal[False] | None:
    try:
        return choose_secret(Path(path))
    except OSError as error:
        problem = f"cannot read the file ({error.strerror})"
    except ValueError as error:
        problem = str(error)
    # The path is not repeated, in case the secret itself was typed in its place.
    raise ValueError(f"{problem}; make one with `openssl rand -hex 32 > FILE`")


@dataclass(frozen=True, kw_only=True, repr=False)
class SecurityOptions:
    secret_file: bytes | None = flag(
        None,
        _read_secret_file,
        "FILE",
        "A secret that every rank must know, in place of $TRIO_REPLICA_SECRET.",
    )
    no_secret: bool = switch("Have no secret: whoever reaches the port may join.")
    tls_cert: str | None = flag(
        None, existing_file, "FILE", "Use TLS, with this certificate. The leader needs one."
    )
    tls_key: str | None = flag(
        None, existing_file, "FILE", "The certificate's key, if it is in a file of its own."
    )
    tls_ca: str | None = flag(
        None,
        existing_file,
        "FILE",
        "Use TLS, trusting this authority. On the leader, require client certificates.",
    )

    def __post_init__(self) -> None:
        if self.tls_key and not self.tls_cert:
            raise ValueError("--tls-key needs --tls-cert")
        if self.secret_file and self.no_secret:
            raise ValueError("--secret-file and --no-secret contradict each other; keep one")
        _ = self.secret  # A bad variable is a usage error too.

    @cached_property
    def secret(self) -> bytes | Literal[False] | None:
        """`False` if the user wants none, and `None` if no flag or variable speaks of one."""
        return False if self.no_secret else self.secret_file or choose_secret()

    @property
    def has_tls(self) -> bool:
        return bool(self.tls_cert or self.tls_ca)

    def tls(self, *, is_leader: bool) -> ssl.SSLContext | None:
        """A server's context for the leader, a client's for anyone who dials it."""
        if not self.has_tls:
            return None
        if is_leader and not self.tls_cert:
            raise UsageError("with TLS, the leader needs a certificate: pass --tls-cert")
        purpose = ssl.Purpose.CLIENT_AUTH if is_leader else ssl.Purpose.SERVER_AUTH
        with loading_pem(f"--tls-ca {self.tls_ca!a}", "certificates"):
            context = ssl.create_default_context(purpose, cafile=self.tls_ca)
        if is_leader and self.tls_ca:
            context.verify_mode = ssl.CERT_REQUIRED
        if self.tls_cert:
            key = f"--tls-key {self.tls_key!a}" if self.tls_key else "no --tls-key"
            files = f"--tls-cert {self.tls_cert!a} with {key}"
            with loading_pem(files, "a certificate and its own key"):
                context.load_cert_chain(self.tls_cert, self.tls_key, password=_refuse_password)
        return context


@contextmanager
def loading_pem(files: str, expected: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        message = f"cannot load {files}: {error.strerror}; expected {expected} in PEM format"
        raise UsageError(message) from None


def _refuse_password() -> NoReturn:
    # OpenSSL would otherwise prompt, and a node has nobody at its terminal.
    raise UsageError("the TLS key is encrypted; decrypt it with `openssl pkey`")
