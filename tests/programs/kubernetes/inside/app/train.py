"""A training loop without PyTorch. Each step needs every rank, and RANK 0 prints it."""

import os
import signal
import socket
import sys
import time

rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
master = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])


def save(*_):
    print("saving", flush=True)
    while os.path.exists(f"slow-save-{socket.gethostname()}"):
        time.sleep(1)
    print("saved", flush=True)
    sys.exit()


def connect():
    while True:
        try:
            return socket.create_connection(master)
        except ConnectionRefusedError:
            time.sleep(0.5)


def lead():
    listener = socket.create_server(master)
    others = [listener.accept()[0] for _ in range(size - 1)]
    while not os.path.exists("finish"):
        for other in others:
            other.sendall(b"s")
            if not other.recv(1):
                raise ConnectionError("a rank has gone")
        print("step", flush=True)
        time.sleep(1)
    for other in others:
        other.sendall(b"f")


def follow():
    leader = connect()
    while True:
        order = leader.recv(1)
        if order == b"f":
            return
        if not order:
            raise ConnectionError("RANK 0 has gone")
        leader.sendall(order)


signal.signal(signal.SIGTERM, save)
if rank == 0:
    lead()
else:
    follow()
