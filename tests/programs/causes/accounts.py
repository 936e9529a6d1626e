"""Read a node's last words as a person would, and judge them."""

import re
from dataclasses import dataclass

from tests.programs.causes.faults import SCRIPT


@dataclass(frozen=True)
class Account:
    """What one node says went wrong."""

    ranks: frozenset[int] = frozenset()  # Those that it blames. A true account has exactly one.
    line: str = ""  # The words that blame them.
    details: str = ""  # Those words, and whatever else it shows about these RANKs.


def read_ours(log, fault):
    """The cause in the "first failure" line, or for a hang the first suspect."""
    _, found, words = log.rpartition("first failure: ")
    if not found:
        return Account()
    headline, *rest = words.splitlines()
    blamed = _ranks_in(headline)
    suspects = [line.strip() for line in rest if line.lstrip().startswith("suspect: ")][:1]
    if fault.hangs:
        line = "".join(suspects)
        # A headline that blames some other RANK misleads, however right the suspect is.
        return Account(blamed | _ranks_in(line), line, line) if line else Account(blamed, headline)
    quoted = [line for line in rest if line.lstrip().startswith("|")]
    return Account(blamed | _ranks_in("".join(suspects)), headline, "\n".join([headline, *quoted]))


def _ranks_in(text):
    ranks = set()
    for listed in re.findall(r"\bRANKs? (\d+(?:(?:-|, | and )\d+)*)", text):
        for first, last in re.findall(r"(\d+)(?:-(\d+))?", listed):
            ranks.update(range(int(first), int(last or first) + 1))
    return frozenset(ranks)


def read_torchrun(log, fault):
    """The "Root Cause". All of the log counts as its details, since the traceback is far above."""
    found = re.search(r"Root Cause.*?rank +: (\d+).*?exitcode +: ([^\n]*)", log, re.DOTALL)
    if not found:
        return Account()
    rank, ending = found.groups()
    return Account(frozenset([int(rank)]), f"Root Cause: rank {rank}, exitcode {ending}", log)


def names_culprit(account, run):
    return account.ranks == {run.culprit}


def omissions(account, fault):
    """Which of the fault's error and line the account leaves out."""
    missing = [] if fault.words in account.details else [repr(fault.words)]
    if fault.code:
        place = rf'{re.escape(SCRIPT.name)}(:|", line ){fault.line}\b'
        if not re.search(place, account.details):
            missing.append(f"{SCRIPT.name}:{fault.line}")
    return missing


def mistakes(run):
    """Everything that is wrong with a run of our launcher, a sentence each."""
    found = []
    if run.seconds is None:
        found.append("the job did not reach its fault, or did not end after it")
    for node, (log, code) in enumerate(zip(run.logs, run.exit_codes, strict=True)):
        account = read_ours(log, run.fault)
        if not names_culprit(account, run):
            found.append(f"node {node} blames RANKs {sorted(account.ranks)}, not {run.culprit}")
        elif f"node {run.culprit} on " not in account.line:
            found.append(f"node {node} does not say which node has RANK {run.culprit}")
        found += [f"node {node} does not show {what}" for what in omissions(account, run.fault)]
        if code != run.fault.exit_code:
            found.append(f"node {node} exited with {code}, not {run.fault.exit_code}")
    return found
