"""NCCL's IB transport sends to node2 over two rails, one of which is cut halfway. It needs no GPU.

softverbs cluster --rails 2 --each --expect-traffic -- python nccl_failover.py

NCCL's collectives need CUDA, so this calls the transport's own table of functions, with host memory.
The table is not exported, and its layout is that of NCCL 2.32.
"""

import ctypes
import os
import subprocess
import sysconfig
import time
from collections.abc import Callable
from ctypes import byref, c_int, c_size_t, c_void_p

from peer import IS_TARGET, Buffer, meet, require

LIBRARY = f"{sysconfig.get_path('purelib')}/nvidia/nccl/lib/libnccl.so.2"
#: The places of the functions in `ncclNet_v12_t`.
PLACES = {
    "init": 1,
    "devices": 2,
    "listen": 4,
    "connect": 5,
    "accept": 6,
    "regMr": 7,
    "isend": 10,
    "irecv": 11,
    "test": 13,
    "makeVDevice": 19,
}
HOST_MEMORY = 1
ROUNDS = 10


def find_table() -> int:
    """The address of `ncclNetIb`, by its distance from a function that is exported."""
    lines = subprocess.check_output(["nm", "--defined-only", LIBRARY], text=True).splitlines()
    offsets = {words[2]: int(words[0], 16) for words in map(str.split, lines)}
    known = ctypes.cast(ctypes.CDLL(LIBRARY).ncclGetVersion, c_void_p).value or 0
    return known - offsets["ncclGetVersion"] + offsets["ncclNetIb"]


os.environ["NCCL_IB_RESILIENCY_PORT_FAILOVER"] = "1"
# By default NCCL gives a rail up after half a minute.
os.environ["NCCL_IB_TIMEOUT"] = "14"
TABLE = (c_void_p * (max(PLACES.values()) + 1)).from_address(find_table())


def call(name: str, *arguments: object) -> None:
    function = ctypes.CFUNCTYPE(c_int, *[c_void_p] * len(arguments))(TABLE[PLACES[name]] or 0)
    require(function(*arguments) == 0, name)


def repeat(name: str, arguments: Callable[[object], tuple[object, ...]]) -> c_void_p:
    """Calls a function that never blocks until it has stored its result."""
    result = c_void_p()
    while not result:
        call(name, *arguments(byref(result)))
        time.sleep(0.0005)
    return result


context, count, both_rails = c_void_p(), c_int(), c_int()
call("init", byref(context), 1, (c_int * 8)(*[-1] * 8), None, None)
call("devices", byref(count))
require(count.value >= 2, "finding two devices")
call("makeVDevice", byref(both_rails), (c_int * 9)(2, 0, 1))

peer, handle, unused = meet(), ctypes.create_string_buffer(128), byref(c_void_p())
if IS_TARGET:
    listener = repeat("listen", lambda out: (context, both_rails.value, handle, out))
    peer.send(handle.raw)
    comm = repeat("accept", lambda out: (listener, out, unused))
else:
    handle.raw = peer.recv()
    comm = repeat("connect", lambda out: (context, both_rails.value, handle, out, unused))

buffer = Buffer(4 << 20)
region = repeat("regMr", lambda out: (comm, buffer.address, buffer.length, HOST_MEMORY, out))
for number in range(ROUNDS):
    if IS_TARGET:
        data, sizes = (c_void_p * 1)(buffer.address), (c_size_t * 1)(buffer.length)
        lists = (data, sizes, (c_int * 1)(), (c_void_p * 1)(region), (c_void_p * 1)())
        request = repeat("irecv", lambda out: (comm, 1, *lists, out))  # noqa: B023
    else:
        buffer.scramble()
        message = (comm, buffer.address, buffer.length, 0, region, None)
        request = repeat("isend", lambda out: (*message, out))  # noqa: B023
        if number == ROUNDS // 2:
            subprocess.check_call(["softverbs", "link", "down", "node2/2"])
    repeat("test", lambda out: (request, out, (c_int * 8)()))  # noqa: B023
    peer.send(buffer.digest())
    require(peer.recv() == buffer.digest(), f"the data of round {number}")
print("verified")
