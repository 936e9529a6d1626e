"""A multi-node inference engine with no GPU and no weights, built on the public API alone.

`node` is one rank's life: start reading there. On the leader, `api` turns HTTP requests into
work for `scheduler`, whose steps pass through every rank's `shard`. What sets vLLM and
SGLang apart is in `dialects`.
"""
