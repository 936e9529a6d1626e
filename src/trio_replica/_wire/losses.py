"""The ways in which one connection can fail. `str()` of each says what was seen.

These never reach the user. Whether a failed connection is forgiven, or ends the replica and
becomes a `RankLost`, is for `Leader.lost` and `Worker.lost` to decide.
"""

from typing import ClassVar

from .._events import LossReason
from .._util.text import clip
from . import messages as wire
from .limits import MAX_DETAIL_CHARS


class PeerLost(Exception):
    reason: ClassVar[LossReason]


class Disconnected(PeerLost):
    """The stream ended, or was reset."""

    reason = LossReason.DISCONNECTED


class Silent(PeerLost):
    """The peer, or its host, did not speak in time."""

    reason = LossReason.SILENT


class ProtocolError(PeerLost):
    """The peer sent something that it may not."""

    reason = LossReason.PROTOCOL


class Refusal(ProtocolError):
    """The two sides can never work together, so dialling again would not help."""

    def __init__(self, reason: str, detail: str, cause: wire.Cause | None = None) -> None:
        super().__init__(detail)
        self.message = wire.Refused(wire.VERSION, reason, clip(detail, MAX_DETAIL_CHARS), cause)
