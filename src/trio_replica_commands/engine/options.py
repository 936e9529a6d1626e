"""The flags of vLLM and SGLang that the simulated engine acts on."""

import re
from dataclasses import dataclass

import click

from trio_replica_commands.click_options import Command, Seconds, Security
from trio_replica_commands.plumbing import MAX_PORT

from .sim_options import SimOptions

DEFAULT_MODEL = "synthetic"
DEFAULT_MAX_MODEL_LEN = 32768

_MAX_ENGINES = 1024
_PORT = click.IntRange(0, MAX_PORT)
_SIZE = click.IntRange(min=1)


class EngineRefuses(click.UsageError):
    """A mistake that the real engine finds after its parser has run, and so exits with 1."""

    exit_code = 1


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
    enable_metrics: bool
    config: str | None
    tp_size: int | None
    pp_size: int | None
    pcp_size: int | None
    dp_size: int | None
    dp_local: int | None
    dp_start_rank: int | None
    dp_address: str | None
    dp_port: int | None
    dp_backend: str
    security: Security
    log_format: str


def _token_count(ctx: click.Context, param: click.Parameter, text: str) -> int:
    if text in ("auto", "-1"):
        return DEFAULT_MAX_MODEL_LEN
    units = {"": 1, "k": 1000, "K": 1024, "m": 1000**2, "M": 1024**2}
    match = re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]+)?)([kKmM]?)", text)
    if not match or (count := int(float(match[1]) * units[match[2]])) < 1:
        raise click.BadParameter(f"give a number of tokens, such as 8192 or 32K, not {text!a}")
    return count


_OPTIONS = [
    click.option(
        "--model",
        "--model-path",
        help=f"Must be the same on every rank.  [default: {DEFAULT_MODEL}]",
    ),
    click.option(
        "--served-model-name",
        multiple=True,
        metavar="NAME...",
        help="The model's names in the API.",
    ),
    click.option("--nnodes", "-n", type=click.IntRange(min=1), metavar="N", help="How many ranks."),
    click.option("--node-rank", "-r", type=int, metavar="N", help="This rank; 0 serves the API."),
    click.option("--master-addr", metavar="HOST", help="vLLM: the leader.  [default: 127.0.0.1]"),
    click.option(
        "--master-port", type=_PORT, metavar="PORT", help="vLLM: its port.  [default: 29501]"
    ),
    click.option("--headless", is_flag=True, help="vLLM: required of every rank but 0."),
    click.option(
        "--dist-init-addr", "--nccl-init-addr", metavar="HOST:PORT", help="SGLang: the leader."
    ),
    click.option(
        "--distributed-timeout-seconds",
        "--dist-timeout",
        "timeout",
        type=Seconds(forever=True),
        default=300,
        show_default=True,
        help="How long to wait for every rank to join.",
    ),
    click.option(
        "--host", help="Where to serve HTTP.  [default: all interfaces; SGLang: 127.0.0.1]"
    ),
    click.option(
        "--port", type=_PORT, metavar="PORT", help="The HTTP port.  [default: 8000; SGLang: 30000]"
    ),
    click.option(
        "--api-key", multiple=True, metavar="KEY...", help="Clients must send one of these."
    ),
    click.option(
        "--max-model-len",
        "--context-length",
        default=str(DEFAULT_MAX_MODEL_LEN),
        show_default=True,
        callback=_token_count,
        metavar="N",
        help="The most tokens in a prompt and its answer.",
    ),
    click.option(
        "--max-num-seqs",
        "--max-running-requests",
        type=click.IntRange(min=1),
        default=256,
        show_default=True,
        metavar="N",
        help="The size of a batch; further requests wait.",
    ),
    click.option(
        "--shutdown-timeout",
        type=Seconds(zero=True, forever=True),
        help="How long requests may run after SIGTERM.  [default: 0; SGLang: no limit]",
    ),
    click.option("--enable-metrics", is_flag=True, help="SGLang: without it, /metrics is 404."),
    click.option("--config", metavar="FILE", help="A YAML file of flags. The command line wins."),
    click.option(
        "--tensor-parallel-size",
        "-tp",
        "--tp-size",
        "--tp",
        "tp_size",
        type=_SIZE,
        metavar="N",
        help="--nnodes must divide the product of these sizes.",
    ),
    click.option(
        "--pipeline-parallel-size", "-pp", "--pp-size", "pp_size", type=_SIZE, metavar="N"
    ),
    click.option("--prefill-context-parallel-size", "-pcp", "pcp_size", type=_SIZE, metavar="N"),
    click.option(
        "--data-parallel-size",
        "-dp",
        "dp_size",
        type=click.IntRange(1, _MAX_ENGINES),
        metavar="N",
        help="vLLM: how many engines, on all nodes together.",
    ),
    click.option(
        "--data-parallel-size-local",
        "-dpl",
        "dp_local",
        type=click.IntRange(min=0),
        metavar="N",
        help="How many of them are on this node.  [default: all]",
    ),
    click.option(
        "--data-parallel-start-rank",
        "-dpr",
        "dp_start_rank",
        type=click.IntRange(min=0),
        metavar="N",
        help="The first engine of this --headless node.  [default: 0]",
    ),
    click.option(
        "--data-parallel-address",
        "-dpa",
        "dp_address",
        metavar="HOST",
        help="The head.  [default: --master-addr]",
    ),
    click.option(
        "--data-parallel-rpc-port",
        "-dpp",
        "dp_port",
        type=click.IntRange(1, MAX_PORT),
        metavar="PORT",
        help="Its port.  [default: 29550]",
    ),
    click.option(
        "--data-parallel-backend",
        "-dpb",
        "dp_backend",
        type=click.Choice(["mp", "ray"]),
        default="mp",
        show_default=True,
        help="With ray, the head waits for no worker.",
    ),
]


def engine_options(command: Command) -> Command:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command
