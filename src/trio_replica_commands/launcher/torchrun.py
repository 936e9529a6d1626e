"""What a line that was written for torchrun means here: one table, and how it is applied."""

import enum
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


class _Ours(enum.Enum):
    """We have a flag of the same name."""

    SAME = enum.auto()
    # Its PET_ variable gives way to our own TRIO_REPLICA_ one, so `meeting.py` reads that.
    FOR_MEETING = enum.auto()
    # It prints something and exits, as --help does, so it has no variable.
    NO_VARIABLE = enum.auto()


# A string is the name of the flag of ours that means the same.
_Meaning = _Ours | str | _NoEffect

_NO_TIMER = "no timer is served; to catch a hang, use --hang-timeout"
_SILENCE = "use --silence-timeout for the time without a word before a node is lost"

# Every flag of torchrun 2.13 and 2.14. They have variables too, such as PET_NPROC_PER_NODE.
FLAGS: dict[str, _Meaning] = {
    "--nnodes": _Ours.FOR_MEETING,
    "--node-rank": _Ours.FOR_MEETING,
    "--master-addr": _Ours.FOR_MEETING,
    "--rdzv-endpoint": _Ours.FOR_MEETING,
    "--master-port": _Ours.SAME,
    "--rdzv-backend": _Ours.SAME,
    "--rdzv-conf": _Ours.SAME,
    "--rdzv-id": "--name",
    "--standalone": _Ours.SAME,
    "--local-addr": _Ours.SAME,
    # The children
    "--nproc-per-node": _Ours.SAME,
    "--module": _Ours.SAME,
    "--no-python": _Ours.SAME,
    "--run-path": _Ours.SAME,
    "--role": _Ours.SAME,
    "--virtual-local-rank": _Ours.SAME,
    "--numa-binding": _Ours.SAME,
    "--max-restarts": _Ours.SAME,
    "--shutdown-timeout": "--grace",
    "--signals-to-handle": _Ours.SAME,
    "--monitor-interval": _NoEffect("a child's exit is noticed at once", seconds_or_inf),
    "--start-method": _NoEffect(
        "each child is a new program, as with spawn", one_of("spawn", "fork", "forkserver"), "spawn"
    ),
    # Output
    "--log-dir": _Ours.SAME,
    "--tee": _Ours.SAME,
    "--redirects": _Ours.SAME,
    "--log-line-prefix-template": _Ours.SAME,
    "--local-ranks-filter": _Ours.SAME,
    "--duplicate-stdout-filters": _Ours.SAME,
    "--duplicate-stderr-filters": _Ours.SAME,
    "--event-log-handler": _NoEffect(
        "for events, use --log-format json", one_of("null", "console", "dynamic_rendezvous"), "null"
    ),
    "--logs-specs": _NoEffect(
        "no plug-in is loaded, so use --log-dir, --tee and --redirects",
        one_of("default"),
        "default",
    ),
    "--print-completion": _Ours.NO_VARIABLE,
}
NEW_IN_2_14 = frozenset({"--log-line-prefix-template", "--print-completion"})

_VARIABLES: dict[str, _Meaning] = {
    "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "--grace",
    "TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE": "--log-line-prefix-template",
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
    "use_libuv": _NoEffect(
        "our store is of PyTorch's default kind, and children read USE_LIBUV", _truth
    ),
}


def add_flags(parser: Parser) -> None:
    """Have `parser` take those of torchrun's flags that no feature of ours declares."""
    for name in FLAGS.keys() - parser.takes_a_value.keys():
        parser.accept(name)


def translate(given: Given) -> None:
    """Fill in our flags from torchrun's, and from its variables."""
    for name, meaning in FLAGS.items():
        if meaning in (_Ours.FOR_MEETING, _Ours.NO_VARIABLE):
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
    # A line that was written for 2.13 may have `--log-` for --log-dir, which 2.14 finds ambiguous.
    older_matches = [name for name in matches if name not in NEW_IN_2_14]
    if len(older_matches) == 1:
        return older_matches[0]
    if len(matches) > 1:
        raise UsageError(f"{prefix} could be {' or '.join(matches)}; spell it out")
    return matches[0] if matches else prefix


def _apply(given: Given, source: str, text: str | None, meaning: _Meaning) -> None:
    if not (text and text.strip()):
        return
    if isinstance(meaning, _NoEffect):
        with given.blaming(source):
            _ignore(f"torchrun's {source}", text, meaning)
    elif isinstance(meaning, str):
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
