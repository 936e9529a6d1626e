"""What a line that was written for torchrun means here: one table, and how it is applied."""

import logging
import os
from collections.abc import Callable
from dataclasses import dataclass

from ..options import Given, Parser, UsageError, one_of, seconds, seconds_or_inf, whole_number
from ..plumbing import quoted

logger = logging.getLogger("trio_replica.run")


@dataclass(frozen=True)
class _NoEffect:
    """A setting for something that we do not have. It gets a warning, with this `advice`."""

    advice: str
    check: Callable[[str], object] = str  # A value that torchrun would refuse is an error.
    harmless: str = ""  # This value asks for what we do anyway, so it gets no warning.


_SAME = "ours has the same name"
# The PET_ variable of such a flag gives way to our own TRIO_REPLICA_ one, so `meeting.py` reads it.
_FOR_MEETING = "ours has the same name, and says where the nodes meet"

_NO_TIMER = "no timer is served; to catch a hang, use --hang-timeout"
_SILENCE = "use --silence-timeout for the time without a word before a node is lost"

# Every flag of torchrun 2.13, with the flag of ours that it stands for. Each has a variable, as
# --nproc-per-node has PET_NPROC_PER_NODE.
FLAGS: dict[str, str | _NoEffect] = {
    "--nnodes": _FOR_MEETING,
    "--node-rank": _FOR_MEETING,
    "--master-addr": _FOR_MEETING,
    "--rdzv-endpoint": _FOR_MEETING,
    "--master-port": _SAME,
    "--rdzv-backend": _SAME,
    "--rdzv-conf": _SAME,
    "--rdzv-id": "--name",
    "--standalone": _SAME,
    "--local-addr": _SAME,
    # The children
    "--nproc-per-node": _SAME,
    "--module": _SAME,
    "--no-python": _SAME,
    "--run-path": _SAME,
    "--role": _SAME,
    "--virtual-local-rank": _SAME,
    "--numa-binding": _SAME,
    "--max-restarts": _SAME,
    "--shutdown-timeout": "--grace",
    "--signals-to-handle": _SAME,
    "--monitor-interval": _NoEffect("a child's exit is noticed at once", seconds_or_inf),
    "--start-method": _NoEffect(
        "each child is a new program, as with spawn", one_of("spawn", "fork", "forkserver"), "spawn"
    ),
    # Output
    "--log-dir": _SAME,
    "--tee": _SAME,
    "--redirects": _SAME,
    "--local-ranks-filter": _SAME,
    "--duplicate-stdout-filters": _SAME,
    "--duplicate-stderr-filters": _SAME,
    "--event-log-handler": _NoEffect(
        "for events, use --log-format json", one_of("null", "console", "dynamic_rendezvous"), "null"
    ),
    "--logs-specs": _NoEffect(
        "no plug-in is loaded, so use --log-dir, --tee and --redirects",
        one_of("default"),
        "default",
    ),
}

_VARIABLES: dict[str, str | _NoEffect] = {
    "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "--grace",
    "TORCHELASTIC_ENABLE_FILE_TIMER": _NoEffect(_NO_TIMER, harmless="0"),
    "TORCHELASTIC_TIMER_FILE": _NoEffect(_NO_TIMER),
    "TORCHELASTIC_UNINTERRUPTIBLE_STATE_TIMEOUT": _NoEffect(_NO_TIMER, harmless="0"),
    "TORCHELASTIC_HEALTH_CHECK_PORT": _NoEffect("use --health-addr :PORT"),
    # torchrun sets this for its children, and we may be one.
    "TORCHELASTIC_SIGNALS_TO_HANDLE": _NoEffect(
        "use --signals-to-handle", harmless="sigterm,sigint,sighup,sigquit"
    ),
    "LOGLEVEL": _NoEffect(
        "only the children read it; filter our lines with --log-format json", harmless="info"
    ),
}


def _truth(text: str) -> bool:
    if text.lower() not in ("1", "true", "t", "yes", "y", "0", "false", "f", "no", "n"):
        raise ValueError("give true or false")
    return text.lower()[0] in "1ty"


# The keys of --rdzv-conf. Most tune parts of torchrun's rendezvous that ours does not have.
_CONF_KEYS: dict[str, Callable[[str], float] | _NoEffect] = {
    "timeout": seconds_or_inf,
    "join_timeout": seconds_or_inf,
    "is_host": _truth,
    "store_type": _NoEffect(
        "nodes meet at the host and port in --rdzv-endpoint",
        lambda text: one_of("tcp")(text.lower()),
        "tcp",
    ),
    "read_timeout": _NoEffect(
        "use --timeout for the wait for the leader, and --silence-timeout after that", seconds
    ),
    "last_call_timeout": _NoEffect("the job starts as soon as --nnodes are there", seconds),
    "close_timeout": _NoEffect("the rendezvous closes with the leader's launcher", seconds),
    "heartbeat_timeout": _NoEffect(_SILENCE, seconds),
    "keep_alive_interval": _NoEffect(_SILENCE, whole_number(0)),
    "keep_alive_max_attempt": _NoEffect(_SILENCE, whole_number(0)),
    "rank": _NoEffect("use --node-rank", whole_number(0)),
    # Older torchruns read this one.
    "use_libuv": _NoEffect("the children host the store, and read USE_LIBUV", _truth),
}


def add_flags(parser: Parser) -> None:
    """Have `parser` take those of torchrun's flags that no feature of ours declares."""
    for name in FLAGS.keys() - parser.takes_a_value.keys():
        parser.accept(name)


def translate(given: Given) -> None:
    """Fill in our flags from torchrun's, and from its variables."""
    for name, meaning in FLAGS.items():
        if meaning is _FOR_MEETING:
            continue
        text = given.text(name)
        if isinstance(meaning, str) and text and given.text(meaning) not in (None, text):
            raise UsageError(f"{name} is the same as {meaning}; keep one")
        given.fall_back_on_variable(name, "PET_" + name[2:].replace("-", "_").upper())
        _apply(given, given.source(name), given.text(name), meaning)
    for name, meaning in _VARIABLES.items():
        _apply(given, name, os.environ.get(name), meaning)


def spell_out(prefix: str) -> str:
    """An abbreviation is sought among torchrun's flags alone, so none of ours can change it."""
    matches = sorted(name for name in (*FLAGS, "--help") if name.startswith(prefix))
    if len(matches) > 1:
        raise UsageError(f"{prefix} could be {' or '.join(matches)}; spell it out")
    return matches[0] if matches else prefix


def _apply(given: Given, source: str, text: str | None, meaning: str | _NoEffect) -> None:
    if not (text and text.strip()) or meaning is _SAME:
        return
    if isinstance(meaning, _NoEffect):
        with given.blaming(source):
            _ignore(f"torchrun's {source}", text, meaning)
    else:
        given.fall_back(meaning, [text], source=source)


def _ignore(what: str, text: str, setting: _NoEffect) -> None:
    try:
        setting.check(text)
    except ValueError as error:
        raise ValueError(f"{error}; {setting.advice}") from None
    if text.strip().lower() != setting.harmless:
        logger.warning(f"ignoring {what}: {setting.advice}")


def parse_rdzv_conf(text: str) -> dict[str, float]:
    """Return the keys that have an effect."""
    conf = {}
    for pair in filter(None, map(str.strip, text.split(","))):
        key, _, value = (part.strip() for part in pair.partition("="))
        try:
            match _CONF_KEYS.get(key):
                case None:  # torchrun skips such a key, so a misspelt timeout goes unnoticed there.
                    raise ValueError("the keys in use are timeout, join_timeout and is_host")
                case _NoEffect() as setting:
                    _ignore(f"{quoted(pair)} in --rdzv-conf", value, setting)
                case parse:
                    conf[key] = parse(value)
        except ValueError as error:
            raise ValueError(f"{quoted(pair)}: {error}") from None
    return conf
