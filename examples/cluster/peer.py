"""What the examples share: a channel between node1 and node2, by TCP, for names and keys."""

import ctypes
import hashlib
import os
import time
from multiprocessing.connection import Client, Connection, Listener

HOST = os.environ["SOFTVERBS_HOST"]
IS_TARGET = HOST == "node2"
_ADDRESS = ("node2", 7000)


def meet() -> Connection:
    if IS_TARGET:
        with Listener(_ADDRESS) as listener:
            return listener.accept()
    for _ in range(1000):
        try:
            return Client(_ADDRESS)
        except ConnectionRefusedError:
            time.sleep(0.05)
    raise TimeoutError("node2 does not listen")


class Buffer:
    """Memory with a fixed address."""

    def __init__(self, length: int) -> None:
        self._bytes = ctypes.create_string_buffer(length)
        self.address, self.length = ctypes.addressof(self._bytes), length

    def scramble(self) -> None:
        self._bytes.raw = os.urandom(self.length)

    def digest(self) -> str:
        return hashlib.sha256(self._bytes.raw).hexdigest()


def require(condition: bool, what: str) -> None:
    if not condition:
        raise SystemExit(f"failed: {what}")
