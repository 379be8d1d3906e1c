"""Mooncake's transfer engine writes 16 MiB to node2 and reads it back, over every rail.

softverbs cluster --rails 2 --each --expect-traffic -- python mooncake_transfer.py
"""

import socket

from mooncake.engine import TransferEngine
from peer import HOST, IS_TARGET, Buffer, meet, require

address = socket.gethostbyname(HOST)
engine, buffer, peer = TransferEngine(), Buffer(16 << 20), meet()
require(engine.initialize(address, "P2PHANDSHAKE", "rdma", "") == 0, "starting the engine")
require(engine.register_memory(buffer.address, buffer.length) == 0, "registering")

if IS_TARGET:
    peer.send((f"{address}:{engine.get_rpc_port()}", buffer.address))
    require(peer.recv() == buffer.digest(), "the data that was written")
else:
    segment, remote = peer.recv()
    transfer = (segment, buffer.address, remote, buffer.length)
    buffer.scramble()
    written = buffer.digest()
    require(engine.transfer_sync_write(*transfer) == 0, "writing")
    buffer.scramble()
    require(engine.transfer_sync_read(*transfer) == 0, "reading")
    require(buffer.digest() == written, "the data that was read")
    peer.send(written)
print("verified")
