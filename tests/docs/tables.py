"""The tables and state diagrams of the specification, read from the code.

The specification gives the core first, and then each layer. Whatever is not listed here as a
layer's is the core's, so a new message, field or limit always appears somewhere.
"""

import re
import types
import typing
from functools import partial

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
# In the order of the page. These are messages, fields of the core's messages, and limits.
_LAYERS = {
    "core": "",
    "features": "join.features seated.features wait.features assembled.lacking",
    "members": "who members join.address assembled.address",
    "channels": "post delivery credit part MAX_CHANNELS MAX_ADDRESSEE_BYTES",
    "seats": "standby seat spare notice end.leaving join.ticket join.prefers join.previous "
    "join.found_port_taken join.time_left join.last_in_line MAX_SPARES MAX_FREE_RANGES",
    "final": "call_off refused.cause",
    "status": "query report MAX_WAITING_QUESTIONS MAX_ANSWER_BYTES MAX_REPORT_LINE",
}
_LAYER = {name: layer for layer, names in _LAYERS.items() for name in names.split()}
_SEATS_STATES = ("standing_by", "spare")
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
    "MAX_HANDSHAKE_LINE": "A line, up to and including the answer to `join`",
    "MAX_LINE": "A line after that",
    "MAX_REPORT_LINE": "The line of a `report`",
}
MESSAGES = {kind.__struct_config__.tag: kind for kind in typing.get_args(wire.AnyMessage)}
OBJECTS = (wire.Previous, wire.Cause, wire.RankReport, wire.SpareReport, wire.Response)


def layer_of(name):
    """`name` is a message, a limit, or `message.field`."""
    return _LAYER.get(name) or _LAYER.get(name.partition(".")[0], "core")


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


def _fields(struct, layer=None):
    fields = []
    for field in msgspec.structs.fields(struct):
        if layer and layer_of(f"{struct.__struct_config__.tag}.{field.encode_name}") != layer:
            continue
        fields.append(f"`{field.encode_name}`: {_type_name(field.type)}")
        if not field.required:
            factory = field.default_factory
            default = field.default if factory is msgspec.NODEFAULT else factory()
            fields[-1] += f" = `{msgspec.json.encode(default).decode()}`"
    return "<br>".join(fields)


def _message_table(layer):
    head = ("`type`", "Sent by", "Fields")
    own, extended = [], []
    for tag, kind in MESSAGES.items():
        fields = _fields(kind, layer)
        if layer_of(tag) == layer:
            meaning = [kind.__doc__] if layer == "core" else []  # A layer's text is right below.
            own.append((f"`{tag}`", _SENDER[tag], fields, *meaning))
        elif fields:
            extended.append((f"`{tag}` gains", _SENDER[tag], fields))
    return _table((*head, "Meaning") if layer == "core" else head, *own, *extended)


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


def _type_table(layer):
    """The types that this layer is the first to use."""
    rows = [(name, _values(kind)) for name, kind in _NAMED_TYPES.items()]
    rows += [(kind.__name__, "an object with<br>" + _fields(kind)) for kind in OBJECTS]

    def first_user(name):
        return next(each for each in _LAYERS if re.search(rf"\b{name}\b", _field_types(each)))

    rows = [row for row in rows if first_user(row[0]) == layer]
    return _table(("Type", "Values"), *rows) if rows else ""


def _field_types(layer):
    return " ".join(_fields(kind, layer) for kind in MESSAGES.values())


def limit_table(layer):
    rows = []
    for name, value in vars(limits).items():
        if name.startswith("MAX_") and layer_of(name) == layer:
            unit = " bytes" if name.endswith(("_BYTES", "_LINE")) else ""
            rows.append((_LIMITS[name], f"{int(value):,}{unit}"))
    return _table(("What", "At most"), *rows) if rows else ""


def layer_tables(layer):
    """The core's limits have a section of their own."""
    tables = [_message_table(layer), _type_table(layer), layer != "core" and limit_table(layer)]
    return "\n\n".join(filter(None, tables))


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
    rows["dialler's text"] = f"trio-replica 1 dialler 1 {hello.nonce} {challenge.nonce}"
    for side in typing.get_args(handshake.Side):
        rows[f"{side}'s mac"] = handshake.prove(b"swordfish", side, hello, challenge).mac
    return "```text\n" + "".join(f"{name:<17}{value}\n" for name, value in rows.items()) + "```"


def _state_diagram(moves, start):
    """`moves` are (from, move, to). Those that lead nowhere new are left to the table."""
    edges = {}
    for before, move, after in moves:
        if before != after:
            edges.setdefault((before, after), []).append(move)
    lines = ["direction TB", f"[*] --> {start}"]
    lines += [f"{a} --> {b}: {', '.join(labels)}" for (a, b), labels in edges.items()]
    return "```mermaid\nstateDiagram-v2\n" + "".join(f"    {line}\n" for line in lines) + "```"


def _name(move):
    return move if isinstance(move, str) else move.__struct_config__.tag


def _moves():
    """Once `assembled` has come, the core hands a service's messages on without a move."""
    traffic = ["stop", "delivery", "credit", "members"]
    services = dict.fromkeys(["running", "leaving"], ("result", "call_failed", *traffic))
    services["giving_up"] = traffic
    for phase, moves in worker.MOVES.items():
        yield from ((phase, _name(move), after) for move, after in moves.items())
        yield from ((phase, name, phase) for name in services.get(phase, ()))


def worker_states(*, core):
    moves = [
        (before, move, after)
        for before, move, after in _moves()
        if core == (before not in _SEATS_STATES and layer_of(move) == "core")
    ]
    stays = {}
    for before, move, after in moves:
        if before == after:
            stays.setdefault(before, []).append(f"`{move}`")
    rows = [(phase, ", ".join(names)) for phase, names in stays.items()]
    table = _table(("In state", "These do not change the state"), *rows)
    return f"{_state_diagram(moves, 'dialling')}\n\n{table}"


def question_timer():
    return f"After {timers.QUESTION_SECONDS:g} s, the leader stops waiting and reports a `problem`."


TABLES = {
    **{f"{layer}-messages": partial(layer_tables, layer) for layer in _LAYERS},
    "core-limits": partial(limit_table, "core"),
    "core-timers": timer_table,
    "core-states": partial(worker_states, core=True),
    "feature-states": partial(worker_states, core=False),
    "question-timer": question_timer,
    "proof": proof_example,
}
