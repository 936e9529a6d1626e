"""Judge a run of our launcher. A run is right only if every check finds what it looks for."""

import json
import re
from dataclasses import dataclass, field

from tests.programs.causes.accounts import read_ours
from tests.programs.causes.faults import Truth
from tests.programs.causes.jobs import NODES

_ALL_RANKS = set(range(NODES))


@dataclass
class Verdict:
    mistakes: list[str] = field(default_factory=list)  # A sentence each. A right run has none.
    accuses_healthy: bool = False
    is_unknown: bool = False  # Some node named nobody, though one RANK was to blame.

    @property
    def is_right(self):
        return not self.mistakes


def judge(run):
    verdict = Verdict(_mistakes_in_course(run))
    for node, log in enumerate(run.logs):
        _judge_log(verdict, run, f"node {node}", log)
    if not run.fault.ends_the_job:
        _judge_status(verdict, run)
    return verdict


def _mistakes_in_course(run):
    """Did the fault happen as it should, and did the job then end as it should?"""
    fault, found = run.fault, []
    if run.seconds is None:
        found.append("the job did not reach its fault, or did not end after it")
    written = [log + output for log, output in zip(run.logs, run.outputs, strict=True)]
    if not any(fault.decoy in text for text in written):
        found.append(f"no RANK wrote {fault.decoy!r}")
    del written[run.culprit]
    if not any(re.search(fault.symptom, text) for text in written):
        found.append(f"no other RANK wrote {fault.symptom!r}")
    codes = set(run.exit_codes)
    if fault.exit_code is None:
        if len(codes) > 1 or codes & {0, None}:
            found.append(f"the nodes exited with {run.exit_codes}, not with one failure")
    elif codes != {fault.exit_code}:
        found.append(f"the nodes exited with {run.exit_codes}, not {fault.exit_code}")
    if any("trio/_core" in log for log in run.logs):
        found.append("a launcher crashed")
    return found


def _judge_accusations(verdict, speaker, accused, guilty):
    if healthy := accused - guilty:
        verdict.accuses_healthy = True
        verdict.mistakes.append(f"{speaker} accuses the healthy RANKs {sorted(healthy)}")


def _judge_log(verdict, run, speaker, log):
    truth = run.fault.truth
    accounts = read_ours(log)
    accused = {rank for account in accounts for rank in account.accused}
    accused.update(map(int, re.findall(r"suspect(?::| is) RANK (\d+)", log)))
    guilty = {run.culprit} if truth is Truth.ONE_RANK else set()
    _judge_accusations(verdict, speaker, accused, guilty)
    if not run.fault.ends_the_job:
        flaws = ["reports a failure"] if accounts else []
    elif not accounts:
        flaws = ["gives no account"]
    elif truth is Truth.EVERY_RANK:
        flaws = _flaws_of_shared_error(accounts[-1], run.fault)
    elif not accounts[-1].accused:
        verdict.is_unknown = True
        flaws = ["names nobody"]
    else:
        flaws = _flaws_of_blame(accounts[-1], run)
    verdict.mistakes += [f"{speaker} {flaw}" for flaw in flaws]


def _flaws_of_blame(account, run):
    if run.culprit not in account.accused:
        return [f"does not name RANK {run.culprit}"]
    flaws = _flaws_of_details(account, run.fault)
    if not re.search(rf"\bRANK {run.culprit}\b", account.claims):
        flaws.append("names only the node")
    if not re.search(rf"\bnode {run.culprit} on \S", account.claims):
        flaws.append(f"does not say which node and host have RANK {run.culprit}")
    if not account.has_evidence:
        flaws.append("gives no evidence")
    return flaws


def _flaws_of_shared_error(account, fault):
    flaws = _flaws_of_details(account, fault)
    if account.alike != _ALL_RANKS:
        flaws.append("does not say that every RANK failed alike")
    if len(re.findall(fault.words, account.quoted)) > 1:
        flaws.append("quotes the error more than once")
    return flaws


def _flaws_of_details(account, fault):
    """The list of every group's place does not count here, since it would show any line."""
    shown, flaws = f"{account.claims}\n{account.quoted}", []
    if not re.search(fault.words, shown):
        flaws.append(f"does not show {fault.words!r}")
    if fault.code:
        file, line = fault.place
        if not re.search(rf'\b{re.escape(file)}(:|", line ){line}\b', shown):
            flaws.append(f"does not show {file}:{line}")
    if fault.decoy and fault.decoy in shown:
        flaws.append(f"quotes the harmless {fault.decoy!r}")
    return flaws


def _judge_status(verdict, run):
    try:
        status = json.loads(run.status)
    except ValueError:
        verdict.mistakes.append(f"status gave no answer: {run.status!r}")
        return
    verdict.mistakes += [
        f"status has no list of {key!r}"
        for key in ("stacks", "suspects", "slow")
        if not isinstance(status.get(key), list)
    ]
    # A look that saw nothing would accuse nobody too.
    groups = [group for group in status.get("stacks") or [] if group["frames"]]
    if unseen := _ALL_RANKS - {rank for group in groups for rank in group["ranks"]}:
        verdict.mistakes.append(f"status has no stack of RANKs {sorted(unseen)}")

    slow = status.get("slow") or []
    named = {entry["rank"] for entry in [*slow, *(status.get("suspects") or [])]}
    guilty = {run.culprit} if run.fault.truth is Truth.SLOW else set()
    _judge_accusations(verdict, "status", named, guilty)
    if guilty:
        verdict.is_unknown = not named
        if len(slow) != 1 or not _describes(slow[0], run.culprit):
            verdict.mistakes.append(f"status does not give just RANK {run.culprit} as slow: {slow}")


def _describes(entry, rank):
    return entry["rank"] == entry.get("node") == rank and entry.get("host") and entry.get("reason")
