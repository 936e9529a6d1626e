"""Which children stand out, when none has failed with an error of its own."""

from collections.abc import Iterator, Sequence

from trio_replica_commands.plumbing import clip

from ..diagnosis.facts import NOT_STARTED, Blame, ChildFacts, Stacks, Suspect
from ..stacks.groups import group_ranks, odd_ranks
from ..stacks.places import describe_place, is_in_a_collective

NO_ANSWER = "no answer from its node"  # a stack's `problem`

_MOST_SUSPECTS = 16
_LONGEST_REASON = 400

_Reasons = Iterator[tuple[ChildFacts, str]]  # The likeliest comes first.


def compare_stacks(children: Sequence[ChildFacts], hosts: Sequence[str]) -> Stacks:
    # Only the first of these rules that finds anybody is used.
    if any(child.is_a_victim for child in children):
        rules = [_frozen, _failing, _standing_out]
    elif any(child.exit_code for child in children):
        rules = [_frozen, _failing]  # The failure may have nothing to do with the other RANKs.
    else:
        rules = [_frozen, _standing_out, _failing]
    started = [child for child in children if child.stack.problem != NOT_STARTED]
    found = next(filter(None, (list(rule(started)) for rule in rules)), [])

    suspects: dict[int, Suspect] = {}
    for child, reason in found:
        suspect = Suspect(child.rank, child.node, hosts[child.node], clip(reason, _LONGEST_REASON))
        suspects.setdefault(child.rank, suspect)
    groups = group_ranks({child.rank: child.stack for child in children})
    return Stacks(groups, tuple(suspects.values())[:_MOST_SUSPECTS])


def _frozen(children: Sequence[ChildFacts]) -> _Reasons:
    for child in children:
        if child.is_stopped:
            yield child, "is stopped by a signal"
    for child in children:
        if child.stack.problem == NO_ANSWER:
            yield child, "is on a node that does not answer"


def _failing(children: Sequence[ChildFacts]) -> _Reasons:
    for child in children:
        # One that is in a collective again has plainly handled its error.
        is_failing = child.error and child.blame == Blame.itself and not _waits(child)
        if child.exit_code is None and is_failing:
            yield child, f"has not exited, but has just written: {child.error}"


def _standing_out(children: Sequence[ChildFacts]) -> _Reasons:
    running = [child for child in children if child.exit_code is None]
    finished = [child for child in children if child.exit_code == 0]
    victims = [child for child in children if child.is_a_victim]
    if victims or any(map(_waits, children)):
        for child in finished:
            yield child, "exited with 0 while others still needed it"
    elif len(running) <= len(finished):
        for child in running:
            yield child, f"is still running, though most have finished{_where(child)}"

    overdue = [child for child in running if child.is_overdue]
    if len(overdue) <= len(running) / 2:
        for child in overdue:
            if not _waits(child):
                yield child, f"has stopped touching its progress file{_where(child)}"

    placed = {child.rank: child for child in children if child.stack.frames}
    for rank in odd_ranks({rank: child.stack for rank, child in placed.items()}):
        child = placed[rank]
        # A victim was waiting for others, even if that was in the script's own `work.wait()`.
        if _waits(child) or not child.is_a_victim:
            verb = "is" if child.exit_code is None else "was"
            yield child, f"{verb} at {describe_place(child.stack.frames)}"

    # This needs no stacks, so it also serves for children that are not Python.
    if len(running) <= len(victims):
        for child in running:
            if not _waits(child):
                yield child, f"is still running, though others have failed{_where(child)}"


def _waits(child: ChildFacts) -> bool:
    return is_in_a_collective(child.stack.frames)


def _where(child: ChildFacts) -> str:
    return f"; it is at {describe_place(child.stack.frames)}" if child.stack.frames else ""
