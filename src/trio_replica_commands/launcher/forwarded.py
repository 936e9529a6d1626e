"""A node that would like rank 0, at an endpoint that is not its own host.

That has two meanings. The endpoint may be forwarded to this node, as a Service's name or a
floating address is. Then this node must lead, since nobody else can. Or a batch script has given
`--node-rank 0` to every node, which torchrun's c10d backend allows. Then it must not.

Only trying can tell them apart. So the node listens as rank 0, and meanwhile asks the endpoint who
leads there. Workers dial nothing but the endpoint, so a node that listens in vain harms nobody.
"""

import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress

import trio

from trio_replica import BindError, JoinRefused, LeaderUnreachable, RefusalReason, query_status
from trio_replica.launching import Address, is_this_host
from trio_replica_commands.plumbing import leaves
from trio_replica_commands.wording import describe_error

from .attempt import Step
from .job import Job
from .status import NodeStatus, State, is_this_process

logger = logging.getLogger("trio_replica.run")

_LOOKUP_SECONDS = 10
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 1


async def may_be_forwarded_here(job: Job) -> bool:
    rendezvous = job.meeting.rendezvous
    has_certificate = job.leader_tls is not None or job.worker_tls is None
    wants_to_lead = (
        rendezvous.rank == "auto" and job.meeting.preferred_rank == 0 and has_certificate
    )
    if not (wants_to_lead and rendezvous.multi and rendezvous.host):
        return False
    with trio.move_on_after(_LOOKUP_SECONDS), suppress(OSError):
        return not await is_this_host(rendezvous.host)
    return True  # A pod's name may resolve only once the pod is ready.


async def try_to_lead(job: Job, status: NodeStatus, lead: Callable[[str], Awaitable[None]]) -> bool:
    """Run `lead(bind)` to its end, or return `False` as soon as it proves to be another's turn."""
    addr = job.meeting.rendezvous.addr
    logger.info(f"{addr} is not on this host; listening in case it is forwarded here")
    try:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(_stand_down_for_another, job, status, nursery.cancel_scope)
            await lead(job.meeting.bind or str(Address("", job.meeting.rendezvous.port)))
            nursery.cancel_scope.cancel()
            return True
    except ExceptionGroup as group:
        if not isinstance(error := leaves(group)[0], BindError) or status.attempt > 0:
            raise
        logger.warning(f"not leading, because {describe_error(error)}")
    status.observe(Step.stood_down)
    return False


async def _stand_down_for_another(job: Job, status: NodeStatus, leading: trio.CancelScope) -> None:
    pause = _FIRST_PAUSE
    # Assembly settles it too. Not every network lets a host reach itself through the endpoint.
    while (another_leads := await _ask(job)) is None and _is_first_assembly(status):
        await trio.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE)
    if another_leads and _is_first_assembly(status):
        logger.info(f"another node leads at {job.meeting.rendezvous.addr}")
        leading.cancel("another node leads")


def _is_first_assembly(status: NodeStatus) -> bool:
    return status.state == State.assembling and status.attempt == 0


async def _ask(job: Job) -> bool | None:
    """Whether another process leads at the endpoint, or `None` if that is not known yet."""
    try:
        answer = await query_status(
            job.meeting.rendezvous.addr, secret=job.security.secret, tls=job.worker_tls
        )
    except JoinRefused as refused:
        # We know our own secret. But we may well distrust our own certificate.
        return None if refused.reason == RefusalReason.TLS else True
    except LeaderUnreachable:
        return None
    return not any(is_this_process(rank.host, rank.pid) for rank in answer.ranks)
