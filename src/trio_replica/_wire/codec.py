"""Bytes to lines to messages, and back.

Each message is one JSON object on one line, so that a person can read a conversation and a
shell script can hold one. TCP splits and joins bytes as it likes, so `LineBuffer` puts the lines
together again. Everything from a peer is checked here, once. The other modules can then trust
that a message has its fields, and that no line or value is large enough to exhaust memory.
"""

import msgspec

from .._events import RefusalReason
from .._util.text import clip
from . import limits
from . import messages as wire
from .losses import ProtocolError, Refusal
from .values import checked_encoding


class _Envelope(msgspec.Struct):
    """What the first message of every version of the protocol has in common."""

    type: str
    version: object = wire.VERSION


_encode_lines = msgspec.json.Encoder().encode_lines
_decoder = msgspec.json.Decoder(wire.AnyMessage)
_envelope_decoder = msgspec.json.Decoder(_Envelope)
_UNREADABLE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)
_FROM_A_DIALLER = ("hello", "proof", "join", "query", "call_off")


def encode(message: wire.Message) -> bytes:
    return _encode_lines([message])


def decode(line: bytes | bytearray) -> wire.Message:
    try:
        message: wire.Message = _decoder.decode(line)
    except _UNREADABLE as error:
        raise ProtocolError(f"an unreadable message ({clip(str(error), 200)})") from None
    # The leader passes these values on, so it must not take what it could not send.
    if type(message) is wire.Call and message.value != wire.NO_VALUE:
        # This is also a copy. The decoder's `Raw` would keep its whole line in memory.
        value = msgspec.Raw(_check_value("value", message.value, limits.MAX_LINE))
        return msgspec.structs.replace(message, value=value)
    if type(message) is wire.Leave and message.data is not None:
        _check_value("data", message.data, limits.MAX_FAILURE_DATA_BYTES)
    elif type(message) is wire.CallOff and message.cause is not None:
        _check_value("data", message.cause.data, limits.MAX_FAILURE_DATA_BYTES)
    elif type(message) is wire.Join and message.config:
        _check_value("config", message.config, limits.MAX_CONFIG_BYTES)
    return message


def _check_value(field: str, value: object, limit: int) -> bytes:
    try:
        text = checked_encoding(value)
    except (ValueError, *_UNREADABLE) as error:
        raise ProtocolError(f"a bad `{field}` ({clip(str(error), 200)})") from None
    if len(text) > limit:
        raise ProtocolError(f"a `{field}` of over {limit} bytes")
    return text


def decode_handshake(line: bytes | bytearray, *, from_leader: bool) -> wire.Message:
    """Decode, but look at the version first: another version's messages may look like anything."""
    try:
        envelope = _envelope_decoder.decode(line)
    except _UNREADABLE:
        return decode(line)  # Which fails too, and says why.
    if type(theirs := envelope.version) is int and theirs != wire.VERSION:
        leader, worker = (theirs, wire.VERSION) if from_leader else (wire.VERSION, theirs)
        raise Refusal(
            RefusalReason.VERSION,
            f"the leader speaks protocol version {leader} and the worker version {worker}",
        )
    try:
        return decode(line)
    except ProtocolError as error:
        if from_leader or envelope.type not in _FROM_A_DIALLER:
            raise
        # This dialler means to speak our protocol. Unless it is told, it will dial for ever.
        raise Refusal(
            RefusalReason.PROTOCOL, f"the worker sent, as its {envelope.type!r}, {error}"
        ) from None


class LineBuffer:
    """Collects bytes, split anywhere, and gives back lines of at most `limit` bytes."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.data = bytearray()
        self._searched = 0

    def feed(self, data: bytes) -> None:
        self.data += data

    def next_line(self) -> bytearray | None:
        while self.data:
            end = self.data.find(b"\n", self._searched)
            if (len(self.data) if end < 0 else end) > self.limit:
                raise ProtocolError(f"a line of over {self.limit} bytes")
            if end < 0:
                self._searched = len(self.data)
                break
            line = self.data[:end]
            del self.data[: end + 1]
            self._searched = 0
            if line and not line.isspace():
                return line
        return None
