"""Which error a block raises when its body never ran."""

from .. import _errors
from .._config.settings import Settings
from .._events import RefusalReason
from .._protocol import messages as wire
from .._protocol.endpoint import Endpoint
from .._protocol.worker_endpoint import WorkerEndpoint


def assembly_error(
    settings: Settings, endpoint: Endpoint, told: wire.Message | None = None
) -> _errors.ReplicaError:
    """`told` is the leader's message that ended the wait. Without one, the deadline did."""
    member = endpoint.member
    last_failure = member.verdict_as_spare
    match told:
        case wire.End():
            return _errors.not_needed(told)
        case wire.Refused(reason=RefusalReason.STOPPED) if last_failure:
            return _errors.rank_lost(last_failure)
        case wire.Refused():
            return _errors.join_refused(settings.leader, told, settings.credentials.secret_advice)
    if not isinstance(endpoint, WorkerEndpoint) or member.timed_out or member.assembled:
        return _errors.assembly_timeout(settings.me.nnodes, member.timed_out)
    if last_failure:
        return _errors.rank_lost(last_failure)
    return _errors.leader_unreachable(
        settings.leader, endpoint.last_failure, automatic=settings.me.automatic
    )
