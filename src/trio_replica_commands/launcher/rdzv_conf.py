"""torchrun's --rdzv-conf: the keys that we honour, and what to use for the others."""

import logging
from dataclasses import dataclass

from trio_replica_commands.plumbing import quoted

from .torchrun import is_seconds, with_variable

logger = logging.getLogger("trio_replica.run")

_TRUTHS = dict.fromkeys(("1", "true", "t", "yes", "y"), True) | dict.fromkeys(
    ("0", "false", "f", "no", "n"), False
)
_SILENCE = "use --silence-timeout for the time without a word before a node is lost"
# torchrun's other keys tune parts of its rendezvous that ours does not have.
_NO_EFFECT = {
    "read_timeout": "use --timeout for the wait for the leader, and --silence-timeout after that",
    "last_call_timeout": "the size is fixed, so the job starts as soon as --nnodes are there",
    "close_timeout": "the rendezvous closes with the leader's launcher",
    "heartbeat_timeout": _SILENCE,
    "keep_alive_interval": _SILENCE,
    "keep_alive_max_attempt": _SILENCE,
    "rank": "use --node-rank",
    "use_libuv": "the children host the store, and read USE_LIBUV",  # Older torchruns read it.
}


@dataclass(frozen=True)
class RdzvConf:
    timeout: float | None
    is_host: bool | None


def read_rdzv_conf(text: str | None, *, c10d: bool) -> RdzvConf:
    """Raises `ValueError` for a bad pair. A good one that has no effect here gets a warning."""
    timeouts: dict[str, float] = {}
    is_host = None
    for pair in filter(None, map(str.strip, (text or "").split(","))):
        key, _, value = (part.strip() for part in pair.partition("="))
        if advice := _what_to_correct(key, value):
            raise ValueError(f"{with_variable('--rdzv-conf')} cannot have {quoted(pair)}; {advice}")
        if key in ("timeout", "join_timeout"):
            timeouts[key] = float(value)
        elif key == "is_host" and c10d:
            is_host = _TRUTHS[value.lower()]
        elif key == "is_host":
            _ignore(pair, "it needs --rdzv-backend c10d; without that, --node-rank 0 leads")
        elif key in _NO_EFFECT:
            _ignore(pair, _NO_EFFECT[key])
    # Each backend reads one of the two. People mix them up, so the other counts if it is alone.
    own, other = ("join_timeout", "timeout") if c10d else ("timeout", "join_timeout")
    return RdzvConf(timeouts.get(own) or timeouts.get(other), is_host)


def _what_to_correct(key: str, value: str) -> str | None:
    if key not in ("timeout", "join_timeout", "is_host", "store_type", *_NO_EFFECT):
        # torchrun skips a key that it does not know, so a misspelt timeout goes unnoticed there.
        return "the keys that have an effect are timeout, join_timeout and is_host"
    if key == "store_type":
        advice = "nodes meet over TCP, at the host and port in --rdzv-endpoint, so leave it out"
        return None if value.lower() == "tcp" else advice
    if key in ("is_host", "use_libuv"):
        return None if value.lower() in _TRUTHS else "give true or false"
    if key.endswith("timeout"):
        return None if is_seconds(value) else f"give a number of seconds above 0, as in {key}=900"
    return None if value.isdecimal() else "give a whole number"


def _ignore(pair: str, advice: str) -> None:
    logger.warning(f"ignoring {quoted(pair)} in --rdzv-conf: {advice}")
