"""The tables and state diagrams of the specification, read from the code."""

import types
import typing

import msgspec

from trio_replica._admission import handshake
from trio_replica._seats import worker
from trio_replica._wire import limits, timers
from trio_replica._wire import messages as wire

_SENDERS = {
    "dialler": "hello query",
    "worker": "join call_off give_up call leave notice who post",
    "leader": "challenge seated wait standby retry refused report roll timed_out assembled "
    "result call_failed end seat spare members delivery",
    "both": "proof stop credit part beat ping pong hush",
}
_SENDER = {tag: sender for sender, tags in _SENDERS.items() for tag in tags.split()}
_NAMED_TYPES = {
    name: alias
    for name, alias in vars(wire).items()
    if typing.get_origin(alias) in (typing.Annotated, list)
}
_LIMITS = {
    "MAX_RANK": "The highest rank",
    "MAX_SPARES": "Spares that a leader holds",
    "MAX_WAITING_QUESTIONS": "Questions that wait for the leader's program",
    "MAX_FREE_RANGES": "Ranges in `free` or `leaving`",
    "MAX_SECONDS": "Any number of seconds",
    "MAX_NESTING": "Arrays and objects within each other, in a `value`, `data` or `config`",
    "MAX_NAME_CHARS": "Characters in a Name",
    "MAX_DETAIL_CHARS": "Characters in a Detail",
    "MAX_RESULT_BYTES": "The `value` of a `result` or a `post`",
    "MAX_CONFIG_BYTES": "The `config` of a `join`",
    "MAX_FAILURE_DATA_BYTES": "The `data` of a `leave` or an `end`",
    "MAX_ANSWER_BYTES": "The `answer` in a `report`",
    "MAX_CHANNELS": "Channels that one rank sends on",
    "MAX_ADDRESSEE_BYTES": "The `to` of a `post`, if its `value` is of the largest size",
    "MAX_HANDSHAKE_LINE": "A line, up to and including `seated`, `wait` or `standby`",
    "MAX_LINE": "A line after that",
    "MAX_REPORT_LINE": "The line of a `report`",
}
MESSAGES = {kind.__struct_config__.tag: kind for kind in typing.get_args(wire.AnyMessage)}
OBJECTS = (wire.Previous, wire.Cause, wire.RankReport, wire.SpareReport, wire.Response)


def _table(*rows):
    head, *body = ["| " + " | ".join(row) + " |" for row in rows]
    return "\n".join([head, "|" + "---|" * len(rows[0]), *body])


def _type_name(kind):
    for name, alias in _NAMED_TYPES.items():
        if kind == alias:
            return name
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is typing.Annotated:  # The table of limits has the bound.
        return _type_name(arguments[0])
    if origin in (typing.Union, types.UnionType):
        return " or ".join(map(_type_name, arguments))
    if origin is typing.Literal:
        return " / ".join(f"`{word}`" for word in arguments)
    if origin is list:
        return f"array of {_type_name(arguments[0])}"
    if origin is tuple:
        return f"[{', '.join(map(_type_name, arguments))}]"
    if origin is dict and arguments[1] is not typing.Any:
        return f"object of {_type_name(arguments[1])}"
    plain = {int: "integer", dict: "object", types.NoneType: "null", bytes: "base64"}
    plain |= {bool: "boolean", typing.Any: "any JSON", msgspec.Raw: "any JSON"}
    return plain.get(origin or kind) or kind.__name__


def _fields(struct):
    fields = []
    for field in msgspec.structs.fields(struct):
        fields.append(f"`{field.encode_name}`: {_type_name(field.type)}")
        if not field.required:
            factory = field.default_factory
            default = field.default if factory is msgspec.NODEFAULT else factory()
            fields[-1] += f" = `{msgspec.json.encode(default).decode()}`"
    return "<br>".join(fields)


def message_table():
    return _table(
        ("`type`", "Sent by", "Fields", "Meaning"),
        *((f"`{t}`", _SENDER[t], _fields(kind), kind.__doc__) for t, kind in MESSAGES.items()),
    )


def _values(kind):
    if kind == wire.Ranges:
        return "an array of `[first, last]` pairs of Ranks, both ends included"
    base, meta = typing.get_args(kind)
    if kind == wire.Features:
        return f"an array of at most {meta.max_length} Names"
    if meta.pattern:
        return "a string that matches `" + meta.pattern.replace(r"\Z", "$") + "`"
    if base is str:
        return f"a string of at most {meta.max_length:,} characters"
    least = f"from {meta.ge}" if meta.gt is None else f"above {meta.gt}, up"
    return f"{'an integer' if base is int else 'a number'} {least} to {int(meta.le):,}"


def type_table():
    return _table(
        ("Type", "Values"),
        *((name, _values(kind)) for name, kind in _NAMED_TYPES.items()),
        *((kind.__name__, "an object with<br>" + _fields(kind)) for kind in OBJECTS),
    )


def limit_table():
    rows = []
    for name, value in vars(limits).items():
        if name.startswith("MAX_"):
            unit = " bytes" if name.endswith(("_BYTES", "_LINE")) else ""
            rows.append((_LIMITS[name], f"{int(value):,}{unit}"))
    return _table(("What", "At most"), *rows)


def timer_table():
    return _table(
        ("Timer", "Seconds", "When it runs out"),
        (
            "A worker's dial: to look up the leader's name and connect",
            f"{timers.DIAL_SECONDS:g}",
            "it starts another dial beside that one",
        ),
        (
            "A worker's wait for each of the leader's answers in the handshake",
            f"{timers.ANSWER_SECONDS:g}, or its `silence_timeout` if that is longer",
            "it closes and dials again, and waits twice as long next time",
        ),
        (
            "The leader's wait for a dialler's first line",
            f"{timers.HANDSHAKE_SECONDS:g}",
            "it closes",
        ),
        (
            "The leader's wait for each later line of a handshake",
            f"{timers.HANDSHAKE_SECONDS:g}, or its `silence_timeout` if that is longer",
            "it closes",
        ),
        (
            "A question's wait for the leader's program",
            f"{timers.QUESTION_SECONDS:g}",
            "the leader sends the `report`, with a `problem`",
        ),
        (
            "Roll call, while ranks are missing",
            f"{timers.FIRST_REMINDER_SECONDS:g}, then every {timers.REMINDER_SECONDS:g}",
            "the leader sends `roll`",
        ),
        (
            "The goodbye: from a rank's last message, or from the peer's last progress",
            f"{timers.GOODBYE_SECONDS:g}, and at most its `silence_timeout` in all",
            "it closes",
        ),
    )


def proof_example():
    hello = wire.Hello(wire.VERSION, "0123456789abcdef" * 2, 1)
    challenge = wire.Challenge(wire.VERSION, "fedcba9876543210" * 2)
    rows = {"secret": "swordfish", "rank": 1, "hello nonce": hello.nonce}
    rows["challenge nonce"] = challenge.nonce
    for side in typing.get_args(handshake.Side):
        rows[f"{side}'s mac"] = handshake.prove(b"swordfish", side, hello, challenge).mac
    return "```text\n" + "".join(f"{name:<17}{value}\n" for name, value in rows.items()) + "```"


def _state_diagram(moves, direction):
    """`moves` are (from, move, to). Those that lead nowhere new are left to the table."""
    edges = {}
    for before, move, after in moves:
        if before != after:
            edges.setdefault((before, after), []).append(move)
    lines = [f"direction {direction}", f"[*] --> {moves[0][0]}"]
    lines += [f"{a} --> {b}: {', '.join(labels)}" for (a, b), labels in edges.items()]
    return "```mermaid\nstateDiagram-v2\n" + "".join(f"    {line}\n" for line in lines) + "```"


def _name(move):
    return move if isinstance(move, str) else move.__struct_config__.tag


def worker_states():
    moves = [
        (phase, _name(move), after)
        for phase, moves in worker.MOVES.items()
        for move, after in moves.items()
    ]
    return _state_diagram(moves, "TB")


def worker_stays():
    """Once `assembled` has come, the core hands a service's messages on without a move."""
    traffic = ["stop", "delivery", "credit", "members"]
    services = dict.fromkeys(["running", "leaving"], ("result", "call_failed", *traffic))
    services["giving_up"] = traffic
    rows = []
    for phase, moves in worker.MOVES.items():
        stays = [_name(move) for move, after in moves.items() if after == phase]
        stays += services.get(phase, ())
        if stays:
            rows.append((phase, ", ".join(f"`{name}`" for name in stays)))
    return _table(("In state", "These do not change the state"), *rows)


TABLES = {
    "messages": message_table,
    "types": type_table,
    "limits": limit_table,
    "timers": timer_table,
    "proof": proof_example,
    "worker-states": worker_states,
    "worker-stays": worker_stays,
}
