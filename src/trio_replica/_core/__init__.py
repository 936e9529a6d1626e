"""The rules of a replica with fixed ranks: assembly, liveness, the verdict and the goodbye.

THEORY OF OPERATION

Ranks cannot agree among themselves on who is there or who failed first, because each sees things
happen in another order. So rank 0, the leader, decides for all. Each worker has one connection to
it, and the order in which the leader reads those is the truth.

A replica's life has four parts.

1. Assembly. Workers take their seats. Nobody has started, so a worker that is lost is forgiven:
   its seat is freed, and it may come back. When every seat is taken, the leader says `assembled`.

2. Liveness. Both ends of each connection send `beat` several times within the other's silence
   timeout. A process that dies is noticed at once, because its kernel ends the stream. One that is
   frozen, or whose host is gone, ends nothing. It is noticed when no byte has come from it for a
   whole timeout. Either way the result is one call, `lost`.

3. The verdict. After assembly, the first cause to reach the leader ends the replica: a lost worker,
   or a rank's own `leave`. The leader sends every rank the same `end`, and each cancels its body.
   Whatever follows is a consequence, and is ignored. A worker that loses the leader has nobody to
   ask, and gives itself the verdict that rank 0 was lost.

4. The goodbye. A socket that is closed too early can destroy the verdict on its way. So the leader
   stops sending, and waits briefly for each worker to hang up.

For a frozen worker, that comes to this:

    Link.check            finds that the worker's deadline has passed, and returns `Silent`
    Leader.lost           is given that loss, and calls
    Leader.drop           which sees that the replica has assembled, and so calls
    Leader.end_replica    which sends the verdict to the workers, and hands it to its own rank
    Member._end_with      which, on every rank, asks for the effect `CancelBody`
    Block.perform         which, back in `_block.py`, cancels the scope round the body

A check that comes late first puts the deadline off by as much, in case we were the one stalled. On
a real clock every check is a moment late, so it is the second that returns `Silent`.

HOW THE RULES ARE WRITTEN

The hard bugs of a protocol are races: a deadline that passes as the answer arrives, or a rank that
stalls just as another fails. Those are nearly impossible to provoke in tasks that wait on sockets.
So nothing here has a socket, a task or a clock. A rule is a plain method, which is told what
happened and, as `now`, when. It changes its state, and appends what it wants done to the rank's
one list of `effects`. The tasks in `_block.py` call the rules and perform that list. A test can
call the same rules in every possible order.

    effects.py    what a rule can ask for
    link.py       one connection: lines, beats, silence and the goodbye
    member.py     `Member`: what every rank does, the leader's own included
    leader.py     `Leader`, a member that also decides
    worker.py     `Worker`, a member that has to hear those decisions over a link

The messages that they exchange are plain data, defined in `_wire/messages.py`.

WHAT IS LEFT OUT

The core starts from a peer that belongs here and has a seat, and it imports nothing that leads up
to that or builds on it. `_admission` dials, accepts, and checks the secret. `_seats` decides who
sits where. `_services` has collectives, channels and the like, and is handed every message that
the core does not know. None of them is needed to follow a loss.

They do leave some marks here:

- `_seats` subclasses `Leader` and `Worker`. Its overrides look after the peers that have no seat,
  and none of them changes what happens when a running rank is lost.
- Services set `Leader.done`, `Leader.leaving` and `Member.end_is_final`, which go into the verdict.
- A service may put a `queue` on a link, for what it has yet to send. A link "is delivering" while
  our last words wait in that queue. Without services there is no queue, and that is never so.
"""
