"""HOST PORT SECONDS: stream one completion that lasts 4 s longer than that, and say how it went."""

import http.client
import json
import sys
from contextlib import suppress

TOKEN_SECONDS = 0.02  # the simulated engine's default

host, port, seconds = sys.argv[1:]
wanted = round((float(seconds) + 4) / TOKEN_SECONDS)
request = {"prompt": "Hello", "max_tokens": wanted, "ignore_eos": True, "stream": True}
client = http.client.HTTPConnection(host, port)
client.request("POST", "/v1/completions", json.dumps(request), {"content-type": "application/json"})
response = client.getresponse()
lines = [response.readline()]
print(json.dumps({"what": "streaming"}), flush=True)
with suppress(OSError, http.client.HTTPException):
    lines += response
chunks = [json.loads(line[6:]) for line in lines if line.startswith(b"data: {")]
whole = [choice["finish_reason"] for choice in chunks[-1].get("choices", [])] == ["length"]
print(json.dumps({"what": "ended", "whole": whole, "chunks": len(chunks)}))
