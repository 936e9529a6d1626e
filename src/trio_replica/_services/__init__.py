"""What a body can do in an assembled replica, besides ending it. The core knows none of this.

It hands every message that is not its own to `Services`, in `dispatch.py`.

    collectives.py    `barrier`, `broadcast`, `all_gather` and `finish`
    channels.py       messages from any rank to any others
    members.py        the list of who is there
    notices.py        requests to stop, and ranks that will not come back
    silence.py        `allow_silence`, which `hush.py` announces on each link
    pacing.py         how all of those send, so that a verdict never waits behind them

Like the core's, these rules have no socket, task or clock. The async methods that wait for them
are in `_replica`.
"""
