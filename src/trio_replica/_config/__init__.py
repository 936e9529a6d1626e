"""Who this process is: the arguments of `open_replica`, and what schedulers say."""
