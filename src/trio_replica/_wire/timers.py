"""Every fixed duration of the protocol.

A slow leader or a slow network must not keep a replica from forming. So the waits before
assembly are renewed by progress, and when one runs out the answer is to go on trying.
"""

# Between a failed dial and the next. Short at first, since the leader is often just starting.
FIRST_PAUSE_SECONDS = 0.005
PAUSE_GROWTH = 1.5
LONGEST_PAUSE_SECONDS = 0.25

# When a dial has had no answer for this long, another is started beside it.
DIAL_SECONDS = 5.0
# The least that a worker waits for the leader to answer its handshake.
ANSWER_SECONDS = 10.0
# What the leader allows for a dialler's first line, and the least that it allows for a later one.
HANDSHAKE_SECONDS = 5.0
# The longest that an observer's question waits for the leader's program.
QUESTION_SECONDS = 30.0

# When a rank that is still waiting for assembly says so: first, and from then on.
FIRST_REMINDER_SECONDS = 1.0
REMINDER_SECONDS = 5.0

SHORTEST_BEAT_SECONDS = 0.005

# How long a rank that has said its last words waits for a peer that makes no progress.
GOODBYE_SECONDS = 0.75
PROGRESS_CHECK_SECONDS = 0.125
# The `grace` of the waits for an answer. With it, a stuck peer's goodbye is still under a second.
GRACE_SECONDS = 0.2
