"""HOST PORT [KEY]: with a key, stream one completion after another. With none, ask once."""

import http.client
import json
import sys
import time

REQUEST = json.dumps({"prompt": "Hello", "max_tokens": 3, "stream": True})


def ask(host, port, key=None):
    # A new connection each time, so that the Service chooses a pod each time.
    client = http.client.HTTPConnection(host, port, timeout=5)
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    try:
        client.connect()
        client.sock.settimeout(30)
        client.request("POST", "/v1/completions", REQUEST, headers)
        response = client.getresponse()
        if response.status != 200:
            return f"status {response.status}"
        return "whole" if b'"length"' in response.read() else "cut short"
    except (OSError, http.client.HTTPException) as error:
        return type(error).__name__
    finally:
        client.close()


while True:
    print(ask(*sys.argv[1:]), flush=True)
    if len(sys.argv) < 4:
        break
    time.sleep(0.7)
