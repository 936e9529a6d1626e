"""An experiment: does every node name the right RANK when a real job goes wrong?

Each run is a job of three nodes, whose script in `scripts/` does nothing to help a launcher. One
RANK goes wrong at step 5, and the RANKs take turns at being that one. `faults` lists the cases:

- Errors: raised, logged, printed before an exit, under `@record`, in a helper process, followed by
  a slow or blocked cleanup, just after another RANK's handled one, or on every RANK.
- Endings with no error: an early exit with 0, SIGKILL and a segmentation fault.
- Hangs: deadlocks, a sleep in C that holds the GIL, SIGSTOP, a skipped collective, and hangs in
  `backward` or across two groups. Most run with `--hang-timeout 3`.
- An exception and a SIGSTOP under JAX, and four failures under NCCL.
- A RANK that is three times slower, and healthy jobs with a long evaluation, a slow checkpoint or a
  handled error.

gloo and JAX are real, on the CPU. The NCCL cases replay its messages, as its source and PyTorch's
word them, and its flight record.

A run is right only if every node names that RANK and no other, and shows its error or its line. A
healthy job must succeed, and `status --stacks` must name no suspect and no slow RANK in the middle
of it. Four jobs run at once by default, so the times are rough.
"""
