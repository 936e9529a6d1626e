"""Bytes to lines to messages, and back."""

from typing import cast

import msgspec

from .._events import RefusalReason
from .._util.text import clip
from . import limits
from . import messages as wire
from .values import json_copy, json_size


class ProtocolError(Exception):
    """The peer sent something that it may not."""


class Refusal(Exception):
    """The two sides can never work together."""

    def __init__(self, reason: str, detail: str) -> None:
        super().__init__(detail)
        self.message = wire.Refused(wire.VERSION, reason, clip(detail, limits.MAX_DETAIL_CHARS))


class _Versioned(msgspec.Struct):
    """What the first message of every version of the protocol has in common."""

    type: str
    version: int = wire.VERSION


_encoder = msgspec.json.Encoder()
_decoder = msgspec.json.Decoder(wire.AnyMessage)
_version_decoder = msgspec.json.Decoder(_Versioned)
_UNREADABLE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)


def encode(message: wire.Message) -> bytes:
    return _encoder.encode(message) + b"\n"


def decode(line: bytes | bytearray) -> wire.Message:
    try:
        message = cast(wire.Message, _decoder.decode(line))
    except _UNREADABLE as error:
        raise ProtocolError(f"an unreadable message ({clip(str(error), 200)})") from None
    # The leader passes these values on, so it must not take what it could not send.
    if isinstance(message, wire.Call) and message.value is not None:
        _check_value(message.value, limits.MAX_LINE)
    elif isinstance(message, wire.Leave):
        _check_value(message.data, limits.MAX_FAILURE_DATA_BYTES)
    elif isinstance(message, wire.Join):
        _check_value(message.config, limits.MAX_CONFIG_BYTES)
    return message


def _check_value(value: object, limit: int) -> None:
    try:
        size = json_size(json_copy(value))
    except ValueError as error:
        raise ProtocolError(clip(str(error), 200)) from None
    if size > limit:
        raise ProtocolError(f"a value of over {limit} bytes")


def decode_handshake(line: bytes | bytearray, *, from_leader: bool) -> wire.Message:
    """Decode, but look at the version first: another version's messages may look like anything."""
    try:
        theirs = _version_decoder.decode(line).version
    except _UNREADABLE:
        theirs = wire.VERSION
    if theirs != wire.VERSION:
        leader, worker = (theirs, wire.VERSION) if from_leader else (wire.VERSION, theirs)
        raise Refusal(
            RefusalReason.VERSION,
            f"the leader speaks protocol version {leader} and the worker version {worker}",
        )
    return decode(line)


class LineBuffer:
    """Collects bytes, split anywhere, and gives back lines of at most `limit` bytes."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._data = bytearray()
        self._searched = 0

    def feed(self, data: bytes) -> None:
        self._data += data

    def next_line(self) -> bytearray | None:
        while self._data:
            end = self._data.find(b"\n", self._searched)
            if (len(self._data) if end < 0 else end) > self.limit:
                raise ProtocolError(f"a line of over {self.limit} bytes")
            if end < 0:
                self._searched = len(self._data)
                break
            line = self._data[:end]
            del self._data[: end + 1]
            self._searched = 0
            if line and not line.isspace():
                return line
        return None
