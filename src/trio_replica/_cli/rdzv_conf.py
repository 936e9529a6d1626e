"""torchrun's --rdzv-conf: the keys that we honour, and what to use for the others."""

import logging
import re
from dataclasses import dataclass

from trio_replica._util.address import quoted
from trio_replica._util.logs import log

logger = logging.getLogger("trio_replica.run")

_TRUTHS = dict.fromkeys(("1", "true", "t", "yes", "y"), True) | dict.fromkeys(
    ("0", "false", "f", "no", "n"), False
)
_SILENCE = "use --silence-timeout for the time without a word before a node is lost"
_NOT_HONOURED = {
    "read_timeout": "use --timeout for the wait for the leader, and --silence-timeout after that",
    "last_call_timeout": "the size is fixed, so the job starts as soon as --nnodes are there",
    "close_timeout": "the rendezvous closes with the leader's launcher",
    "heartbeat_timeout": _SILENCE,
    "keep_alive_interval": _SILENCE,
    "keep_alive_max_attempt": _SILENCE,
    "store_type": "nodes meet over TCP, at the host and port in --rdzv-endpoint",
    "rank": "use --node-rank",
}


@dataclass(frozen=True)
class RdzvConf:
    timeout: float | None
    is_host: bool | None


def read_rdzv_conf(text: str | None, *, c10d: bool) -> RdzvConf:
    """A pair that we cannot use gets a warning, and no error: release 0.1.0 accepted any text."""
    timeouts: dict[str, float] = {}
    is_host = None
    for pair in filter(None, map(str.strip, (text or "").split(","))):
        key, _, value = (part.strip() for part in pair.partition("="))
        if key in ("timeout", "join_timeout"):
            if re.fullmatch(r"[0-9]{1,18}(\.[0-9]*)?", value) and float(value):
                timeouts[key] = float(value)
            else:
                _ignore(pair, f"give a number of seconds above 0, as in {key}=900")
        elif key != "is_host":
            _ignore(pair, _NOT_HONOURED.get(key, "the keys are timeout, join_timeout and is_host"))
        elif not c10d:
            _ignore(pair, "it needs --rdzv-backend c10d; without that, --node-rank 0 leads")
        elif value.lower() in _TRUTHS:
            is_host = _TRUTHS[value.lower()]
        else:
            _ignore(pair, "give true or false")
    # Each backend reads one of the two. People mix them up, so the other counts if it is alone.
    own, other = ("join_timeout", "timeout") if c10d else ("timeout", "join_timeout")
    return RdzvConf(timeouts.get(own) or timeouts.get(other), is_host)


def _ignore(pair: str, advice: str) -> None:
    log(logger, logging.WARNING, f"ignoring {quoted(pair)} in --rdzv-conf: {advice}")
