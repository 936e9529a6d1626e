"""Where a replica's secret comes from: an argument, else a variable, else the user's own file.

The file is made on first use. So on one machine, or on machines that share a home, only the user's
own processes get in, and there is nothing to set up.
"""

import contextlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

VARIABLE = "TRIO_REPLICA_SECRET"
NONE_VARIABLE = "TRIO_REPLICA_NO_SECRET"

# `False` says that there is no secret, and `None` leaves it to the next source.
SecretArgument = str | bytes | Literal[False] | None

_MOST_FILE_BYTES = 4096
_RANDOM_BYTES = 32


def chosen_secret(
    argument: SecretArgument, environ: Mapping[str, str]
) -> bytes | Literal[False] | None:
    """What the user has said, by the argument or else by a variable. `None` if nothing."""
    if argument is None:
        return _from_variables(environ)
    if argument is False:
        return False
    if isinstance(argument, str):
        return _from_text(argument.encode(errors="surrogatepass"), "the secret")
    if not isinstance(argument, bytes):
        raise TypeError(f"secret must be str, bytes or False, not {type(argument).__name__}")
    if not (secret := argument.rstrip(b"\r\n")):
        raise ValueError("the secret is empty")
    return secret


def choose_secret(file: Path | None = None) -> bytes | Literal[False] | None:
    """Return the secret that the user has chosen, in the form that `secret=` takes.

    That is what `file` holds, or else what `TRIO_REPLICA_SECRET` does, as UTF-8 and without final
    newlines. It is `False` under `TRIO_REPLICA_NO_SECRET=1`. It is `None` if the user has said
    nothing, and then a block goes on to the user's own file.

    `file` may have up to 4,096 bytes, and its mode is not checked. The user's own file is made with
    mode 0600, by the first rank that needs it: never by a single node, or by one who only asks for
    a status. If it cannot be made, or others can read it, that is an error, and no other place is
    tried.

    Raises:
        OSError: `file` cannot be read.
        ValueError: The secret is empty, too long or not text, or the two variables are both set.
    """
    return _from_variables(os.environ) if file is None else read_secret(file)


def _from_variables(environ: Mapping[str, str]) -> bytes | Literal[False] | None:
    secret, says_none = environ.get(VARIABLE, ""), environ.get(NONE_VARIABLE, "").strip()
    if says_none not in ("", "0", "1"):
        raise ValueError(f"{NONE_VARIABLE} must be 1, for no secret, or else 0 or unset")
    if says_none == "1" and secret:
        raise ValueError(f"both {VARIABLE} and {NONE_VARIABLE}=1 are set; unset one of them")
    if says_none == "1":
        return False
    return _from_text(os.fsencode(secret), VARIABLE) if secret else None


def _from_text(data: bytes, what: str) -> bytes:
    """Editors and `echo` add final newlines, which nobody can see. So those never count."""
    try:
        text = data.decode("utf-8-sig").rstrip("\r\n")
    except UnicodeError:
        raise ValueError(f"{what} is not UTF-8 text") from None
    if "\0" in text:  # It may be UTF-16, and no variable could pass it on to a child.
        raise ValueError(f"{what} is not UTF-8 text")
    if not text.strip():
        raise ValueError(f"{what} is empty")
    return text.encode()


def read_secret(path: str | Path) -> bytes:
    """Raises `OSError` or `ValueError`."""
    with open(path, "rb") as file:
        data = file.read(_MOST_FILE_BYTES + 1)
    if len(data) > _MOST_FILE_BYTES:
        raise ValueError(f"the file is over {_MOST_FILE_BYTES} bytes")
    return _from_text(data, "the file")


# The user's own file


def own_file(environ: Mapping[str, str]) -> Path:
    folder = environ.get("XDG_CONFIG_HOME", "")
    if not os.path.isabs(folder):  # The XDG specification says to ignore a relative one.
        folder = os.path.expanduser("~/.config")
    return Path(folder, "trio-replica", "secret")


def read_own_file(path: Path, *, make: bool) -> bytes | None:
    """Return `None` if there is no such file and `make` is false."""
    advice = f"set {VARIABLE} to the same random text on every node"
    try:
        if not os.path.lexists(path):
            if not make:
                return None
            _make(path)
        if path.stat().st_mode & 0o077:
            raise ValueError("other users can read or change it, so it needs `chmod 600`")
        return read_secret(path)
    except OSError as error:
        problem = f"cannot make or read the secret in {path}: {error.strerror}"
        raise ValueError(f"{problem}. Mend that, or {advice}") from None
    except ValueError as error:
        problem = f"cannot use the secret in {path}: {error}"
        raise ValueError(f"{problem}. Mend that, or {advice}") from None


def _make(path: Path) -> None:
    """Ranks that share a home may all do this at once, and must all end up with one secret.

    So the file appears whole or not at all, and is never replaced. A hard link does both, and is
    atomic on NFS too.
    """
    if not path.is_absolute():
        raise ValueError("this user has no home, and HOME is not set")
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    draft = path.with_name(f".draft-{os.urandom(8).hex()}")
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
            file.write(os.urandom(_RANDOM_BYTES).hex() + "\n")
            file.flush()
            os.fsync(file.fileno())
        with contextlib.suppress(FileExistsError):
            os.link(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def advice_after_refusal(own: Path | None, secret: bytes | None) -> str:
    """What to do when the secrets differ. `own` is the user's own file, if it was looked for."""
    if secret and secret != secret.strip():
        return "Our secret begins or ends with a space, which counts. Is that meant?"
    if own is None:
        return f"Give every node the same secret, as in {VARIABLE}."
    where = f"is in {own}" if secret else f"would be in {own}, but there is no such file"
    return (
        f"Our secret {where}. Each machine has its own, unless they share a home, and so does each "
        f"user. Copy one such file to every machine, or set {VARIABLE} to the same random text on "
        f"all of them. For a replica that has no secret, set {NONE_VARIABLE}=1."
    )
