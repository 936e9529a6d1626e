"""The body of an error response, in each engine's shape."""

from http import HTTPStatus
from typing import Any

import msgspec

from trio_replica_commands.http import JSON, HTTPError

from .dialects import Dialect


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
    return JSON, msgspec.json.encode(_body(dialect, error))


def _body(dialect: Dialect, error: HTTPError) -> dict[str, Any]:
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
