"""A command's log as text and as JSON, whatever a record holds."""

import json
import logging
import math

from trio_replica_commands import logs as output


def test_only_our_own_line_breaks_start_a_line():
    message = "too slow.\n  a note\r\x1b"
    record = logging.makeLogRecord({"msg": message, "levelno": 20, "levelname": "INFO"})
    record.multiline = True
    assert output.TextFormatter().format(record)[9:] == "trio-replica: too slow.\n  a note\\r\\x1b"
    entry = json.loads(output.JsonFormatter().format(record))
    assert (entry["message"], set(entry)) == (message, {"time", "level", "message"})


def test_log_formats_keep_text_as_text():
    facts = {"lines": ["a\rb"], "timeout": math.inf, "missing": (1, 2)}
    record = logging.makeLogRecord(
        {"msg": "x\n\x9b\udc80", "levelno": 20, "levelname": "INFO"} | facts
    )
    assert (
        output.TextFormatter().format(record)[9:] == "trio-replica: x\\n\\x9b\\udc80\n    | a\\rb"
    )
    line = output.JsonFormatter().format(record)
    assert line.isascii() and line.isprintable()
    assert json.loads(line) | {"time": ""} == {
        "time": "",
        "level": "info",
        "message": "x\n\x9b\udc80",
        "lines": ["a\rb"],
        "timeout": "Infinity",
        "missing": [1, 2],
    }
