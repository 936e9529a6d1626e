"""From the facts about every child to one account: the likely cause, and then what followed.

Nothing here waits or looks at the machine.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from trio_replica import format_ranks
from trio_replica._util.text import clip

from ..diagnosis.facts import Alarm, Blame, ChildFacts, Kind, Stacks, Suspect
from ..failure import FailureData, on_node
from ..stacks.groups import group_ranks, odd_ranks
from ..stacks.places import describe_place, is_in_a_collective

NO_ANSWER = "no answer from its node"  # a stack's `problem`

_MOST_SUSPECTS = 16
_MOST_CONSEQUENCES = 4
_MOST_RETURNCODES = 1024
_LONGEST_SENTENCE = 400


@dataclass(frozen=True)
class Account:
    detail: str
    data: FailureData


def own_account(trouble: ChildFacts | Alarm) -> Account:
    """What a node says of its own trouble, when it has heard from no other."""
    if isinstance(trouble, Alarm):
        return Account(trouble.detail, FailureData(1, list(trouble.lines), kind=trouble.kind))
    data = FailureData(trouble.exit_code or 1, list(trouble.lines), kind=Kind.child)
    data.child_rank, data.error = trouble.rank, trouble.error
    data.returncodes = _returncodes([trouble])
    return Account(trouble.description, data)


def full_account(
    first: ChildFacts | Alarm, children: Sequence[ChildFacts], hosts: Sequence[str]
) -> Account:
    """`first` is what was noticed first. Children that have ended are in the order of that."""
    cause = next((child for child in children if child.is_a_cause), None)
    stacks = Stacks() if cause else compare_stacks(children, hosts)
    by_rank = {child.rank: child for child in children}
    if stacks.suspects and by_rank[stacks.suspects[0].rank].exit_code:
        # Its error only read like a victim's. The connection that it lost was to a database, say.
        cause, stacks = by_rank[stacks.suspects[0].rank], Stacks(stacks.groups)
    trouble = cause or first
    alone = own_account(trouble)
    data, detail = alone.data, on_node(trouble.node, hosts[trouble.node], alone.detail)
    data.node, data.stacks = (trouble.node, hosts[trouble.node]), stacks

    if isinstance(trouble, Alarm) and trouble.kind == Kind.hang:
        detail = f"the job hangs: {trouble.detail}"
    elif isinstance(trouble, ChildFacts) and stacks.suspects:
        # It is only a victim, so its ending belongs with what followed.
        data.child_rank, data.error, data.stderr = None, None, []
        detail = "a child lost contact with another"
        if any(child.exit_code and child.blame == Blame.timeout for child in children):
            data.kind, detail = Kind.hang, "the job hangs: a child gave up waiting for another"
    if stacks.suspects:
        suspect = stacks.suspects[0]
        ranks = [each.rank for each in stacks.suspects]
        detail += f"; the suspect{' is' if len(ranks) == 1 else 's are'} {_name(ranks)}"
        if data.kind != Kind.probe:
            data.node = suspect.node, suspect.host
        seen = by_rank[suspect.rank]
        if seen.error and seen.blame == Blame.itself:
            data.stderr = list(seen.lines)
    data.returncodes = _returncodes(children)
    data.followed = _consequences([c for c in children if c.rank != data.child_rank])
    return Account(detail, data)


def compare_stacks(children: Sequence[ChildFacts], hosts: Sequence[str]) -> Stacks:
    reasons: dict[int, Suspect] = {}
    for child, reason in list(_in_plain_trouble(children)) or _standing_out(children):
        suspect = Suspect(child.rank, child.node, hosts[child.node], _clip(reason))
        if len(reasons) < _MOST_SUSPECTS:
            reasons.setdefault(child.rank, suspect)
    stacks = {child.rank: child.stack for child in children}
    return Stacks(group_ranks(stacks), tuple(reasons.values()))


def _in_plain_trouble(children: Sequence[ChildFacts]) -> Iterator[tuple[ChildFacts, str]]:
    """Suspects that would be in trouble whatever the others were doing, the likeliest first."""
    for child in children:
        if child.is_stopped:
            yield child, "is stopped by a signal"
    for child in children:
        if child.stack.problem == NO_ANSWER:
            yield child, "is on a node that does not answer"
    for child in children:
        # One that is in a collective again has plainly handled its error.
        is_failing = child.blame == Blame.itself and not is_in_a_collective(child.stack.frames)
        if child.exit_code is None and child.error and is_failing:
            yield child, f"has not exited, but has just written: {child.error}"


def _standing_out(children: Sequence[ChildFacts]) -> Iterator[tuple[ChildFacts, str]]:
    """Suspects that differ from the rest, the likeliest first."""
    running = [child for child in children if child.exit_code is None]
    finished = [child for child in children if child.exit_code == 0]
    if any(child.exit_code or is_in_a_collective(child.stack.frames) for child in children):
        for child in finished:
            yield child, "exited with 0 while others still needed it"
    elif len(running) <= len(finished):
        for child in running:
            yield child, f"is still running, though most have finished{_where(child)}"

    overdue = [child for child in running if child.is_overdue]
    if len(overdue) <= len(running) / 2:
        for child in overdue:
            if not is_in_a_collective(child.stack.frames):
                yield child, f"has stopped touching its progress file{_where(child)}"

    placed = {child.rank: child for child in children if child.stack.frames}
    for rank in odd_ranks({rank: child.stack for rank, child in placed.items()}):
        verb = "is" if placed[rank].exit_code is None else "was"
        yield placed[rank], f"{verb} at {describe_place(placed[rank].stack.frames)}"

    # This needs no stacks, so it also serves for children that are not Python.
    victims = [child for child in children if child.exit_code and not child.stack.frames]
    if len(running) <= len(victims):
        for child in running:
            yield child, f"is still running, though others have failed{_where(child)}"


def _where(child: ChildFacts) -> str:
    return f"; it is at {describe_place(child.stack.frames)}" if child.stack.frames else ""


def _returncodes(children: Sequence[ChildFacts]) -> list[tuple[int, int]]:
    ended = [(child.rank, child.returncode) for child in children if child.returncode is not None]
    return ended[:_MOST_RETURNCODES]


def _consequences(children: Sequence[ChildFacts]) -> list[str]:
    # Victims' errors differ in their addresses and ports, so one speaks for those like it.
    alike = defaultdict(list)
    for child in children:
        if child.exit_code:
            alike[child.exit_code, child.blame].append(child)
    sentences = []
    for (exit_code, _), group in list(alike.items())[:_MOST_CONSEQUENCES]:
        sentence = f"{_name([child.rank for child in group])} failed with exit code {exit_code}"
        if group[0].error:
            whose = f"; RANK {group[0].rank} said" if len(group) > 1 else ""
            sentence += f"{whose}: {group[0].error}"
        sentences.append(_clip(sentence))
    return sentences


def _name(ranks: Sequence[int]) -> str:
    return f"RANK{'' if len(ranks) == 1 else 's'} {format_ranks(ranks)}"


def _clip(text: str) -> str:
    return clip(text, _LONGEST_SENTENCE)
