"""`report.json`: its `format`, which users store and parse, its `writer`, and the `merging`."""
