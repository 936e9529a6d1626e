"""Why an attempt failed: the evidence, the verdict, and what is done with it.

When one child fails, the others soon fail too or wait for ever, and a victim is often the first to
exit. So the order of the exits proves little. We name a RANK only on evidence, best first:

1. It failed by itself. Its exception is not one of those that say that a peer has gone.
2. It is stopped by a signal.
3. PyTorch's records show that the others wait in a collective which it never entered.
4. Every other RANK is seen to be waiting.

With none of those, the cause is unknown. An error that most RANKs share is the job's own.

The evidence flows one way, and ends in one record, the `failure`:

    hooked        what a child's Python processes tell us, through `../hook/`
    errors        which error ended a child, and whether it is a victim's
    stacks        where a process is
    collectives   who waits for whom
    observer      a node puts those together, as the `facts` about each of its children
    inquiry       the leader gathers every node's facts
    verdict       it weighs them. That is pure, and so is `slowness`, for a live job
    history       the attempts so far, and whether a host is to lose its seat
    report        the file, with its `report_format` and `report_merging`
"""
