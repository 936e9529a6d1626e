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
    if last_failure:
        return _errors.rank_lost(last_failure)
    return _errors.leader_unreachable(settings.leader, obstacle, automatic=settings.me.automatic)
