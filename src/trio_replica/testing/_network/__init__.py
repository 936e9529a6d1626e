"""The simulated machines, and the TCP network between them. It behaves as Linux does.

From the bottom up, each module built on those before it:

    waiting     timers, on which the whole network runs, and the place where a task waits
    cluster     the machines, their names and ports, and what is cut or slow between them
    connection  an open connection: its buffers, the wire, closes, resets and timeouts
    options     the values behind `setsockopt`
    kernel      a process, and its sockets as they bind, listen and dial
    names       the resolver
    sockets     trio's and the standard library's interfaces to those sockets
    hooks       what makes trio and the standard library use all this on a node

There are two ways in. The library finds a `Process` behind `_net.seam`, and reads and writes a
`Connection` directly. Users' code calls `trio.socket.socket()` or `getaddrinfo()`, and the hooks
answer. The library's dials go through the hooks too, so that they run trio's real connecting code.

The kernel's work is done in callbacks from the timers, never in a task of the process. That is
why a frozen process still accepts, buffers and sends.
"""
