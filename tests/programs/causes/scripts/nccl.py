"""A replay of PyTorch's NCCL backend, for a machine with no GPU.

It has NCCL's and PyTorch's words, their ways of ending a process, and their flight record. No data
moves: a collective is complete once every RANK has left a file that says it has entered.
"""

import ctypes
import json
import os
import threading
import time
from datetime import datetime
from pathlib import Path

import torch
import torch.distributed as dist
from plan import RANK, WORLD_SIZE

REMOTE_ERROR = """\
NCCL error in: /pytorch/torch/csrc/distributed/c10d/NCCLUtils.cpp:94, \
remote process exited or there was a network error, NCCL version 2.27.5
ncclRemoteError: A call failed possibly due to a network error or a remote process exiting \
prematurely.
Last error:
socketProgress: Connection closed by remote peer localhost<42830>"""

WATCHDOG_LOG = """\
{log}:757] {timeout}
{log}:2395] {group}  failure detected by watchdog at work sequence id: {number} \
PG status: last enqueued work: {number}, last completed work: {completed}
{log}:818] [Rank {rank}] Some NCCL operations have failed or timed out. Due to the asynchronous \
nature of CUDA kernels, subsequent GPU operations might run on corrupted/incomplete data.
{log}:832] [Rank {rank}] To avoid data inconsistency, we are taking the entire process down.
{log}:2119] {group} Process group watchdog thread terminated with exception: {timeout}
{frames}
terminate called after throwing an instance of 'c10::DistBackendError'
  what():  {group} Process group watchdog thread terminated with exception: {timeout}
{frames}
"""

WATCHDOG_FRAMES = """\
Exception raised from checkTimeout at \
/pytorch/torch/csrc/distributed/c10d/ProcessGroupNCCL.cpp:760 (most recent call first):
frame #0: c10::Error::Error(c10::SourceLocation, std::string) + 0x99 (0x7f51c0b98969 in libc10.so)
frame #1: c10d::ProcessGroupNCCL::WorkNCCL::checkTimeout(std::optional<std::chrono::duration<long, \
std::ratio<1l, 1000l> > >) + 0x1e1 (0x7f5161ea04e1 in libtorch_cuda.so)
frame #2: c10d::ProcessGroupNCCL::Watchdog::runLoop() + 0x222 (0x7f5161ea81a2 in libtorch_cuda.so)
frame #3: c10d::ProcessGroupNCCL::Watchdog::run() + 0x10f (0x7f5161ea9a0f in libtorch_cuda.so)
frame #4: <unknown function> + 0xdc253 (0x7f51c46b0253 in libstdc++.so.6)
frame #5: clone + 0x44 (0x7f51d066aa04 in libc.so.6)
"""


class Group:
    """The default group. After `timeout` seconds a wait raises, or the watchdog aborts."""

    def __init__(self, timeout=600, has_watchdog=True):
        self._timeout = timeout
        self._has_watchdog = has_watchdog
        self._entries = []
        torch._C._distributed_c10d._dump_nccl_trace_json = self._dump

    def all_reduce(self, tensor):
        """Enqueue it and return at once, as on a GPU."""
        self._entries.append(self._new_entry(tensor))
        Path(f"entered-{len(self._entries)}-{RANK}").touch()

    def is_done(self):
        """Whether the last collective is complete. Scripts poll this where a GPU's would block."""
        entry = self._entries[-1]
        files = [Path(f"entered-{len(self._entries)}-{rank}") for rank in range(WORLD_SIZE)]
        now = time.time_ns()
        if all(file.exists() for file in files):
            entry.update(state="completed", retired=True, time_discovered_completed_ns=now)
            return True
        if Path("closed").exists():
            raise dist.DistBackendError(REMOTE_ERROR)
        waited_ms = (now - entry["time_created_ns"]) // 10**6
        if waited_ms > entry["timeout_ms"]:
            if self._has_watchdog:
                _abort_as_watchdog(entry, waited_ms)
            raise RuntimeError("NCCL operation timed out")
        return False

    def close(self):
        Path("closed").touch()

    def _new_entry(self, tensor):
        number = len(self._entries) + 1
        return {
            "collective_seq_id": number,
            "input_dtypes": ["Float"],
            "input_sizes": [list(tensor.shape)],
            "is_p2p": False,
            "op_id": number,
            "output_dtypes": ["Float"],
            "output_sizes": [list(tensor.shape)],
            "p2p_seq_id": 0,
            "pg_id": 0,
            "process_group": ["0", "default_pg"],
            "profiling_name": "nccl:all_reduce",
            "record_id": number - 1,
            "retired": False,
            "state": "scheduled",
            "thread_id": str(threading.get_ident()),
            "thread_name": "python",
            "time_created_ns": time.time_ns(),
            "time_discovered_completed_ns": 0,
            "time_discovered_started_ns": 0,
            "timeout_ms": self._timeout * 1000,
        }

    def _dump(self, includeCollectives=True, onlyActive=False):
        active = [entry for entry in self._entries if not entry["retired"]]
        status = {
            "last_completed_collective": str(len(self._entries) - len(active)),
            "last_enqueued_collective": str(len(self._entries)),
            "last_started_collective": "-1",
        }
        config = {"desc": "default_pg", "name": "0", "ranks": str(list(range(WORLD_SIZE)))}
        record = {
            "comm_lib_version": "2.27.5",
            "nccl_comm_state": {},
            "pg_config": {"0": config},
            "pg_status": {"0": status},
            "version": "2.10",
        }
        entries = active if onlyActive else self._entries
        if includeCollectives is not False and entries:
            record["entries"] = entries
        return json.dumps(record, separators=(",", ":"), sort_keys=True).encode()


def _abort_as_watchdog(entry, waited_ms):
    number = entry["collective_seq_id"]
    timeout = (
        f"[Rank {RANK}] Watchdog caught collective operation timeout: WorkNCCL(SeqNum={number}, "
        f"OpType=ALLREDUCE, NumelIn=4, NumelOut=4, Timeout(ms)={entry['timeout_ms']}) "
        f"ran for {waited_ms} milliseconds before timing out."
    )
    text = WATCHDOG_LOG.format(
        log=f"[rank{RANK}]:[E{datetime.now():%m%d %H:%M:%S.%f}000 ProcessGroupNCCL.cpp",
        group=f"[PG ID 0 PG GUID 0(default_pg) Rank {RANK}]",
        rank=RANK,
        number=number,
        completed=number - 1,
        timeout=timeout,
        frames=WATCHDOG_FRAMES,
    )
    os.write(2, text.encode())
    # The watchdog is a thread that Python has never heard of.
    libc = ctypes.CDLL(None)
    libc.pthread_create(ctypes.byref(ctypes.c_ulong()), None, libc.abort, None)
    time.sleep(3600)
