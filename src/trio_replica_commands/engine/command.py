"""`trio-replica engine`: from vLLM's or SGLang's command line to a running rank.

argparse writes the help, but cannot read the line. It does not know whether a foreign flag takes a
value, and it would read `-dpr 1` as containing `-r 1`. So `CommandLine` sorts the words.
"""

import logging
import re
import signal
from functools import partial

from trio_replica.launching import make_room_for

from ..logs import LogOptions, configure_logging
from ..options import CommandError, Given, Parser, UsageError
from ..plumbing import quoted
from ..security import SecurityOptions
from ..signals import run_and_exit
from .api import OPEN_FILES
from .dialects import BEHAVIOURS, Dialect
from .faults import FAULT_SWITCHES, Faults
from .node import run_node
from .placement import NodeOptions, ParallelOptions
from .settings import EngineOptions, read_settings

logger = logging.getLogger("trio_replica.engine")

_USAGE = "trio-replica engine [[vllm | sglang] serve | -m sglang.launch_server] [MODEL] [OPTIONS]"
_DESCRIPTION = """\
Stand in for a multi-node vLLM or SGLang, with no GPU and no weights.

The ranks really meet, every token passes through all of them, and losing one
ends them all. A real vLLM hangs instead; see --sim-hang-on-loss. Engine flags
that are not listed here are ignored. With no multi-node flags, rank, size and
leader come from the scheduler's variables, or this is a single node. With any
such flag, the rest take the engine's defaults, so the rank is 0 unless given.
The ranks have a secret only if --secret-file or $TRIO_REPLICA_SECRET gives one.
The line may also begin with -m vllm.entrypoints.openai.api_server.

A --sim- value applies to every rank that is given it, unless it ends in @RANKS:
`--sim-load-time 1 --sim-load-time 30@2,4-5`. Each --sim- flag is also a
variable: --sim-load-time is TRIO_REPLICA_SIM_LOAD_TIME, with spaces between
its values. The flag wins over the variable, and the last match wins."""
_EPILOG = """\
Data parallelism:
  A vLLM head opens its port once its workers have brought every other engine:
    trio-replica engine serve demo/model -dp 4 -dpl 2 -dpa node0
    trio-replica engine serve demo/model -dp 4 -dpl 2 -dpa node0 -dpr 2 --headless
  In the log and in @RANKS, rank N is engine N. Rank 0 is the head's API, so
  engine 0 has the last rank, here 4. Metrics are summed under engine="0".

Routes:
  Both have /v1/models, /v1/completions, /v1/chat/completions and /metrics.
  vLLM adds /version and /tokenize. SGLang adds /generate, /model_info and
  /server_info, and the last two with get_ before the name.

  A request may use model, prompt, messages, max_tokens, max_completion_tokens,
  n, seed, stop, stream and stream_options. /generate takes text or input_ids,
  stream, and max_new_tokens, n, stop and sampling_seed in sampling_params.
  Other fields are ignored. A prompt's token is a word or a message's role. The
  answer depends only on the model, prompt, seed and choice. By default it has
  16 tokens, 16 to 47 for a chat, or 128 for /generate.

  An error has message, type, param and code, which vLLM puts under "error".
  Only vLLM refuses an unknown model, with 404. A stream that it fails ends
  with an error event and then [DONE]. A client that disconnects frees its slot
  at once, and one that stops reading delays nobody.

Health:
  /health_generate says 200 once a step has passed through every rank, and 503
  during a drain or after 20 s (?timeout_s=).
  vLLM: /health and /ping say 200 until a loss is noticed. Workers have no port.
  SGLang: /health is /health_generate, unless
  $SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION is 0. That takes at least 1 s, and
  $SGLANG_HEALTH_CHECK_TIMEOUT sets the 20 s. /ping and /ready say 503 during a
  drain or after a check that timed out. A worker answers at its own --port:
  503 until every rank has loaded, and then always 200.

Metrics:
  Both have prompt_tokens_total, generation_tokens_total,
  time_to_first_token_seconds and e2e_request_latency_seconds, after vllm: or
  sglang:. vLLM adds num_requests_running, num_requests_waiting,
  kv_cache_usage_perc, cache_config_info, request_success_total and
  iteration_tokens_total. SGLang adds num_running_reqs, num_queue_reqs,
  token_usage, num_used_tokens, max_total_num_tokens, page_size, num_pages,
  num_requests_total and num_aborted_requests_total.

Rarer endings:
  A signal before the leader has loaded kills it: vLLM's with SIGINT, and
  SGLang's with that signal. A vLLM leader with several API servers exits with
  0 then, and with 1 after a loss. During a drain vLLM ignores further signals,
  while SIGINT makes SGLang drop its requests. SGLang does not drain after a
  health check that timed out. A mistake in the command line gives 1 or 2."""
_SECTIONS: dict[str, list[type]] = {
    "As in vLLM and SGLang": [EngineOptions, NodeOptions],
    "Parallelism": [ParallelOptions],
    "Timing and faults": [Faults],
    "Security between ranks": [SecurityOptions],
    "Output": [LogOptions],
}

_PROGRAMS = {"vllm": Dialect.VLLM, "sglang": Dialect.SGLANG}
_ENTRY_POINTS = {
    "sglang.launch_server": Dialect.SGLANG,
    "vllm.entrypoints.openai.api_server": Dialect.VLLM,
}
_DIALECT_FLAGS = {
    Dialect.VLLM: (
        *("--master-addr", "--master-port", "--headless", "--distributed-timeout-seconds"),
        *("-tp", "-pp", "-dp", "-dpl", "-dpr", "-dpa", "-dpp"),
        *("--data-parallel-size-local", "--data-parallel-start-rank"),
        *("--data-parallel-address", "--data-parallel-rpc-port", "--api-server-count", "-asc"),
    ),
    Dialect.SGLANG: (
        *("--model-path", "--dist-init-addr", "--nccl-init-addr", "--dist-timeout"),
        *("--tp-size", "--pp-size", "--enable-metrics"),
    ),
}
_TAKE_MANY = ("--served-model-name", "--api-key")
_LIKELY_SWITCHES = ("--enable-", "--disable-", "--no-", "--trust-remote-code", "--enforce-eager")
_IS_FLAG = re.compile(r"--?[A-Za-z][^\s=]*(=|$)").match  # not -1, nor "--a b"


def main(words: list[str]) -> None:
    if words[1:] == ["--version"] and words[0] in _PROGRAMS:  # A start script may log this first.
        print(BEHAVIOURS[_PROGRAMS[words[0]]].version)
        return
    line = CommandLine(words)
    configure_logging(Given(line.flags).read(LogOptions).log_format)
    settings = read_settings(line.dialect, line.flags, line.ignored)
    if settings.options.config is not None:
        logger.warning("like the real engines, this one reads --config FILE but not --config=FILE")
    if line.ignored:
        logger.info(f"ignoring {' '.join(line.ignored)}", extra={"ignored": line.ignored})
    # The usual soft limit of 1024 would cap a load test well short of our own bound.
    make_room_for(OPEN_FILES + settings.placement.rendezvous.nnodes)
    run_and_exit(partial(run_node, settings), [signal.SIGTERM, signal.SIGINT])


class CommandLine:
    """A real engine's command line, sorted. Raises `CommandError`.

    `flags` has the values of those that we act on, under each one's main name. `ignored` has only
    the names of the others, since a value may be a credential.
    """

    def __init__(self, words: list[str]) -> None:
        self.ignored: list[str] = []
        self._parser = Parser(_USAGE, _DESCRIPTION, _SECTIONS, epilog=_EPILOG)
        self._evidence: dict[Dialect, str] = {}  # a word that only this engine would accept
        self._arguments: list[str] = []
        self._leftovers: list[str] = []  # of ignored flags: perhaps the model

        from_file, words = self._take_config(words)
        self.flags = self._sort(from_file) | self._sort(self._take_entry_point(words))
        if len(self._evidence) > 1:
            raise UsageError(
                f"{self._evidence[Dialect.VLLM]} is vLLM's and {self._evidence[Dialect.SGLANG]} "
                "is SGLang's; neither engine would accept both"
            )
        self.dialect = next(iter(self._evidence), Dialect.VLLM)

        if len(self._arguments) > 1:
            raise UsageError(f"expected one model, not {', '.join(map(quoted, self._arguments))}")
        model = self._arguments or self.flags.get("--model") or self._leftovers[:1]
        if model:
            self.flags["--model"] = model

    def _take_config(self, words: list[str]) -> tuple[list[str], list[str]]:
        """Return the file's settings as flags, and the other words."""
        if "--config" not in words:
            return [], words
        if words.count("--config") > 1:
            raise CommandError("--config may be given only once")
        at = words.index("--config")
        if at == len(words) - 1:
            raise CommandError("--config needs a value")
        from .config_file import read_config  # Most lines need no PyYAML.

        return read_config(words[at + 1], self._parser.main_name), words[:at] + words[at + 2 :]

    def _take_entry_point(self, words: list[str]) -> list[str]:
        if words and words[0] in _PROGRAMS:
            program, *words = words
            # Otherwise `vllm chat` would start a server, for a model named "chat".
            if not words or words[0] not in ("serve", "-h", "--help"):
                raise UsageError(f"this {program} is a stand-in, which has only `{program} serve`")
            self._evidence[_PROGRAMS[program]] = f"`{program} serve`"
        if words[:1] == ["serve"]:  # Both engines have this subcommand.
            return words[1:]
        if words[:1] != ["-m"]:
            return words
        module = "".join(words[1:2])
        if module not in _ENTRY_POINTS:
            raise UsageError(f"-m takes {' or '.join(_ENTRY_POINTS)}, not {quoted(module)}")
        self._evidence[_ENTRY_POINTS[module]] = f"-m {module}"
        return words[2:]

    def _sort(self, words: list[str]) -> dict[str, list[str]]:
        """Return the values of our flags, and put every other word in its place."""
        flags: dict[str, list[str]] = {}
        for word, following in self._group(words):
            name, equals, joined = word.partition("=")
            name = name.replace("_", "-")
            attached = [joined] if equals else []
            self._evidence |= {each: name for each in Dialect if name in _DIALECT_FLAGS[each]}
            if name in self._parser.main_name:
                values = self._take_values(name, attached, following)
                flags.setdefault(self._parser.main_name[name], []).extend(values)
            elif name in ("-h", "--help") or name.startswith("--sim-"):
                self._parser.read([name])  # It shows the help, or refuses the typo.
            else:
                if name not in self.ignored:
                    self.ignored.append(name)
                takes_a_value = not (attached or name.startswith(_LIKELY_SWITCHES))
                self._leftovers += following[1:] if takes_a_value else following
        return flags

    def _group(self, words: list[str]) -> list[tuple[str, list[str]]]:
        """Each flag, with the words between it and the next."""
        groups: list[tuple[str, list[str]]] = []
        following = self._arguments
        for word in words:
            if word[:2] in self._parser.main_name and word[2:].isdigit():  # -n3
                word = f"{word[:2]}={word[2:]}"
            if _IS_FLAG(word):
                following = []
                groups.append((word, following))
            elif word != "--":
                following.append(word)
        return groups

    def _take_values(self, name: str, attached: list[str], following: list[str]) -> list[str]:
        """Return what belongs to one of our flags. The rest are arguments."""
        if not self._parser.takes_a_value[name]:
            if attached:
                raise UsageError(f"{name} takes no value")
            self._arguments += following
            return ["1"]
        values = attached + following
        if not values and name in FAULT_SWITCHES:
            return ["true"]
        if not values:
            raise UsageError(f"{name} needs a value")
        if name in _TAKE_MANY:
            return values
        self._arguments += values[1:]
        return values[:1]
