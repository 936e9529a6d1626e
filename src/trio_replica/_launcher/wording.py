"""The launcher's words: "node 1" is a launcher, "RANK 3" is a child, and settings are flags.

The library calls each of its processes a rank, and its advice names Python arguments. Someone who
runs a launcher has never seen those, and takes "rank 1" for the child whose RANK is 1.
"""

import logging
import re
from collections.abc import Iterable

from trio_replica import LossReason, RankLost, format_ranks, printable

_LOSSES = {
    LossReason.DISCONNECTED: (
        "disconnected",
        "Its launcher was probably killed: see its log, and its host's for an out-of-memory kill.",
    ),
    LossReason.SILENT: (
        "went silent",
        "Its host is down, frozen or cut off. If it is only slow, raise --silence-timeout.",
    ),
    LossReason.CANCELLED: ("left", "See its log."),
    LossReason.LEFT: ("left", "See its log."),
    LossReason.PROTOCOL: ("broke the protocol", "Check that all nodes run compatible releases."),
}

# Each has a space or a quote in it, so none can be part of an address.
_PHRASES = {
    "all ranks": "all nodes",
    "another rank": "another node",
    "every rank": "every node",
    "this rank": "this node",
    "ranks joined": "nodes joined",
    "nnodes is": "--nnodes is",
    "the same nnodes": "the same --nnodes",
    "to nnodes - 1": "to --nnodes minus 1",
    "the same name": "the same --name",
    "aise the timeout": "aise --timeout",
    "one node rank 0": "one node --rank 0",
    'rank="auto"': "--rank auto",
    "A process without a rank": "A node without a rank",
    "a process without a seat": "a node without a seat",
    "this process had": "this node had",
    "another process on this host": "another launcher on this host",
    "a scope around its block was cancelled": "its launcher was stopped",
    "its block ended": "its launcher ended",
    "(raised, at": "(a failure, at",
    "`addr`": "--addr",
    "`bind`": "--bind",
}
# The library quotes what a user wrote, and puts a host's own name in brackets with the pid.
_THEIRS = r"""(?<!\w)'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|\([^()]*, pid \d+\)"""
_A_RANK = r"(?<![\w.-])rank(?=s? \d)"
_WORDS = re.compile("|".join([_THEIRS, _A_RANK, *map(re.escape, _PHRASES)]))


def reword(text: str) -> str:
    """Put a message of the library's in our words. Never give it a child's or a user's own text."""
    return _WORDS.sub(
        lambda found: "node" if found[0] == "rank" else _PHRASES.get(found[0], found[0]), text
    )


def reword_record(record: logging.LogRecord) -> bool:
    """A logging filter that rewords the library's records, and lets everything through."""
    if record.name == "trio_replica" and (hasattr(record, "event") or hasattr(record, "sources")):
        record.msg, record.args = "%s", (reword(record.getMessage()),)
    return True


def describe_loss(lost: RankLost) -> str:
    who = f"node {lost.rank} ({printable(lost.host)}, pid {lost.pid})"
    detail = printable(lost.detail).strip()
    if lost.reason == LossReason.RAISED:  # The detail is that node's own, so it stays as it is.
        return f"{who} failed: {detail}" if detail else f"{who} failed. See its log."
    verb, advice = _LOSSES[lost.reason]
    return f"{who} {verb}{': ' if detail else ''}{reword(detail).removesuffix('.')}. {advice}"


def name_nodes(ranks: Iterable[int]) -> str:
    ranks = list(ranks)
    return f"node{'' if len(ranks) == 1 else 's'} {format_ranks(ranks)}"
