"""From the facts about every child to one account: the likely cause, and then what followed.

Nothing here waits or looks at the machine.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from trio_replica import format_ranks
from trio_replica_commands.plumbing import clip

from ..diagnosis.facts import Alarm, Blame, ChildFacts, Kind, Stacks
from ..failure import FailureData, on_node
from .suspects import compare_stacks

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
    suspects = [by_rank[suspect.rank] for suspect in stacks.suspects]
    if suspects and all(child.exit_code and not child.is_a_victim for child in suspects):
        # Its error was unclear, but the others were waiting for it.
        cause, stacks = suspects[0], Stacks(stacks.groups)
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
        seen = suspects[0]
        if seen.error and seen.blame == Blame.itself:
            data.stderr = list(seen.lines)
    data.returncodes = _returncodes(children)
    data.followed = _consequences([c for c in children if c.rank != data.child_rank])
    return Account(detail, data)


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
        sentences.append(clip(sentence, _LONGEST_SENTENCE))
    return sentences


def _name(ranks: Sequence[int]) -> str:
    return f"RANK{'' if len(ranks) == 1 else 's'} {format_ranks(ranks)}"
