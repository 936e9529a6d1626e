"""The protocol's messages and decisions. Nothing here has a socket, a task or a clock."""
