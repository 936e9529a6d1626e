"""Which error a block raises when its body never ran."""

from .. import _errors
from .._config.settings import Settings
from .._events import RefusalReason
from .._seats.leader import SeatingLeader
from .._seats.worker import SeatingWorker
from .._wire import messages as wire


def assembly_error(
    settings: Settings,
    rules: SeatingLeader | SeatingWorker,
    obstacle: str | Exception,
    told: wire.Message | None,
) -> _errors.ReplicaError:
    """`told` is the message that ended the wait. Without one, the deadline did."""
    last_failure = rules.verdict_as_spare if isinstance(rules, SeatingWorker) else None
    match told:
        case wire.End():
            return _errors.not_needed(told)
        case wire.Refused(cause=wire.Cause() as cause):  # A rank's failure has ended the job.
            return _errors.final_loss(cause)
        case wire.Refused(reason=RefusalReason.STOPPED) if last_failure:
            return _errors.rank_lost(last_failure)
        case wire.Refused():
            return _errors.join_refused(settings.leader, told, settings.credentials.secret_advice)
    if isinstance(rules, SeatingLeader) or rules.timed_out or rules.assembled:
        return _errors.assembly_timeout(settings.me.nnodes, rules.timed_out)
    if last_failure and not rules.was_welcomed_back and _ended_the_job(last_failure, settings.me):
        return _errors.rank_lost(last_failure)
    return _errors.leader_unreachable(
        settings.leader,
        obstacle,
        automatic=settings.me.automatic,
        re_forming=rules.previous is not None,
    )


def _ended_the_job(verdict: wire.End, me: wire.Join) -> bool:
    """For a spare that has heard from no leader since `verdict`. Which of the two is to blame?"""
    if verdict.final:
        return True
    # The config is equal on every rank, so ours shows whether the leader uses `run_replica`.
    max_restarts = me.config.get(wire.MAX_RESTARTS_KEY)
    if max_restarts is None:
        return True  # A plain block never says that it was the last, so silence means that it was.
    # `run_replica` does say so. Its silence means a lost leader, unless no restart was possible.
    return max_restarts == 0 and not verdict.leaving
