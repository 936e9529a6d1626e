"""`report.json`: its `format`, which users store and parse, and its `writer`."""
