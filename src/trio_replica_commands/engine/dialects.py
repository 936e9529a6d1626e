"""How vLLM 0.35.0 and SGLang 1.0.1 differ in starting, serving, refusing a request and ending.

Several of these values are surprising. They are the real engines', and a supervisor that is
tested against kinder ones would fail in production. The routes of each are listed in `api`.

In one way we are kinder on purpose. A real vLLM is slow to notice that a node is lost, where our
ranks fail together unless they are given --sim-hang-on-loss. Ours also exit at once after a drain,
where a pipeline-parallel vLLM worker took 14 s, and SGLang looks at its drain only every 5 s.
"""

import math
from dataclasses import dataclass
from enum import StrEnum
from http import HTTPStatus
from typing import Any

import msgspec

from ..http import JSON, HTTPError

# An exit code below 0 means that the process dies of that signal, as in `subprocess`.
KILLED = -9
INTERRUPTED = -2


class Dialect(StrEnum):
    VLLM = "vLLM"
    SGLANG = "SGLang"


@dataclass(frozen=True, kw_only=True)
class Behaviour:
    """The real engine's defaults. A flag or a variable may replace some of them."""

    version: str
    host: str  # empty for all interfaces
    port: int
    worker_has_port: bool

    checks_requests_strictly: bool  # the model's name, and `stream_options` without `stream`
    running_usage_needs_include: bool  # `continuous_usage_stats` needs `include_usage`
    health_timeout: float  # how long a health check that does work waits for a step
    health_generates: bool  # whether `/health` does that work too

    step_timeout: float  # how long a leader that has not noticed a loss waits for a step

    drain_timeout: float
    serves_while_draining: bool
    second_sigint_aborts: bool
    reports_aborts: bool  # with an error; otherwise a client only sees its connection close
    worker_ignores_sigterm: bool  # once it has loaded

    exit_after_drain: int
    exit_after_loss: int
    exit_after_failed_start: int
    # After a signal that starts no drain. `None` means to die of that signal.
    leader_exit_on_signal: int | None
    worker_exit_on_signal: int | None


BEHAVIOURS = {
    Dialect.VLLM: Behaviour(
        version="0.35.0",
        host="",
        port=8000,
        worker_has_port=False,
        checks_requests_strictly=True,
        running_usage_needs_include=True,
        health_timeout=20,
        health_generates=False,
        step_timeout=300,
        drain_timeout=0,
        serves_while_draining=False,
        second_sigint_aborts=False,
        reports_aborts=True,
        worker_ignores_sigterm=False,
        exit_after_drain=0,
        exit_after_loss=0,  # Its HTTP server stops in good order, and nothing sets a code.
        exit_after_failed_start=1,
        leader_exit_on_signal=INTERRUPTED,  # While it starts, SIGTERM raises KeyboardInterrupt.
        worker_exit_on_signal=0,
    ),
    Dialect.SGLANG: Behaviour(
        version="1.0.1",
        host="127.0.0.1",
        port=30000,
        worker_has_port=True,
        checks_requests_strictly=False,
        running_usage_needs_include=False,
        health_timeout=20,
        health_generates=True,
        step_timeout=300,
        drain_timeout=math.inf,
        serves_while_draining=True,
        second_sigint_aborts=True,
        reports_aborts=False,
        worker_ignores_sigterm=True,
        exit_after_drain=0,
        exit_after_loss=KILLED,  # It kills its whole process tree, itself included.
        exit_after_failed_start=KILLED,
        leader_exit_on_signal=None,
        worker_exit_on_signal=None,
    ),
}


class ApiError(HTTPError):
    """`kind` and `param` become the body's `type` and `param`."""

    def __init__(
        self,
        message: str,
        *,
        status: int = 400,
        kind: str = "BadRequestError",
        param: str | None = None,
    ) -> None:
        super().__init__(status, message)
        self.kind = kind
        self.param = param


class EngineFailed(ApiError):
    def __init__(self, message: str) -> None:
        super().__init__(message, status=500, kind="InternalServerError")


def render_error(dialect: Dialect, error: HTTPError) -> tuple[str, bytes]:
    return JSON, msgspec.json.encode(_error_body(dialect, error))


def _error_body(dialect: Dialect, error: HTTPError) -> dict[str, Any]:
    if isinstance(error, ApiError):
        kind, param = error.kind, error.param
    elif error.status == 401:
        return {"error": error.message}
    elif error.status in (404, 405):
        return {"detail": error.message}  # In both engines, the web framework answers these.
    else:
        kind, param = HTTPStatus(error.status).phrase, None
    details = {"message": error.message, "type": kind, "param": param, "code": error.status}
    return {"error": details} if dialect is Dialect.VLLM else {"object": "error", **details}
