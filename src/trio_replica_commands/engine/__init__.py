"""A multi-node inference engine with no GPU and no weights, built on the public API alone.

`node` is one rank's life: start reading there. What sets vLLM and SGLang apart is in `dialects`.

On the leader, `api` routes each HTTP request. `generating` has `requests` parse it, and hands it to
`scheduler`, whose steps pass through every rank's shard of the `model`.

`command` sorts the command line and any `config_file` into flags. Each flag is declared beside
what it decides: in `placement`, `faults` or `settings`.
"""
