"""Channels in the search: what the ranks send, and the promises that concern several of them.

`talker.py` has the part of one process.

The limits are so small that one message uses up a sender's allowance and fills the window, and a
slightly longer one goes in parts. The promises are these:

- No verdict but `finished` waits for a message, and nor does the news of a worker's failure.
- A task is woken when there is a message, a reply or room for it.
- Nobody is stuck. The system's own steps must bring every message that was sent, room for a reply,
  room for a sender whose addressees have read everything, and the end of the leader's deliveries.
"""

import contextlib
from typing import NamedTuple
from unittest import mock

from tests.programs import promises
from trio_replica._core.member import Phase
from trio_replica._services import channels, pacing

from .invariants import thaw
from .memo import memo

_OVERHEAD = 128  # what a message costs beside its value, as docs/protocol/specification.md says


class Letter(NamedTuple):
    sender: int
    to: tuple[int, ...]
    channel: str = "a"
    asks: bool = False
    padding: int = 0


class Talk(NamedTuple):
    """Each rank sends its own letters, in this order. The limits replace the real ones."""

    letters: tuple[Letter, ...]
    allowance: int = 100  # One short message uses it up,
    window: int = 40  # and this too.
    part: int = 100
    deaf: tuple[int, ...] = ()  # the ranks that never read
    cancels: bool = False  # whether an `ask` may be cancelled


@contextlib.contextmanager
def limits_of(talk):
    """With the real limits, it would take far too many messages to make a sender wait."""
    if talk is None:
        yield
        return
    with (
        mock.patch.object(channels, "allowance", lambda nnodes: talk.allowance),
        mock.patch.multiple(pacing, WINDOW_BYTES=talk.window, PART_BYTES=talk.part),
    ):
        yield


def check_safety(processes, talk):
    if talk is not None:
        _check_records(tuple([process.frozen_record for process in processes]), talk)


def _sent_to(talk, sender, rank, channel):
    """The numbers of the letters, each with how many collectives were called before it."""
    return {
        number: turn
        for number, turn in sender.sent
        if rank in talk.letters[number].to and talk.letters[number].channel == channel
    }


def _paths(talk, records):
    """For each sender, addressee and channel: what was sent, and what of it is there or read."""
    for sender, rank, channel in {
        (letter.sender, rank, letter.channel) for letter in talk.letters for rank in letter.to
    }:
        sender, addressee = records[sender], records[rank]
        if addressee.got is not None:  # Or else it has died.
            got = [n for *path, n in addressee.got if path == [sender.rank, channel]]
            yield sender, addressee, _sent_to(talk, sender, rank, channel), got


@memo
def _check_records(frozen_records, talk):
    records, ranks = zip(*map(thaw, frozen_records), strict=True)
    failed = records[0].verdict and records[0].verdict.kind != "finished"
    for sender, addressee, sent, got in _paths(talk, records):
        origin, who = ranks[sender.pid], ranks[addressee.pid]
        # A rank sends its letters in the order of their numbers.
        awaited = {
            n: promises.Sent(number=n, sender=origin, sent_before=n + 1, after_turn=turn)
            for n, turn in sent.items()
        }
        for number in got:
            promises.check_arrival(awaited.values(), who, awaited.get(number), sender.rank)
            del awaited[number]
        results = 0 if failed else len(addressee.answers)
        finished = addressee.verdict and addressee.verdict.kind == "finished"
        promises.check_nothing_is_late(awaited.values(), who, results=results, finished=finished)
        unread = [talk.letters[number] for number in sent if number not in addressee.taken]
        held = sum(letter.padding + _OVERHEAD for letter in unread[:-1])
        promises.check_backlog(who, held, talk.allowance)


def undone(processes, talk):
    """What is owed on the channels of a replica that has all its ranks."""
    if talk is None or not processes[0].live:
        return None
    if processes[0].live.rules.is_delivering:
        return "the leader is still delivering"
    if any(process.phase is not Phase.RUNNING for process in processes):
        return None
    return _undone(tuple(processes), talk)


def _undone(processes, talk):
    records = [process.record for process in processes]
    for sender, addressee, sent, got in _paths(talk, records):
        if len(got) < len(sent):
            return f"a message from rank {sender.rank} has not reached rank {addressee.rank}"
    for process in processes:
        talker, record = process.live.talker, process.record
        if talker.owes_a_reply and not talker.can_reply():
            return f"{process} cannot reply, though no reply needs reading"
        if (letter := talker.next_letter) and not talker.can_send():
            sent = {rank: _sent_to(talk, record, rank, letter.channel) for rank in letter.to}
            if all({*sent[rank]} <= {*records[rank].taken} for rank in sent):
                return f"{process} cannot send, though its addressees have read everything"
        asked = talker.asked
        if asked is not None and all(asked in records[r].replied for r in talk.letters[asked].to):
            return f"{process} still waits in ask(), though all have replied"
    return None
