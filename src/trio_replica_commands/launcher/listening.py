"""Where the leader listens when a line was written for torchrun, and when loopback will not do."""

import ipaddress
import logging

from trio_replica import Rendezvous
from trio_replica.launching import is_loopback

from .interface import can_listen_at
from .outer_job import OuterJob

logger = logging.getLogger("trio_replica.run")


def listen_as_torchrun(rendezvous: Rendezvous, outer: OuterJob) -> str | None:
    """Return the address to bind, if the rendezvous's own will not do.

    torchrun always listens on all interfaces. So its leader may be told `localhost` while the
    others are told its real address, or may be told an address that is only forwarded to it. We
    listen as widely in those two cases, and say so. For an automatic rank, the second is found out
    later, in `_launcher/forwarded.py`.
    """
    host = rendezvous.host
    if not rendezvous.multi or rendezvous.rank not in (0, "auto"):
        return None
    if is_loopback(host):
        if outer.spans_hosts is False and (outer.size or 0) >= rendezvous.nnodes:
            return None  # Every node is on this host.
        text = (
            f"the leader listens on all interfaces, as in torchrun, and not only on {host}. If "
            f"every node is on this host, add --bind {rendezvous.addr}"
        )
    elif rendezvous.rank == 0 and _is_ip_address(host) and not can_listen_at(host):
        text = (
            f"{host} is not an address of this host, so the leader listens on all interfaces, as "
            "in torchrun. The others can join only if that address is forwarded here"
        )
    else:
        return None
    logger.warning(text)
    return f":{rendezvous.port}"


def warn_of_loopback(rendezvous: Rendezvous, outer: OuterJob, bind: str | None) -> None:
    """It is no error, since a tunnel or a proxy may listen there."""
    if not (rendezvous.multi and is_loopback(rendezvous.host) and outer.spans_hosts):
        return
    if (outer.size or rendezvous.nnodes) < rendezvous.nnodes or (bind and not outer.rank):
        return  # The replica is not that job, or the others can reach us at another address.
    logger.warning(
        f"{outer.label} runs this job on several hosts, but on each of them {rendezvous.host} "
        "means that host itself; give the leader's name or IP address instead"
    )


def _is_ip_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False  # For a name, the library listens on all interfaces anyway.
    return True
