"""Options and value types that several commands share."""

import functools
import math
import os
import ssl
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, Literal, NoReturn

import click

from trio_replica import Rendezvous
from trio_replica._config.secret import chosen_secret, read_secret

Command = Callable[..., Any]


class _UnsetIfEmpty(click.Option):
    def handle_parse_result(
        self, ctx: click.Context, opts: Mapping[str, Any], args: list[str]
    ) -> tuple[Any, list[str]]:
        value = opts.get(self.name or "")
        if isinstance(value, str) and not value.strip():
            opts = {name: other for name, other in opts.items() if name != self.name}
        return super().handle_parse_result(ctx, opts, args)


def option(*names: str, **settings: Any) -> Callable[[Command], Command]:
    """`click.option`, except that an empty value is unset, as `--addr "$UNSET"` intends."""
    return click.option(*names, cls=_UnsetIfEmpty, **settings)


def none_unless_given(ctx: click.Context, param: click.Parameter, value: Any) -> Any:
    """A callback for an option whose default gives way to other settings."""
    source = ctx.get_parameter_source(param.name or "")
    return None if source is click.core.ParameterSource.DEFAULT else value


class SectionedCommand(click.Command):
    """Its help lists options under headings. `sections` maps each one's first flag to its title.

    The flags in `first` are taken out of their sections, and shown before them all.
    """

    def __init__(
        self, *args: Any, sections: Mapping[str, str], first: Sequence[str] = (), **settings: Any
    ) -> None:
        super().__init__(*args, **settings)
        self._sections = sections
        self._first = first

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        title = "Options"
        common: dict[str, tuple[str, str]] = {}
        rows: dict[str, list[tuple[str, str]]] = {}
        for param in self.get_params(ctx):
            title = next((self._sections[f] for f in param.opts if f in self._sections), title)
            if isinstance(param, click.Option) and (row := param.get_help_record(ctx)):
                if param.opts[0] in self._first:
                    common[param.opts[0]] = row
                else:
                    rows.setdefault(title, []).append(row)
        if common:
            rows = {"Common options": [common[flag] for flag in self._first]} | rows
        for title, section in rows.items():
            with formatter.section(title):
                formatter.write_dl(section)


class Seconds(click.ParamType):  # type: ignore[type-arg,unused-ignore]
    """A positive number of seconds; also 0 or `inf`, where those are allowed."""

    name = "seconds"

    def __init__(self, *, zero: bool = False, forever: bool = False) -> None:
        self._zero = zero
        self._forever = forever

    def convert(
        self, value: Any, param: click.Parameter | None, ctx: click.Context | None
    ) -> float:
        try:
            seconds = float(value)
        except ValueError:
            seconds = math.nan
        large_enough = seconds >= 0 if self._zero else seconds > 0
        if large_enough and (self._forever or math.isfinite(seconds)):
            return seconds
        least = "0 or more" if self._zero else "above 0"
        forever = ", or inf for no limit" if self._forever else ""
        self.fail(f"give a number of seconds {least}{forever}, not {value!a}", param, ctx)


class RankOrAuto(click.ParamType):  # type: ignore[type-arg,unused-ignore]
    name = "N|auto"

    def convert(
        self, value: Any, param: click.Parameter | None, ctx: click.Context | None
    ) -> int | str:
        if str(value).strip() == "auto":
            return "auto"
        with suppress(ValueError):
            if (rank := int(value)) >= 0:
                return rank
        self.fail(f"give a whole number from 0, or auto, not {value!a}", param, ctx)


def parse_addr(flag: str, text: str) -> Rendezvous:
    try:
        return Rendezvous(text, 0, 1)
    except ValueError as error:
        raise ValueError(f"{flag}: {error}") from None


@dataclass(frozen=True)
class Security:
    """What `security_options` read. `secret` is `None` if no flag or variable speaks of one."""

    secret: bytes | Literal[False] | None = field(default=None, repr=False)
    cert: str | None = None
    key: str | None = None
    ca: str | None = None

    def tls(self, *, is_leader: bool) -> ssl.SSLContext | None:
        """A server's context for the leader, a client's for anyone who dials it."""
        if not (self.cert or self.ca):
            return None
        if is_leader and not self.cert:
            raise click.UsageError("with TLS, the leader needs a certificate: pass --tls-cert")
        purpose = ssl.Purpose.CLIENT_AUTH if is_leader else ssl.Purpose.SERVER_AUTH
        with loading_pem(f"--tls-ca {self.ca!a}", "certificates"):
            context = ssl.create_default_context(purpose, cafile=self.ca)
        if is_leader and self.ca:
            context.verify_mode = ssl.CERT_REQUIRED
        if self.cert:
            key = f"--tls-key {self.key!a}" if self.key else "no --tls-key"
            with loading_pem(
                f"--tls-cert {self.cert!a} with {key}", "a certificate and its own key"
            ):
                context.load_cert_chain(self.cert, self.key, password=_refuse_password)
        return context


@contextmanager
def loading_pem(files: str, expected: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        message = f"cannot load {files}: {error.strerror}; expected {expected} in PEM format"
        raise click.UsageError(message) from None


def _refuse_password() -> NoReturn:
    # OpenSSL would otherwise prompt, and a node has nobody at its terminal.
    raise click.UsageError("the TLS key is encrypted; decrypt it with `openssl pkey`")


def _choose_secret(path: str | None, says_none: bool) -> bytes | Literal[False] | None:
    if path and says_none:
        raise click.UsageError("--secret-file and --no-secret contradict each other; keep one")
    if says_none:
        return False
    if path:
        return _read_secret_file(path)
    try:
        return chosen_secret(None, os.environ)
    except ValueError as error:
        raise click.UsageError(str(error)) from None


def _read_secret_file(path: str) -> bytes:
    try:
        return read_secret(path)
    except OSError as error:
        problem = f"cannot read the file ({error.strerror})"
    except ValueError as error:
        problem = str(error)
    # The path is not repeated, in case the secret itself was typed in its place.
    advice = "make one with `openssl rand -hex 32 > FILE`"
    raise click.BadParameter(f"{problem}; {advice}", param_hint="--secret-file")


def security_options(command: Command) -> Command:
    """Add the options for the secret and TLS, passed to the command as one `security`."""
    pem = click.Path(exists=True, dir_okay=False)

    @option(
        "--secret-file",
        metavar="FILE",
        help="A secret that every rank must know, in place of $TRIO_REPLICA_SECRET.",
    )
    @option("--no-secret", is_flag=True, help="Have no secret: whoever reaches the port may join.")
    @option("--tls-cert", type=pem, help="Use TLS, with this certificate. The leader needs one.")
    @option("--tls-key", type=pem, help="The certificate's key, if it is in a file of its own.")
    @option(
        "--tls-ca",
        type=pem,
        help="Use TLS, trusting this authority. On the leader, require client certificates.",
    )
    @functools.wraps(command)
    def with_security(
        *args: Any,
        secret_file: str | None,
        no_secret: bool,
        tls_cert: str | None,
        tls_key: str | None,
        tls_ca: str | None,
        **others: Any,
    ) -> Any:
        if tls_key and not tls_cert:
            raise click.UsageError("--tls-key needs --tls-cert")
        secret = _choose_secret(secret_file, no_secret)
        return command(*args, security=Security(secret, tls_cert, tls_key, tls_ca), **others)

    return with_security
