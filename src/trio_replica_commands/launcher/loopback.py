"""A hint for a node that waits in vain because the leader's address means loopback here."""

import logging

import trio

from trio_replica.launching import is_loopback

from .interface import own_addresses
from .node import LauncherNode
from .status import State

logger = logging.getLogger("trio_replica.run")

_PATIENCE_SECONDS = 5  # Nodes that really are on one host have usually met by then.


async def explain_loopback(node: LauncherNode, leader_host: str) -> None:
    """Say so once, if the first assembly is slow and loopback may be the cause."""
    await trio.sleep(_PATIENCE_SECONDS)
    status = node.status
    if status.state != State.assembling or status.attempt:
        return
    if status.rank == 0 and node.listening is not None:
        if is_loopback(node.listening.host):
            logger.warning(
                f"listening only on {node.listening.addr}, which no other host can reach. If there "
                "are other hosts, give this one's name or IP address as the leader's"
            )
        return
    if 0 not in status.missing:
        return
    advice = "If the leader is on another host, give its IP address"
    if is_loopback(leader_host):
        logger.warning(f"{leader_host} means this host itself. {advice}")
    elif (addresses := await own_addresses(leader_host)) and is_loopback(addresses[0]):
        text = f"{leader_host} resolves to {addresses[0]} here, which is this host itself"
        logger.warning(f"{text}. {advice}, or correct /etc/hosts")
