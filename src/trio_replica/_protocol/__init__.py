"""Every rule of the protocol. Nothing here has a socket, a task or a clock.

The hard bugs of a protocol are races: a deadline that passes as the answer arrives, or a rank
that stalls just as another fails. They are nearly impossible to provoke on purpose while the
rules live in tasks that wait on sockets. So here each rule is a plain method. It is told what
happened and, as `now`, when. It returns a list of effects (see `effects.py`), and its object's
`deadline` says when it next wants to be told the time. A test can then try every order of events.

One rank's rules are put together like this:

    Endpoint                      endpoint.py, leader_endpoint.py, worker_endpoint.py
      |- MemberState              where this rank stands, and what its block comes to
      |    `- Mailbox, RosterCopy its channels, and its list of who is there
      |- LeaderState              on the leader only: seats, collectives and the verdict
      |    |- Relay, Roster       the leader's part in those two
      |    |- Bench               processes without a seat: automatic ranks, and spares
      |    `- Absences            what to say if assembly times out
      |- Questions                on the leader only: outsiders who wait for its program
      `- a Link per connection    lines in, lines out, and the goodbye
           |- a handshake         first
           `- Liveness            afterwards: beats and silence
                |- AllowedSilence
                `- Pacer          keeps users' values out of the verdict's way

To learn the protocol, read `messages.py`, `leader.py` and `member.py`, which know nothing of
time, and then `liveness.py` and `link.py`, which know little else.
"""
