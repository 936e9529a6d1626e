"""For each parser, what must hold whatever bytes it is given, and a few inputs to start from.

- framing: the lines are the same at any split
- messages: a line is rejected or survives a round trip, and the leader's answers can be read
- addresses: the error is short and printable, or the result parses to itself
- Slurm host lists: an error, or one plain name that later entries do not change
"""

import contextlib
import itertools
import re

from msgspec import Raw

from trio_replica._admission.terms import check_same_config, check_same_job
from trio_replica._config.hostlist import first_host
from trio_replica._core.effects import Send
from trio_replica._seats.leader import SeatingLeader
from trio_replica._util.address import parse_address
from trio_replica._wire import limits
from trio_replica._wire import messages as wire
from trio_replica._wire.codec import LineBuffer, decode, decode_handshake, encode
from trio_replica._wire.losses import ProtocolError, Refusal

TOO_LONG = "a line was too long"


def lines_from(chunks, limit):
    buffer, lines = LineBuffer(limit), []
    try:
        for chunk in chunks:
            buffer.feed(chunk)
            while (line := buffer.next_line()) is not None:
                lines.append(bytes(line))
    except ProtocolError:
        lines.append(TOO_LONG)
    return lines


def expected_lines(stream, limit):
    *whole, unfinished = stream.split(b"\n")
    fitting = list(itertools.takewhile(lambda line: len(line) <= limit, whole))
    overflow = len(fitting) < len(whole) or len(unfinished) > limit
    return [line for line in fitting if line.strip()] + [TOO_LONG] * overflow


def framing(data):
    """The first byte is the limit, and the next three the sizes of the reads."""
    if len(data) < 4:
        return
    limit, sizes, stream = data[0], itertools.cycle(size + 1 for size in data[1:4]), data[4:]
    cuts = itertools.takewhile(len(stream).__gt__, itertools.accumulate(sizes))
    chunks = [stream[start:end] for start, end in itertools.pairwise([0, *cuts, None])]
    assert lines_from(chunks, limit) == expected_lines(stream, limit)


def messages(data):
    """A line is rejected, or survives a round trip; and what a leader answers can be read."""
    me = wire.Join(wire.VERSION, 0, 2, "leader", 1, 10.0, features=wire.FEATURES)
    leader = SeatingLeader(me, "id", seat_timeout=60, now=0)
    for peer, line in enumerate(data.split(b"\n"), 1):
        with contextlib.suppress(ProtocolError):
            decode_handshake(line, from_leader=False)
        try:
            message = decode(line)
        except ProtocolError:
            continue
        assert encode(message).count(b"\n") == 1
        assert decode(encode(message)) == message
        if isinstance(message, wire.Join) and not leader.over:
            with contextlib.suppress(Refusal):
                check_same_job(me, message)
                check_same_config(me, message)
                leader.join(peer, message, "10.0.0.1", 0)
        elif leader.links:
            leader.received(next(iter(leader.links.values())), line + b"\n", 0)
        if leader.ready:
            leader.enter(0)
            leader.services.collectives.call(leader, wire.Call("all_gather"), 0)
    for effect in leader.effects:
        if isinstance(effect, Send):
            assert len(effect.line) <= limits.MAX_LINE
            decode(effect.line)


def addresses(data):
    try:
        address = parse_address(data.decode(errors="surrogateescape"))
    except ValueError as error:
        assert str(error).startswith("bad address") and str(error).isprintable()
        assert len(str(error)) < 1000
        return
    assert 0 <= address.port <= 65535
    assert re.fullmatch(r"[\w.:%-]*", address.host, re.ASCII)
    assert parse_address(str(address)) == address
    address.host.encode("idna")  # As the resolver will.


def hostlists(data):
    text = data.decode(errors="surrogateescape")
    try:
        host = first_host(text)
    except ValueError as error:
        assert "Slurm" in str(error)
        return
    assert host and not re.search(r"[\[\],\s]", host)
    assert first_host(host) == first_host(f"{text.strip()},last[1-9]") == host


_JOIN = wire.Join(wire.VERSION, 1, 2, "node1", 7, 10.0, features=wire.FEATURES, address="10.0.0.2")
_NONCE = "0123456789abcdef" * 2
_MESSAGES = [
    wire.Hello(wire.VERSION, _NONCE, 1),
    wire.Challenge(wire.VERSION, _NONCE),
    wire.Proof(_NONCE),
    wire.Join(wire.VERSION, 1, 2, "node1", 7, 10.0, "job", 3, {"model": ["a", 1.5, None]}),
    wire.Seated(wire.VERSION, "node0", 7, 10.0),
    wire.Refused(wire.VERSION, "name", "another job"),
    wire.Report(1, "job", 3, "running", "id", 0, [wire.RankReport(0, "h", 7, "s", 0.5)], [(1, 2)]),
    wire.CallOff(wire.VERSION, 1, 2, "node1", "job", wire.Cause(1, "node1", 7, "stuck", [1])),
    wire.Roll(1, [(2, 5)]),
    wire.GiveUp(),
    wire.TimedOut([(2, 5)], ["a note"]),
    wire.Assembled("id", 0),
    wire.Call("all_gather", 0, Raw('{"a":[[1,-2.5e10,"\u00e9\\n",true]]}'.encode())),
    wire.Call("broadcast", 1, oversize=2**21),
    wire.Result([1, {"a": None}]),
    wire.CallFailed("mismatch", "who called what"),
    wire.Stop("a reason"),
    wire.Leave("raised", "MemoryError", {"code": 1}),
    wire.End("silent", 1, "node1", 7, "nothing was heard", [1]),
    wire.Who(),
    wire.Members([("node0", "10.0.0.1", 7)]),
    wire.Post([(0, 1)], Raw(b'{"a":[1]}'), "commands", 1),
    wire.Delivery(1, Raw(b"null"), None, 1),
    wire.Credit(0, 2**17, "commands"),
    wire.Part(b'{"type":"post"'),
    wire.Ping(1),
    wire.Hush(1.5),
]

TARGETS = {
    "framing": (framing, [b"\x10\x00\x03\x07one\n\n \r\ntwo\nand one that is far too long\n"]),
    "messages": (messages, [encode(_JOIN) + encode(message) for message in _MESSAGES]),
    "addresses": (
        addresses,
        [b"node0.svc:29600", b"tcp://[fe80::1%eth0]:1/", b"127.0.0.1", b" :0 ", b"::1:29600"],
    ),
    "hostlists": (hostlists, [b"node[001,007-015],host2", b"rack[0-63]_blade[0-41] a"]),
}
