"""A plain TCP program that streams numbered blocks and checks them.

usage: sdp_stream.py send|receive ADDRESS PORT BLOCKS

The sender ends after BLOCKS or, with 0, on SIGTERM. The receiver prints a line for each block.
"""

import itertools
import random
import signal
import socket
import sys

role, address, blocks = sys.argv[1], (sys.argv[2], int(sys.argv[3])), int(sys.argv[4])


def block(number):
    """Long ones, which go by RDMA Read, take turns with short ones."""
    return random.Random(number).randbytes(300_000 if number % 2 == 0 else 3_000)


def send():
    stop = []
    signal.signal(signal.SIGTERM, lambda *_: stop.append(True))
    sock = socket.create_connection(address)
    print("connected", flush=True)
    for number in itertools.count():
        if stop or number == blocks > 0:
            break
        sock.sendall(block(number))
    print(f"{number} blocks in all")
    # It leaves the socket open: exiting must send the rest.
    sock.detach()


def receive():
    sock = socket.create_server(address).accept()[0]
    for number in itertools.count():
        expected, got = block(number), b""
        while len(got) < len(expected) and (more := sock.recv(len(expected) - len(got))):
            got += more
        if not got:
            print(f"{number} blocks in all")
            return
        assert got == expected, f"block {number} differs"
        print(f"block {number}", flush=True)


{"send": send, "receive": receive}[role]()
