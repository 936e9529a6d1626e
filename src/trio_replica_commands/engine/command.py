"""`trio-replica engine`: from vLLM's or SGLang's command line to a running rank."""

import logging
import os
import signal
from dataclasses import replace
from functools import partial
from typing import Any

import click

from trio_replica.launching import make_room_for
from trio_replica_commands.click_options import Seconds, SectionedCommand, security_options
from trio_replica_commands.logs import configure_logging, log_format_option
from trio_replica_commands.signals import run_and_exit

from .argv import CommandLine, sort_arguments
from .config_file import take_config
from .dialects import BEHAVIOURS, KILLED, Behaviour, Dialect
from .node import run_node
from .options import DEFAULT_MODEL, EngineOptions, EngineRefuses, engine_options
from .placement import place
from .port import OPEN_FILES
from .settings import EngineSettings, Sizes
from .sim_options import check_sim_options, faults_for, sim_options, value_for

logger = logging.getLogger("trio_replica.engine")

_LINE = f"{__name__}.line"


class _EngineCommand(SectionedCommand):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        params = [param for param in self.get_params(ctx) if isinstance(param, click.Option)]
        try:
            from_file, args = take_config(args)
        except ValueError as error:
            raise EngineRefuses(str(error), ctx) from None
        try:
            line = ctx.meta[_LINE] = sort_arguments(
                args,
                from_file,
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


@click.command(
    "engine",
    cls=_EngineCommand,
    sections={
        "--model": "As in vLLM and SGLang",
        "--tensor-parallel-size": "Parallelism",
        "--sim-load-time": "Timing and faults",
        "--secret-file": "Security between ranks",
        "--log-format": "Output",
    },
    options_metavar="[serve | -m sglang.launch_server] [MODEL] [OPTIONS]",
)
@engine_options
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
    if given.config is not None:
        logger.warning("like the real engines, this one reads --config FILE but not --config=FILE")
    if line.ignored:
        logger.info(f"ignoring {' '.join(line.ignored)}", extra={"ignored": line.ignored})
    # The usual soft limit of 1024 would cap a load test well short of our own bound.
    make_room_for(OPEN_FILES + settings.rendezvous.nnodes)
    run_and_exit(partial(run_node, settings), [signal.SIGTERM, signal.SIGINT])


def _settings(line: CommandLine, given: EngineOptions) -> EngineSettings:
    try:
        placement = place(line, given)
    except ValueError as error:
        raise click.UsageError(str(error)) from None
    rendezvous, ranks = placement.rendezvous, placement.ranks
    security = given.security
    if rendezvous.is_leader and len(ranks) > 1 and security.cert and not security.ca:
        raise click.UsageError("a head's own engines dial it as workers do, so it needs --tls-ca")

    engines = given.dp_size or 1
    model = _model(line, given.model)
    behaviour = _behaviour(line.dialect, ranks, given)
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
        name=os.environ.get("TRIO_REPLICA_NAME", "") if placement.from_flags else None,
        bind=value_for(ranks, given.sim_bind, None),
        silence_timeout=value_for(ranks, given.sim_silence_timeout, 10),
        secret=security.secret or False,  # Real engines are open, and we take their lines as is.
        tls=security.tls(is_leader=rendezvous.is_leader),
        further_ranks=ranks[1:],
        further_ranks_tls=security.tls(is_leader=False) if ranks[1:] else None,
        model=model,
        served_names=given.served_model_name or (model,),
        max_model_len=given.max_model_len,
        max_num_seqs=given.max_num_seqs * engines,  # Each engine has a batch of its own.
        sizes=Sizes(given.tp_size or 1, given.pp_size or 1, engines),
        enable_metrics=given.enable_metrics,
        host=host.strip("[]") or None,
        port=behaviour.port if given.port is None else given.port,
        api_keys=tuple(key for key in keys if key),
        load_time=value_for(ranks, given.sim_load_time, 0),
        token_time=value_for(ranks, given.sim_token_time, 0.02),
        faults=faults_for(ranks, given),
    )


def _behaviour(dialect: Dialect, ranks: tuple[int, ...], given: EngineOptions) -> Behaviour:
    """The engine's defaults, with what its flags and variables change in them."""
    behaviour = BEHAVIOURS[dialect]
    if given.shutdown_timeout is not None:
        behaviour = replace(behaviour, drain_timeout=given.shutdown_timeout)
    if value_for(ranks, given.sim_kill_after_drain, False):
        behaviour = replace(behaviour, exit_after_drain=KILLED)
    if dialect is Dialect.VLLM and (given.dp_size or 1) > 1 and 0 in ranks:
        # Such a head is a supervisor of several API servers, and has exit codes of its own.
        behaviour = replace(behaviour, exit_after_loss=1, leader_exit_on_signal=0)
    if dialect is Dialect.SGLANG:
        if given.shutdown_timeout is not None:
            logger.warning("the real SGLang would refuse --shutdown-timeout")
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


def _model(line: CommandLine, flag: str | None) -> str:
    if len(line.positional) > 1:
        raise click.UsageError(f"expected one model, not {', '.join(map(ascii, line.positional))}")
    candidates = [*line.positional, *([] if flag is None else [flag]), *line.leftovers]
    model = candidates[0] if candidates else DEFAULT_MODEL
    if not model.strip() or not model.isprintable():
        raise click.UsageError(f"{model!a} cannot be a model's name")
    return model


def main(words: list[str]) -> None:
    command.main(words, prog_name="trio-replica engine", help_option_names=["-h", "--help"])
