"""What the programs of SDP's cases share. Their first argument is "tcp" or "sdp".

With "tcp" they open plain TCP sockets, so Linux itself shows that each expectation is right, and
`--sdp` that it still holds. With "sdp" they open AF_SDP.
"""

import ctypes
import errno
import os
import random
import select
import socket
import sys
import threading
import unittest
from pathlib import Path

AF_SDP = 27
FAMILY = {"tcp": socket.AF_INET, "sdp": AF_SDP}[sys.argv[1]]
IS_SDP = FAMILY == AF_SDP or bool(os.environ.get("SOFTVERBS_SDP"))
SYS_WRITE, SYS_CLOSE = {"x86_64": (1, 3), "aarch64": (64, 57)}[os.uname().machine]
LIMIT = 60
BULK = random.Random(1).randbytes(3 << 20)
libc = ctypes.CDLL(None, use_errno=True)


def is_on_tcp(sock):
    """Asks the kernel, past the C library. A descriptor of SDP's is not a TCP socket."""
    return any(
        line.split()[9] == str(os.fstat(sock.fileno()).st_ino)
        for table in ("tcp", "tcp6")
        for line in Path("/proc/net", table).read_text().splitlines()
    )


def new(family=socket.AF_INET):
    # Python knows no addresses for AF_SDP, so it is told that the socket is an ordinary one.
    raw = socket.socket(family if FAMILY == socket.AF_INET else FAMILY)
    return socket.socket(family, socket.SOCK_STREAM, 0, raw.detach())


def drain(sock):
    return b"".join(iter(lambda: sock.recv(1 << 20), b""))


def shows(sock, events, limit=LIMIT):
    watcher = select.poll()
    watcher.register(sock, events)
    return sum(shown for _, shown in watcher.poll(limit * 1000))


class Fixture(unittest.TestCase):
    def new(self, family=socket.AF_INET):
        return self.enterContext(new(family))

    def listener(self):
        sock = self.new()
        sock.bind(("127.0.0.1", 0))
        sock.listen()
        return sock

    def connect(self, address):
        sock = self.new()
        sock.connect(address)
        return sock

    def pair(self):
        with self.listener() as listener:
            client = self.connect(listener.getsockname())
            return client, self.enterContext(listener.accept()[0])

    def in_thread(self, work, *arguments):
        thread = threading.Thread(target=work, args=arguments)
        thread.start()
        self.addCleanup(thread.join)

    def in_child(self, work):
        child = os.fork()
        if child == 0:
            try:
                work()
                os._exit(0)
            finally:
                os._exit(1)
        self.addCleanup(lambda: self.assertEqual(os.waitpid(child, 0)[1], 0))

    def fails(self, number, call, *arguments):
        with self.assertRaises(OSError) as caught:
            call(*arguments)
        self.assertEqual(errno.errorcode[caught.exception.errno], errno.errorcode[number])

    def assert_echoes(self, sock):
        self.in_thread(lambda: (sock.sendall(BULK), sock.shutdown(socket.SHUT_WR)))
        self.assertTrue(drain(sock) == BULK)


def main():
    unittest.main(argv=sys.argv[:1] + sys.argv[2:])
