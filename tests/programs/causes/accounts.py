"""Read a node's last words as a person would."""

import itertools
import re
from dataclasses import dataclass

_RANKS = r"RANKs? (\d+(?:(?:-|, | and )\d+)*)"


@dataclass(frozen=True)
class Account:
    """What one node says went wrong."""

    accused: frozenset[int]  # The cause and every suspect.
    alike: frozenset[int]  # The RANKs said to share one error, for which no host is to blame.
    claims: str  # The headline and the lines that name suspects.
    quoted: str  # The lines quoted under those.
    has_evidence: bool


def read_ours(log):
    """Each account in a node's log. The last one is its last words."""
    return [_read_account(text) for text in log.split("first failure: ")[1:]]


def _read_account(text):
    headline, *rest = text.split("\n")
    body = list(itertools.takewhile(lambda line: line.startswith("  "), rest))
    accused = _accused_by(headline)
    claims, quoted = [headline], []
    is_about_a_victim = False
    for line in body:
        if line.startswith("    |"):
            if not is_about_a_victim:
                quoted.append(line)
            continue
        is_about_a_victim = line.startswith("  then: ")
        if line.startswith("  suspect: "):
            accused |= _ranks(f"^  suspect: {_RANKS}", line)
            claims.append(line)
    return Account(
        accused=accused,
        alike=_ranks(f"^{_RANKS} failed alike, so no host is named", headline),
        claims="\n".join(claims),
        quoted="\n".join(quoted),
        has_evidence=any(re.match(r"  evidence: \S", line) for line in body),
    )


def _accused_by(headline):
    if "the cause is unknown" in headline or re.match(f"{_RANKS} failed alike", headline):
        return frozenset()
    # A headline that opens with one node's ending blames that node, whatever it goes on to say.
    cause = _ranks(r"^node (\d+)\b", headline) | _ranks(rf"^node [^(]*\({_RANKS}", headline)
    suspects = _ranks(f"; the suspects? (?:is|are) {_RANKS}", headline)
    return cause | suspects or _ranks(_RANKS, headline)


def _ranks(pattern, text):
    """The numbers in the pattern's group, which is a list such as "0-2, 5"."""
    ranks = set()
    for listed in re.findall(pattern, text):
        for first, last in re.findall(r"(\d+)(?:-(\d+))?", listed):
            ranks.update(range(int(first), int(last or first) + 1))
    return frozenset(ranks)


def accused_by_torchrun(log):
    """The RANK of its "Root Cause", if it has one."""
    return _ranks(r"(?s)Root Cause.*?rank +: (\d+)", log)
