"""`trio-replica run`: any command as an all-or-nothing replica.

Start at `node.py`, which tells one node's life from top to bottom. The rest stands around it:

- Before it. `run` is the command. It reads a `job`, which is each feature's own options, with
  `torchrun`'s flags translated. `meeting` works out the rendezvous, and `command` what to run.
- Above it. The `supervisor` is the process, which has several nodes under `--local`. `signals` and
  `terminal` pass on what the process is sent.
- Within an `attempt`. The `placement` gives each of the `children` its RANK, their `output` is
  passed on, and their `readiness` is checked. They may find each other through the `store`. A
  `job_policy` or a `server_policy` says what an exit or a signal means. `status` follows the
  events, and `health` shows it.
- After a failure, or one of the `hangs`. `blame` finds the cause, which every node logs and puts in
  its report. `restarts` prepares the next attempt, and `warm` starts its children early. If there
  is none, the node has its `outcome`.
"""
