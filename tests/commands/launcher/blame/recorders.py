"""What our hook would write for a process, in the shape of PyTorch's flight recorder."""

import json

NOW = 1_800_000_000


def entry(number, *, group="0", name="nccl:all_reduce", age=1.0, done=True, **more):
    return {
        "process_group": [group, "default_pg"],
        "profiling_name": name,
        "collective_seq_id": number,
        "time_created_ns": round((NOW - age) * 1e9),
        "is_p2p": False,
        "retired": done,
        "state": "completed" if done and name.startswith("nccl") else "scheduled",
        **more,
    }


def written(entries, heading="0"):
    """`heading` is the names of its groups. Its rank is left for the caller to put first."""
    return f"{heading}\n{{}}\n{json.dumps({'entries': entries})}".encode()


def fake_all_reduce(folder):
    """A script beside this may call `all_reduce`, and its stack shows that it waits for others."""
    (folder / "torch/distributed").mkdir(parents=True)
    code = "import time\ndef all_reduce():\n    time.sleep(600)\n"
    (folder / "torch/distributed/distributed_c10d.py").write_text(code)
    for package in "torch", "torch/distributed":
        (folder / package / "__init__.py").touch()
    return "from torch.distributed.distributed_c10d import all_reduce"
