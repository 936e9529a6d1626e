"""Makes PyTorch's process group live as long in a warm child as in a cold one.

Some of PyTorch's modules have the default group as a default argument. Imported after
`init_process_group`, they keep it until Python exits. That happens in most scripts, since an
optimizer imports `torch._dynamo`, which imports `torch.distributed.nn.functional`. A standby has
no group yet.

The accident protects a script. Without it, the last to let go of the group may be a DDP model. It
holds the GIL while it waits for Gloo's threads, which may need the GIL, and the job never ends.
"""

from __future__ import annotations

import sys

_KEEPERS = {
    "torch.distributed.fsdp.sharded_grad_scaler",
    "torch.distributed.nn.functional",
    "torch.distributed.optim.zero_redundancy_optimizer",
}
_kept: list[object] = []


def keep_as_they_would(modules: set[str]) -> None:
    """Call this at the moment when a cold child would have imported `modules`."""
    if modules & _KEEPERS:
        _kept.append(sys.modules["torch.distributed"].group.WORLD)
