"""`trio-replica run`: any command as an all-or-nothing replica, on the public API alone.

The `supervisor` is the process. It passes signals to its `node`, of which `--local` makes several.
A node calls `run_replica`, whose body is an `attempt`: a `job_attempt`, or with `--serve` a
`server_attempt`. An attempt runs the `children`, and checks their `readiness`. They all write to
`status`, and `health` and `progress` show that. `signals` decides what each signal means,
`forwarding` which processes get it, and `terminal` does job control. What the children write
passes through `output`.

When something goes wrong, an `inquiry` weighs the `diagnosis` and the `stacks` of each child. It
ends in a `failure`, which every node logs and puts in its `report`. `restarts` prepares for the
next attempt, `handover` holds it back while an old child may still run, and `warm` starts its
children early.
"""
