"""Getting from an address to a peer that belongs here. The core then takes over the connection.

    handshake.py    the first lines of a connection, and the proof of the secret
    dialler.py      a worker's side: dialling until a leader answers
    door.py         the leader's side: accepting, and limits on strangers
    terms.py        whether a worker and the leader have the same replica in mind
    reception.py    what a running block answers to each request
    observers.py    reports and questions, for those who take no seat
    status.py       the other end of those: `query_status` and `ask_leader`

Each connection goes through this alone and in order, so it is ordinary trio code.
"""
