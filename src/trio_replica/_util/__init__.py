"""Plumbing that knows nothing of replicas. Any layer may use it."""
