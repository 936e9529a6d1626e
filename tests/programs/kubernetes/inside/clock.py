"""Tells the program outside what time it is here."""

import time

while True:
    print(time.monotonic(), flush=True)
    time.sleep(0.5)
