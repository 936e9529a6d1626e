"""What the body of a block holds: `Replica` and its channels, which wait for the services."""
