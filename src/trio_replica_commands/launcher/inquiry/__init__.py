"""The few seconds between a doubtful failure and the end of the replica.

Say that RANK 1 raises, closes its connections, and then takes 2 s to clean up. RANK 0 is the first
to exit, with "connection closed by peer". If its node failed the replica at once, every node would
blame RANK 0, and our SIGTERM would end RANK 1 before it had printed the real error.

So that node only tells the leader, and the replica stays live. The leader tells every node that an
inquiry is open, and waits a little for a child to fail with an error of its own. If none does, or
if the trouble was a hang to begin with, it has every node look at its children's stacks. Then it
fails the replica with its account.

A failure that leaves no doubt, when no inquiry is open, ends the replica at once.

`node` and `leader` are the two sides of this, and `messages` is what they say. A node's `observer`
looks at its children, `hangs` raises the alarm when none makes progress, and `account` draws the
conclusion, with `suspects` if there is no plain cause.
"""
