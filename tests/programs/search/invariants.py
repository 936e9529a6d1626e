"""The promises of the block, as checks on one world. Those about seats are in `record.py`."""

import pickle

from msgspec import json

from trio_replica import Ending
from trio_replica._protocol import messages as wire
from trio_replica._protocol.member import MemberPhase

from .memo import memo
from .record import Record, require


def check_safety(processes, duplicated):
    _check_records(tuple([process.frozen_record for process in processes]), duplicated)


@memo
def _check_records(frozen_records, duplicated):
    records = [_thaw(frozen) for frozen in frozen_records]
    for record in records:
        require(duplicated or not record.refused, "only a second live claimant is refused")
    for leader in records:
        if leader.seated:
            seated = [_within(leader, records[pid]) for pid in leader.seated]
            _check_entry(records, seated)
            _check_collectives(seated)
            _check_stop(seated)
            _check_endings(seated)


_thaw = memo(pickle.loads)


def _within(leader, record):
    """A worker that missed `assembled` may since have entered with the next leader."""
    elsewhere = record.assembled and int(record.assembled.id, 16) != leader.pid
    return Record(record.rank, record.pid, record.attempt) if elsewhere else record


def _check_entry(records, seated):
    assembled = seated[0].assembled
    require(assembled, "the leader enters when it assembles the replica")
    for record in records:
        if record.assembled and record.assembled.id == assembled.id:
            require(record is seated[record.rank], "only the holder of a seat enters")
    for record in seated:
        require(record.assembled in (None, assembled), "all have the same id and attempt")
    highest = max(record.attempt for record in seated)
    require(assembled.attempt == highest, "the attempt is the highest among all")


def _check_collectives(seated):
    for record in seated:
        for turn, answer in enumerate(record.answers):
            calls = [other.calls[turn] for other in seated if len(other.calls) > turn]
            require(len(calls) == len(seated), "a collective returns only when all have called")
            if len({call.op for call in calls}) > 1:
                mismatch = isinstance(answer, wire.CallFailed) and answer.reason == "mismatch"
                require(mismatch, "different collectives are a mismatch for all")
                continue
            values = [json.decode(call.value) for call in calls]
            expected = {"broadcast": values[calls[0].root], "all_gather": values}.get(calls[0].op)
            require(answer == wire.Result(expected), "a result is made of this turn's values")


def _check_stop(seated):
    reasons = {record.stop_reason for record in seated if not _stop_crossed(record)} - {None}
    asked = {f"asked by {record.pid}" for record in seated if record.asked_to_stop}
    require(len(reasons) <= 1 and reasons <= asked, "all get the same reason to stop")
    for record in seated:
        if record.asked_to_stop and record.ending and record.ending.kind == "finished":
            require(record.stop_reason in asked, "a stop that crosses `finished` keeps its reason")


def _stop_crossed(record):
    """The leader never saw this rank's request, so only this rank has its reason."""
    finished = record.verdict and record.verdict.kind == "finished"
    return record.rank and finished and not record.heard_stop


def _check_endings(seated):
    leader = seated[0]
    verdict = leader.verdict and (leader.verdict.kind, leader.verdict.rank)
    require(verdict == leader.first_cause, "the verdict is the first cause, and is given at once")
    for record in seated:
        if (ending := record.ending) is None:
            continue
        if record.verdict:
            require(ending == leader.verdict, "all that hear the leader report the same cause")
        else:
            own = (ending.kind, ending.rank) == (record.own_cause, record.rank)
            lost_leader = ending.rank == 0 and ending.kind in ("disconnected", "silent")
            require(own or lost_leader, "a rank that is cut off blames the leader or itself")
            require(ending.kind != "shutdown", "a shutdown needs the leader's word")
        if ending.kind == "finished":
            require(all(map(_done, seated)), "finish() returns only when all work is done")
        else:
            require(record.cancelled, "every ending but `finished` cancels the body")
        require(record.loss == _loss_due(record), _LOSS_RULE)


def _done(record):
    return record.own_cause == "left" or (record.calls and record.calls[-1].op == "finish")


_LOSS_RULE = "a block raises RankLost if, and only if, its work was cut short or a rank failed"


def _loss_due(record):
    ending = record.ending
    if ending.kind == "finished" and record.own_cause in ("raised", "cancelled"):
        return Ending(record.own_cause, record.rank, "")
    if ending.kind in ("finished", "shutdown") or ending.kind == record.own_cause == "left":
        return None
    return ending


def undone(world):
    """What the protocol still owes somebody, if anything.

    It must be able to pay with no help from a body, a deadline or another fault.
    """
    live = [process for process in world.processes if process.live]
    nnodes = live[0].live.member.me.nnodes if live else 0
    running = [process for process in live if process.phase is MemberPhase.RUNNING]
    for process in live:
        if process.phase in (MemberPhase.CLAIMING, MemberPhase.GIVING_UP, MemberPhase.LEAVING):
            return f"{process} is {process.phase}, and waits for the leader's answer"
    if not running:
        leader = next((process for process in live if process.rank == 0), None)
        if leader and len({process.rank for process in live}) == nnodes:
            return "every rank is there, but the replica has not formed"
        for process in live:
            if process.phase is (MemberPhase.DIALLING if leader else MemberPhase.SEATED):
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
