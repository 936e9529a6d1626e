"""Holds one world to the promises of `promises.py`, and to those that only the search can see.

- The verdict is the first cause to reach the leader, which tells everybody before it hangs up.
- Every ending but `finished` cancels the body.
- A rank whose request to stop crosses `finished` keeps its own reason.
- Whenever something that the block waits for becomes true, an effect wakes it.
- Nothing is sent after a hang-up.

The search also checks that no state is stuck. When a rank is waiting for an assembly, an answer, a
verdict or a stop that is due, the "always" steps alone must be able to bring it. This finds endless
retrying as well as deadlock.
"""

import pickle

from msgspec import json

from tests.programs import promises
from tests.programs.promises import MISMATCH, Call, RankRecord, require
from trio_replica._core.member import Phase
from trio_replica._seats.worker import Unseated
from trio_replica._wire import messages as wire

from .memo import memo


def check_safety(processes, duplicated):
    _check_records(tuple([process.frozen_record for process in processes]), duplicated)


@memo
def thaw(frozen):
    """A witness's record, and the same in the terms of `promises.py`."""
    record = pickle.loads(frozen)
    # The leader never saw a request that crossed `finished`, so only this rank has its reason.
    finished = record.verdict and record.verdict.kind == "finished"
    stop_crossed = record.rank and finished and not record.heard_stop
    return record, RankRecord(
        rank=record.rank,
        own_attempt=record.attempt,
        attempt=record.assembled and record.assembled.attempt,
        collectives=tuple(Call(it.op, it.root, json.decode(it.value)) for it in record.calls),
        own_stop_reason=f"asked by {record.pid}" if record.asked_to_stop else None,
        stop_reason=None if stop_crossed else record.stop_reason,
        own_cause=record.own_cause,
        ending=record.ending,
    )


@memo
def _check_records(frozen_records, duplicated):
    everybody = [thaw(frozen) for frozen in frozen_records]
    for record, who in everybody:
        if record.refused:
            promises.check_refusal(who, has_rival=duplicated)
        if record.seated:
            _check_assembly(record, everybody)


def _check_assembly(leader, everybody):
    require(leader.assembled, "the leader enters when it assembles the replica")
    verdict = leader.verdict and (leader.verdict.kind, leader.verdict.rank)
    require(verdict == leader.first_cause, "the verdict is the first cause, and is given at once")

    nnodes, ranks, inside = len(leader.seated), [], []
    entered = [it for it, _ in everybody if it.assembled and it.assembled.id == leader.assembled.id]
    seats = dict(enumerate(leader.seated))
    promises.check_entry(nnodes, seats, [(record.rank, record.pid) for record in entered])
    for record, who in map(everybody.__getitem__, leader.seated):
        # A worker that missed `assembled` may since have entered with the next leader.
        if record.assembled and int(record.assembled.id, 16) != leader.pid:
            who = RankRecord(rank=record.rank, own_attempt=record.attempt)
        else:
            same = record.assembled in (None, leader.assembled)
            require(same, "all have the same id and attempt", who)
            inside.append((record, who))
        ranks.append(who)
    promises.check_attempt(nnodes, ranks)
    promises.check_stop(ranks)

    for record, who in inside:
        for turn, answer in enumerate(record.answers):
            promises.check_result(nnodes, ranks, who, turn, _result_of(answer))
        if not record.ending:
            continue
        promises.check_ending(nnodes, ranks, who, leader.verdict, hears_leader=bool(record.verdict))
        promises.check_loss(who, record.loss)
        if record.ending.kind != "finished":
            require(record.cancelled, "every ending but `finished` cancels the body", who)
        elif record.asked_to_stop:
            kept = record.stop_reason in {it.own_stop_reason for it in ranks} - {None}
            require(kept, "a stop that crosses `finished` keeps its reason", who)


def _result_of(answer):
    if isinstance(answer, wire.Result):
        return answer.value
    return MISMATCH if answer.reason == "mismatch" else answer


def undone(world):
    """What the protocol still owes somebody, if anything.

    It must be able to pay with no help from a body, a deadline or another fault.
    """
    live = [process for process in world.processes if process.live]
    nnodes = live[0].live.rules.me.nnodes if live else 0
    running = [process for process in live if process.phase is Phase.RUNNING]
    for process in live:
        if process.phase in (Unseated.CLAIMING, Phase.GIVING_UP, Phase.LEAVING):
            return f"{process} is {process.phase}, and waits for the leader's answer"
    if not running:
        leader = next((process for process in live if process.rank == 0), None)
        if leader and len({process.rank for process in live}) == nnodes:
            return "every rank is there, but the replica has not formed"
        for process in live:
            if process.phase is (Phase.DIALLING if leader else Phase.SEATED):
                return f"{process} is still {process.phase}"
        return None
    if len(running) < nnodes or len({it.record.assembled.id for it in running}) > 1:
        return f"{running[0]} works on in a replica that lacks a rank"
    records = [process.record for process in running]
    if all(len(record.calls) > len(record.answers) for record in records):
        return "every rank has called, and waits for an answer"
    if any(r.asked_to_stop for r in records) and any(r.stop_reason is None for r in records):
        return "a request to stop has not reached every rank"
    return None
