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
    if isinstance(told, wire.End):
        return _errors.not_needed(told)
    no_next_assembly = not isinstance(told, wire.Refused) or told.reason == RefusalReason.STOPPED
    if member.verdict_as_spare is not None and no_next_assembly:
        return _errors.rank_lost(member.verdict_as_spare)
    if isinstance(told, wire.Refused):
        if settings.me.automatic and told.reason == RefusalReason.RANK:
            return _errors.earlier_release([0], 'rank="auto"')
        return _errors.join_refused(settings.leader, told)
    if isinstance(endpoint, WorkerEndpoint) and not (member.timed_out or member.assembled):
        return _errors.leader_unreachable(
            settings.leader, endpoint.last_failure, automatic=settings.me.automatic
        )
    return _errors.assembly_timeout(settings.me.nnodes, member.timed_out)
