"""Real JAX on the CPU, with gloo's collectives, on loopback alone."""

import os
import signal

import jax
import numpy as np
from jax._src import distributed, xla_bridge
from jax._src.lib import _jax
from jax.experimental import multihost_utils
from jax.extend.backend import register_backend_factory
from plan import FAULT, RANK, WORLD_SIZE, strikes


def make_loopback_client():
    """JAX's own CPU client looks up this host's name and listens there, with no option not to."""
    gloo = _jax.make_gloo_tcp_collectives(distributed.global_state.client, hostname="127.0.0.1")
    return xla_bridge.make_cpu_client(gloo)


def fetch_the_batch(step):
    if strikes(step):
        if FAULT == "jax-exception":
            raise ValueError(f"bad batch at step {step}")
        # The launcher would see a death at once. After a freeze, JAX ends the healthy RANKs first.
        os.kill(os.getpid(), signal.SIGSTOP)
    return np.ones(4)


# torchrun keeps MASTER_PORT for a store of its own, so the experiment gives its jobs another port.
port = os.environ.get("COORDINATOR_PORT", os.environ["MASTER_PORT"])
coordinator = f"{os.environ['MASTER_ADDR']}:{port}"
register_backend_factory("cpu", make_loopback_client, fail_quietly=False)
jax.distributed.initialize(
    coordinator_address=coordinator,
    coordinator_bind_address=coordinator,
    num_processes=WORLD_SIZE,
    process_id=RANK,
    cluster_detection_method="deactivate",
    heartbeat_timeout_seconds=4,
)
for step in range(20):
    total = multihost_utils.process_allgather(fetch_the_batch(step)).sum()
    if RANK == 0:
        print(f"step {step}: total {total}")
