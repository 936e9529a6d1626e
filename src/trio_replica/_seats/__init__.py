"""Finding each process a seat, which comes before the core: second claims, automatic ranks, spares.

    leader.py      `SeatingLeader`: what the leader does with a `join`
    worker.py      `SeatingWorker`: how a process waits without a seat
    unseated.py    the leader's list of those processes
    plan.py        which of them gets which rank, and which process leads
    absences.py    what to say when assembly times out

Like the core's, these rules have no socket, task or clock.
"""
