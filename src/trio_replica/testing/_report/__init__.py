"""What is told of a simulation: the report of a failure, and the timeline."""
