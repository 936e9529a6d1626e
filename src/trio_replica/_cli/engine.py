"""`trio-replica engine`: from vLLM's or SGLang's command line to a running rank."""

import logging
import os
import re
import signal
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import click

from trio_replica import Rendezvous

from .._engine.api import LIMITS
from .._engine.argv import CommandLine, sort_arguments
from .._engine.dialects import BEHAVIOURS, KILLED, Behaviour, Dialect
from .._engine.node import run_node
from .._engine.settings import EngineSettings
from .._util.address import MAX_PORT, Address
from .._util.logs import log
from .._util.open_files import make_room_for
from .engine_faults import SimOptions, check_sim_options, faults_for, sim_options, value_for
from .options import Seconds, SectionedCommand, Security, security_options
from .output import configure_logging, log_format_option
from .signals import run_and_exit

logger = logging.getLogger("trio_replica.engine")

DEFAULT_MODEL = "synthetic"
DEFAULT_MAX_MODEL_LEN = 32768

_PORT = click.IntRange(0, MAX_PORT)
_LINE = f"{__name__}.line"


@dataclass(frozen=True, kw_only=True, repr=False)
class EngineOptions(SimOptions):
    """The options as click has parsed them. `None` means that one was not given."""

    model: str | None
    served_model_name: tuple[str, ...]
    nnodes: int | None
    node_rank: int | None
    master_addr: str | None
    master_port: int | None
    headless: bool
    dist_init_addr: str | None
    timeout: float
    host: str | None
    port: int | None
    api_key: tuple[str, ...]
    max_model_len: int
    max_num_seqs: int
    shutdown_timeout: float | None
    security: Security
    log_format: str


class _EngineCommand(SectionedCommand):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        params = [param for param in self.get_params(ctx) if isinstance(param, click.Option)]
        try:
            line = ctx.meta[_LINE] = sort_arguments(
                args,
                options={name for param in params if not param.is_flag for name in param.opts},
                switches={name for param in params if param.is_flag for name in param.opts},
            )
        except ValueError as error:
            raise click.UsageError(str(error), ctx) from None
        needs_value = {
            n for p in params if not p.is_flag and p.flag_value != "true" for n in p.opts
        }
        if bare := needs_value.intersection(line.ours):
            # Left to click, it would take the next flag for its value.
            raise click.UsageError(f"{min(bare)} needs a value", ctx)
        return super().parse_args(ctx, line.ours)


def _token_count(ctx: click.Context, param: click.Parameter, text: str) -> int:
    if text in ("auto", "-1"):
        return DEFAULT_MAX_MODEL_LEN
    units = {"": 1, "k": 1000, "K": 1024, "m": 1000**2, "M": 1024**2}
    match = re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]+)?)([kKmM]?)", text)
    if not match or (count := int(float(match[1]) * units[match[2]])) < 1:
        raise click.BadParameter(f"give a number of tokens, such as 8192 or 32K, not {text!a}")
    return count


@click.command(
    "engine",
    cls=_EngineCommand,
    sections={
        "--model": "As in vLLM and SGLang",
        "--sim-load-time": "Timing and faults",
        "--secret-file": "Security between ranks",
        "--log-format": "Output",
    },
    options_metavar="[serve | -m sglang.launch_server] [MODEL] [OPTIONS]",
)
@click.option(
    "--model", "--model-path", help=f"Must be the same on every rank.  [default: {DEFAULT_MODEL}]"
)
@click.option(
    "--served-model-name", multiple=True, metavar="NAME...", help="The model's names in the API."
)
@click.option("--nnodes", "-n", type=click.IntRange(min=1), metavar="N", help="How many ranks.")
@click.option("--node-rank", "-r", type=int, metavar="N", help="This rank; 0 serves the API.")
@click.option("--master-addr", metavar="HOST", help="vLLM: the leader.  [default: 127.0.0.1]")
@click.option("--master-port", type=_PORT, metavar="PORT", help="vLLM: its port.  [default: 29501]")
@click.option("--headless", is_flag=True, help="vLLM: required of every rank but 0.")
@click.option(
    "--dist-init-addr", "--nccl-init-addr", metavar="HOST:PORT", help="SGLang: the leader."
)
@click.option(
    "--distributed-timeout-seconds",
    "--dist-timeout",
    "timeout",
    type=Seconds(forever=True),
    default=300,
    show_default=True,
    help="How long to wait for every rank to join.",
)
@click.option("--host", help="Where to serve HTTP.  [default: all interfaces; SGLang: 127.0.0.1]")
@click.option(
    "--port", type=_PORT, metavar="PORT", help="The HTTP port.  [default: 8000; SGLang: 30000]"
)
@click.option("--api-key", multiple=True, metavar="KEY...", help="Require one of these under /v1.")
@click.option(
    "--max-model-len",
    "--context-length",
    default=str(DEFAULT_MAX_MODEL_LEN),
    show_default=True,
    callback=_token_count,
    metavar="N",
    help="The most tokens in a prompt and its answer.",
)
@click.option(
    "--max-num-seqs",
    "--max-running-requests",
    type=click.IntRange(min=1),
    default=256,
    show_default=True,
    metavar="N",
    help="The size of a batch; further requests wait.",
)
@click.option(
    "--shutdown-timeout",
    type=Seconds(zero=True, forever=True),
    help="How long requests may run after SIGTERM.  [default: 0; SGLang: no limit]",
)
@sim_options
@security_options
@log_format_option
def command(**values: Any) -> None:
    """Stand in for a multi-node vLLM or SGLang, with no GPU and no weights.

    The ranks really meet, every token passes through all of them, and losing one ends them all.
    Engine flags that are not listed here are ignored. With no multi-node flags, rank, size and
    leader come from the scheduler's variables, or this is a single node.

    A --sim- value applies to every rank that is given it, unless it ends in @RANKS:
    `--sim-load-time 1 --sim-load-time 30@2,4-5`.
    """
    given = EngineOptions(**values)
    configure_logging(given.log_format)
    line: CommandLine = click.get_current_context().meta[_LINE]
    settings = _settings(line, given)
    if line.ignored:
        log(logger, logging.INFO, f"ignoring {' '.join(line.ignored)}", {"ignored": line.ignored})
    # The usual soft limit of 1024 would cap a load test well short of our own bound.
    make_room_for(LIMITS.connections + settings.rendezvous.nnodes)
    run_and_exit(partial(run_node, settings), [signal.SIGTERM, signal.SIGINT])


def _settings(line: CommandLine, given: EngineOptions) -> EngineSettings:
    leader = (given.master_addr, given.master_port, given.dist_init_addr)
    from_flags = any(flag is not None for flag in (given.nnodes, given.node_rank, *leader))
    try:
        if from_flags:
            rendezvous = _rendezvous_from_flags(line.dialect, given)
        else:
            rendezvous = Rendezvous.from_env(timeout=given.timeout)
    except ValueError as error:
        raise click.UsageError(str(error)) from None
    if (rank := rendezvous.rank) == "auto":
        raise click.UsageError(
            "an engine needs a fixed rank; for automatic ones, start it under "
            "`trio-replica run --rank auto`"
        )
    if given.headless and rendezvous.is_leader:
        raise click.UsageError(
            "with --headless on rank 0, nobody would serve the API; "
            "remove it here, or give this worker its --node-rank"
        )

    model = _model(line, given.model)
    behaviour = _behaviour(line.dialect, rank, given)
    host = behaviour.host if given.host is None else given.host
    keys = given.api_key
    if not keys and line.dialect is Dialect.VLLM:
        keys = (os.environ.get("VLLM_API_KEY", ""),)
    check_sim_options(given, rendezvous.nnodes)
    return EngineSettings(
        dialect=line.dialect,
        behaviour=behaviour,
        rendezvous=rendezvous,
        # Ranks placed by flags may each be a scheduler's job of their own, with a different id.
        name=os.environ.get("TRIO_REPLICA_NAME", "") if from_flags else None,
        bind=value_for(rank, given.sim_bind, None),
        silence_timeout=value_for(rank, given.sim_silence_timeout, 10),
        secret=given.security.secret,
        tls=given.security.tls(is_leader=rendezvous.is_leader),
        model=model,
        served_names=given.served_model_name or (model,),
        max_model_len=given.max_model_len,
        max_num_seqs=given.max_num_seqs,
        host=host.strip("[]") or None,
        port=behaviour.port if given.port is None else given.port,
        api_keys=tuple(key for key in keys if key),
        load_time=value_for(rank, given.sim_load_time, 0),
        token_time=value_for(rank, given.sim_token_time, 0.02),
        faults=faults_for(rank, given),
    )


def _behaviour(dialect: Dialect, rank: int, given: EngineOptions) -> Behaviour:
    """The engine's defaults, with what its flags and variables change in them."""
    behaviour = BEHAVIOURS[dialect]
    if given.shutdown_timeout is not None:
        behaviour = replace(behaviour, drain_timeout=given.shutdown_timeout)
    if value_for(rank, given.sim_kill_after_drain, False):
        behaviour = replace(behaviour, exit_after_drain=KILLED)
    if dialect is Dialect.SGLANG:
        if given.shutdown_timeout is not None:
            log(logger, logging.WARNING, "the real SGLang would refuse --shutdown-timeout")
        behaviour = replace(
            behaviour,
            health_timeout=_variable(
                "SGLANG_HEALTH_CHECK_TIMEOUT", Seconds(), behaviour.health_timeout
            ),
            health_generates=_variable(
                "SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION", click.BOOL, behaviour.health_generates
            ),
        )
    return behaviour


def _variable(name: str, kind: Any, default: object) -> Any:
    try:
        return kind.convert(text, None, None) if (text := os.environ.get(name)) else default
    except click.BadParameter as error:
        raise click.BadParameter(error.message, param_hint=f"${name}") from None


def _rendezvous_from_flags(dialect: Dialect, given: EngineOptions) -> Rendezvous:
    """Missing flags get the real engine's defaults, so that forgetting one fails here too."""
    rank, nnodes = given.node_rank or 0, given.nnodes or 1
    if dialect is Dialect.SGLANG:
        addr = (given.dist_init_addr or "").strip()
        if nnodes > 1 and not addr:
            raise ValueError(f"--nnodes {nnodes} needs --dist-init-addr HOST:PORT")
    else:
        host = "127.0.0.1" if given.master_addr is None else given.master_addr.strip(" []")
        if not host or host.count(":") == 1:
            raise ValueError(f"--master-addr takes a host, and --master-port a port; got {host!a}")
        port = 29501 if given.master_port is None else given.master_port
        addr = str(Address(host, port))
    if not 0 <= rank < nnodes:
        raise ValueError(f"--node-rank {rank} is out of range for --nnodes {nnodes}")
    if dialect is Dialect.VLLM and rank != 0 and not given.headless:
        raise ValueError(f"--node-rank {rank} is a vLLM worker, so it needs --headless")
    return Rendezvous(addr, rank, nnodes, given.timeout)


def _model(line: CommandLine, flag: str | None) -> str:
    if len(line.positional) > 1:
        raise click.UsageError(f"expected one model, not {', '.join(map(ascii, line.positional))}")
    candidates = [*line.positional, *([] if flag is None else [flag]), *line.leftovers]
    model = candidates[0] if candidates else DEFAULT_MODEL
    if not model.strip() or not model.isprintable():
        raise click.UsageError(f"{model!a} cannot be a model's name")
    return model
