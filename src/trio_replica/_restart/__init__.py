"""`run_replica()`: one block after another, until the work is done or the budget is spent."""
