"""From the facts about every child to one `Failure`. `__init__.py` lists the evidence in order.

Nothing here waits or looks at the machine.

A child that failed by itself is the cause, and `find_causes` chooses among several. If most RANKs
have the same error, apart from its numbers, no host is named.

Otherwise we look for suspects, and the first rule that finds anybody is used. After a hang, a
failed probe or a timeout, a suspect:

1. is stopped by a signal;
2. has not entered a collective that others wait in, or has entered another kind, and waits for
   nobody itself;
3. has stopped touching its progress file, while most have not;
4. is on one of at most two nodes that do not answer;
5. is the only one that is not waiting for a peer;
6. still runs, though the rest have finished and are at least as many;
7. after a failed probe, is the only one that waits neither for work nor for a peer.

After a lost connection, being behind explains nothing. A suspect then is stopped by a signal; has
shown an error and done no work since; exited with 0 while others needed it; or meets rule 4 or 5.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from msgspec.structs import replace

from trio_replica.launching import to_ranges

from ...plumbing import clip
from .collectives import find_awaited, is_ahead_of
from .facts import Blame, ChildFacts, Evidence, State, is_a_signals
from .failure import Failure, Kind, Survey, Suspect, name_ranks
from .slowness import JITTER_SECONDS, find_slow
from .stacks import group_by_place, is_idle

_MOST_CONSEQUENCES = 4
_MOST_RETURNCODES = 1024
_LONG_WAIT_SECONDS = 10
_MOST_SILENT = 2  # nodes
_MOST_SUSPECTS = 16
_LONGEST_SENTENCE = 600

# Each child comes with the reason, which continues "RANK 3 ...".
_Findings = Iterator[tuple[ChildFacts, str]]


def blame_child(child: ChildFacts, host: str | None = None) -> Failure:
    """For a child that has failed. `host` is ours by default."""
    return Failure.on_node(
        child.node,
        child.description,
        host,
        exit_code=child.exit_code,
        kind=Kind.child,
        evidence=child.error.evidence if child.error else Evidence.exit,
        is_alone=True,
        ranks=((child.rank, child.rank),),
        error=child.error.headline if child.error else None,
        lines=child.lines,
        age=child.age,
        returncodes=_returncodes([child]),
    )


def blame_nobody(child: ChildFacts, host: str | None = None) -> Failure:
    """For a child that may only be a victim, when nothing shows whose."""
    failure = blame_child(child, host)
    message = f"the cause is unknown; the first to fail was on {failure.message}"
    return _of_no_node(failure, message, evidence=Evidence.none, ranks=(), error=None)


def _of_no_node(failure: Failure, message: str, **changes: object) -> Failure:
    return replace(failure, message=message, node=None, host=None, is_alone=False, **changes)


def judge(
    first: ChildFacts | Failure, children: Sequence[ChildFacts], hosts: Sequence[str]
) -> Failure:
    """`first` is what was noticed first: a child that failed, a hang, or a probe that failed."""
    causes = find_causes(children)
    if causes:
        failure = _blame_causes(causes, children, hosts)
    else:
        failure = _blame_suspects(first, children, hosts)
    blamed = {rank for first_rank, last in failure.ranks for rank in range(first_rank, last + 1)}
    followed = _consequences([child for child in children if child.rank not in blamed])
    return replace(failure, returncodes=_returncodes(children), followed=followed)


# Children that failed by themselves


def find_causes(children: Sequence[ChildFacts]) -> list[ChildFacts]:
    """The likeliest comes first.

    One that only exited may have been told to stop. We may not know a victim's error for what it
    is, but a victim has got further than its culprit, into the collective that then failed. After
    that, the earlier error is the likelier.
    """
    causes = [child for child in children if child.is_a_cause]
    if len(causes) < 2:
        return causes
    hindmost = min(causes, key=lambda child: sum(sum(r.entered.values()) for r in child.records))

    def order(child: ChildFacts) -> tuple[bool, bool, float]:
        return is_ahead_of(child, [hindmost]), _only_exited(child), child.seen_at - child.age

    return sorted(causes, key=order)


def _only_exited(child: ChildFacts) -> bool:
    return child.error is None and not is_a_signals(child.exit_code)


def may_be_a_victim(child: ChildFacts, children: Sequence[ChildFacts]) -> bool:
    """It gave no error, and some RANK has shown one, or has not come to its last collective."""
    has_shown_one = any(each.has_own_error for each in children)
    return _only_exited(child) and (has_shown_one or is_ahead_of(child, children))


def find_sharers(cause: ChildFacts, children: Sequence[ChildFacts]) -> list[ChildFacts]:
    """Those with the same error, `cause` included.

    One that still runs may be cleaning up after it. That counts only if we are sure that the error
    is fatal, since every RANK may have shown the same harmless one.
    """
    is_fatal = cause.error is not None and cause.error.evidence == Evidence.exception
    signature = _signature(cause)
    alike = [child for child in children if _signature(child) == signature]
    return [child for child in alike if child.exit_code or is_fatal]


def could_become_shared(cause: ChildFacts, children: Sequence[ChildFacts]) -> bool:
    """Whether more RANKs may yet come to the same error, and so many that it would be most."""
    sharers = {child.rank for child in find_sharers(cause, children)}
    undecided = {
        child.rank
        for child in children
        if not (child.exit_code or child.has_finished or child.is_waiting)
    }
    return bool(undecided - sharers) and len(undecided | sharers) > len(children) / 2


def _signature(child: ChildFacts) -> str:
    if child.error:
        # Each RANK has its own numbers in the message: its GPU, its loss, an address.
        return re.sub(r"0x[0-9a-f]+|\d+", "0", child.error.headline)
    return f"exit code {child.exit_code}"


def _blame_causes(
    causes: list[ChildFacts], children: Sequence[ChildFacts], hosts: Sequence[str]
) -> Failure:
    cause = causes[0]
    failure, sharers = blame_child(cause, hosts[cause.node]), find_sharers(cause, children)
    # Children that gave no error may be a culprit's victims, which its record then shows.
    others = [child for child in sharers if child is not cause]
    are_its_victims = cause.error is None and all(is_ahead_of(each, [cause]) for each in others)
    if len(sharers) > max(len(children) / 2, 1) and not are_its_victims:
        ranges = tuple(to_ranges(child.rank for child in sharers))
        message = f"{name_ranks(ranges)} failed alike, so no host is named: {cause.description}"
        return _of_no_node(failure, message, ranks=ranges)
    elsewhere = [child for child in causes if child.node != cause.node]
    is_alone = all(
        _only_exited(child) and (not _only_exited(cause) or is_ahead_of(child, [cause]))
        for child in elsewhere
    )
    return replace(failure, is_alone=is_alone)


# Children that the others were waiting for


def _blame_suspects(
    first: ChildFacts | Failure, children: Sequence[ChildFacts], hosts: Sequence[str]
) -> Failure:
    evidence, findings = _find_suspects(children)
    if not findings and isinstance(first, Failure) and first.kind == Kind.probe:
        findings = list(_only_one_at_work(children))
        evidence = Evidence.waiting
    suspects = _as_suspects(findings, hosts)
    groups = group_by_place(children, [suspect.rank for suspect in suspects])
    if findings and findings[0][0].exit_code:  # Its error was unclear, but the others' are not.
        cause = findings[0][0]
        return replace(blame_child(cause, hosts[cause.node]), groups=groups)

    if isinstance(first, Failure):
        failure = first
    elif len(children) == 1:
        return blame_child(first, hosts[first.node])
    else:
        failure = blame_nobody(first, hosts[first.node])
        if any(child.blame == Blame.timeout for child in children):
            failure = replace(failure, kind=Kind.hang)
    if not findings:
        if failure.kind == Kind.hang and isinstance(first, Failure) and len(children) > 1:
            failure = replace(failure, message=f"{failure.message}; the cause is unknown")
        return replace(failure, groups=groups)

    message, suspect = failure.message, findings[0][0]
    if isinstance(first, ChildFacts):  # It is only a victim, so it belongs with what followed.
        message, failure = "a child lost contact with another", replace(failure, lines=())
        if failure.kind == Kind.hang:
            message = "the job hangs: a child gave up waiting for another"
    names = name_ranks(to_ranges(each.rank for each in suspects))
    message += f"; the suspect{' is' if len(suspects) == 1 else 's are'} {names}"
    if failure.kind != Kind.probe:  # That keeps the node whose probe failed.
        failure = replace(failure, node=suspect.node, host=hosts[suspect.node])
    return replace(
        failure,
        message=message,
        evidence=evidence,
        # An exit with 0 is the script's own doing, and no fault of a host.
        is_alone=all(each.node == failure.node and not each.has_finished for each, _ in findings),
        suspects=suspects,
        lines=suspect.lines or failure.lines,
        groups=groups,
    )


def _find_suspects(children: Sequence[ChildFacts]) -> tuple[Evidence, list[tuple[ChildFacts, str]]]:
    """Only the first rule that finds anybody is used."""
    children = [child for child in children if child.state != State.not_started]
    blames = {child.blame for child in children if child.exit_code}
    rules: list[tuple[Evidence, Callable[[Sequence[ChildFacts]], _Findings]]]
    if not blames or Blame.timeout in blames:  # Somebody has been waiting for a long time.
        rules = [
            (Evidence.stopped, _stopped),
            (Evidence.collectives, find_awaited),
            (Evidence.progress, _overdue),
            (Evidence.no_answer, _unanswered),
            (Evidence.waiting, _only_one_not_waiting),
            (Evidence.finished, _left_running),
        ]
    else:
        # A connection was closed. A RANK that is merely behind, or slow, does not explain that.
        rules = [
            (Evidence.stopped, _stopped),
            (Evidence.exception, _failing),
            (Evidence.exit, _left_early),
            (Evidence.no_answer, _unanswered),
            (Evidence.waiting, _only_one_not_waiting),
        ]
    # If most have finished, it is as likely that the rest had too much to do.
    most_have_finished = sum(child.has_finished for child in children) > len(children) / 2
    for evidence, rule in rules:
        findings = [
            each for each in rule(children) if not (most_have_finished and each[0].has_finished)
        ]
        if findings:
            return evidence, findings
    return Evidence.none, []


def _stopped(children: Sequence[ChildFacts]) -> _Findings:
    return ((child, "is stopped by a signal") for child in children if child.state == State.stopped)


def _unanswered(children: Sequence[ChildFacts]) -> _Findings:
    silent = [child for child in children if child.state == State.no_answer]
    # If many are silent, it is the leader that is slow or cut off.
    if len({child.node for child in silent}) <= _MOST_SILENT and len(silent) <= len(children) / 2:
        yield from ((child, "is on a node that does not answer") for child in silent)


def _overdue(children: Sequence[ChildFacts]) -> _Findings:
    running = [child for child in children if child.state == State.running]
    overdue = [child for child in running if child.is_overdue]
    if len(overdue) <= len(running) / 2:
        for child in overdue:
            if not child.is_waiting:
                yield child, "has stopped touching its progress file"


def _failing(children: Sequence[ChildFacts]) -> _Findings:
    """It has shown an error, done no work since, and is probably cleaning up."""
    if any(child.is_a_victim for child in children):
        for child in children:
            if child.has_own_error and not child.is_waiting:
                yield child, "has not exited, but has shown an error"


def _left_early(children: Sequence[ChildFacts]) -> _Findings:
    finished = [child for child in children if child.has_finished]
    awaited = [child for child, _ in find_awaited(children) if child.has_finished]
    is_the_only_one = len(finished) == 1 and not finished[0].records
    if any(child.is_a_victim for child in children):
        for child in finished if is_the_only_one else awaited:
            yield child, "left while others still needed it"


def _only_one_not_waiting(children: Sequence[ChildFacts]) -> _Findings:
    """This needs no record, so it also serves for RANKs that aborted, or are not PyTorch's."""
    others = [child for child in children if not child.is_waiting]
    if len(others) != 1 or len(children) == 1:
        return
    [child] = others
    waits = [record.unfinished for each in children for record in each.records]
    has_timed_out = any(each.blame == Blame.timeout for each in children)
    has_lost_a_peer = any(each.exit_code for each in children) and not has_timed_out
    if child.state == State.running and (has_lost_a_peer or (child.records and any(waits))):
        return  # It has closed no connection, or its record shows that they wait for another.
    yield child, "is the only one that is not waiting for another"


def _only_one_at_work(children: Sequence[ChildFacts]) -> _Findings:
    """An engine's workers that have done their part wait for the next request, in no collective.

    This is only for a failed probe. In a job, a RANK that waits for work may be the one that hangs.
    """
    others = [child for child in children if not _has_nothing_to_do(child)]
    if len(others) == 1 and len(children) > 1 and others[0].frames:
        yield others[0], "is the only one that is not waiting for work or for another"


def _has_nothing_to_do(child: ChildFacts) -> bool:
    """Only a worker in a process group counts: a stuck HTTP server's main thread looks idle too."""
    if child.state != State.running or not child.records:
        return False
    all_wait = all(record.is_waiting for record in child.records)
    return all_wait or child.is_in_a_collective or is_idle(child.frames)


def _left_running(children: Sequence[ChildFacts]) -> _Findings:
    running = [child for child in children if not child.has_finished]
    if len(running) <= len(children) / 2 and not any(child.is_waiting for child in running):
        yield from ((child, "is still running, though the rest have finished") for child in running)


def _as_suspects(
    findings: Sequence[tuple[ChildFacts, str]], hosts: Sequence[str]
) -> tuple[Suspect, ...]:
    suspects: dict[int, Suspect] = {}
    for child, reason in findings:
        if child.has_finished:
            reason += "; it has exited with 0"
        elif child.frames and child.state == State.running:
            reason += f"; it is at {child.place}"
        suspect = Suspect(
            child.rank, child.node, hosts[child.node], clip(reason, _LONGEST_SENTENCE)
        )
        suspects.setdefault(child.rank, suspect)
    return tuple(suspects.values())[:_MOST_SUSPECTS]


# What followed


def _returncodes(children: Sequence[ChildFacts]) -> tuple[tuple[int, int], ...]:
    ended = [(child.rank, child.returncode) for child in children if child.returncode is not None]
    return tuple(ended[:_MOST_RETURNCODES])


def _consequences(children: Sequence[ChildFacts]) -> tuple[str, ...]:
    # Victims' errors differ in their addresses and ports, so one speaks for those like it.
    alike = defaultdict(list)
    for child in children:
        if child.exit_code:
            alike[child.exit_code, child.blame].append(child)
    sentences = []
    for (exit_code, _), group in list(alike.items())[:_MOST_CONSEQUENCES]:
        names = name_ranks(to_ranges(child.rank for child in group))
        # One that has failed may not have exited yet, or may have exited with 0.
        has_that_code = all(child.returncode for child in group)
        sentence = f"{names} failed" + (f" with exit code {exit_code}" if has_that_code else "")
        if group[0].error:
            whose = f"; RANK {group[0].rank} said" if len(group) > 1 else ""
            sentence += f"{whose}: {group[0].error.headline}"
        sentences.append(clip(sentence, _LONGEST_SENTENCE))
    return tuple(sentences)


# A live job


def needs_a_second_look(children: Sequence[ChildFacts]) -> bool:
    """An answer that was held up on its way says too little about when its RANK arrived."""
    was_held_up = any(child.records and child.uncertainty > JITTER_SECONDS for child in children)
    return was_held_up or bool(_find_suspects(children)[1])


def survey(
    earlier: Sequence[ChildFacts], children: Sequence[ChildFacts], hosts: Sequence[str]
) -> Survey:
    """From two looks, a moment apart. In a live job, some RANK is always a little behind.

    One that the others wait for in both looks may be evaluating or saving. It is a suspect only if
    it has not run in between, and they have waited for a while.
    """
    waits = [wait.age for child in children for each in child.records for wait in each.unfinished]
    is_long = max(waits, default=_LONG_WAIT_SECONDS) >= _LONG_WAIT_SECONDS
    before = {child.rank: child for child, _ in _find_suspects(earlier)[1]}
    stuck = [(child, f"has failed: {child.description}") for child in find_causes(children)]
    behind: list[tuple[ChildFacts, str]] = []
    for child, reason in [] if stuck else _find_suspects(children)[1]:
        then = before.get(child.rank)
        if then and [r.entered for r in then.records] == [r.entered for r in child.records]:
            is_at_rest = then.activity == child.activity
            is_stuck = (is_at_rest and is_long) or child.state != State.running
            (stuck if is_stuck else behind).append((child, reason))
    # Each RANK's most exact answer comes last, and so is the one that is kept.
    answers = sorted([*earlier, *children], key=lambda c: (bool(c.records), -c.uncertainty))
    most_exact = list({child.rank: child for child in answers}.values())
    slow = [(replace(child, frames=()), reason) for child, reason in find_slow(most_exact)]
    return Survey(
        groups=group_by_place(children, [child.rank for child, _ in stuck + behind]),
        suspects=_as_suspects(stuck, hosts),
        behind=_as_suspects(behind, hosts),
        slow=_as_suspects(slow, hosts),
    )
