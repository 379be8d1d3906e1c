"""NIXL, on UCX, writes 16 MiB to node2 and reads it back.

softverbs cluster --each --expect-traffic -- python nixl_transfer.py
"""

import time

from nixl_cu12._api import nixl_agent, nixl_agent_config
from peer import HOST, IS_TARGET, Buffer, meet, require

agent, buffer, peer = (
    nixl_agent(HOST, nixl_agent_config(backends=["UCX"])),
    Buffer(16 << 20),
    meet(),
)
agent.register_memory([(buffer.address, buffer.length, 0, "")], "DRAM")


def transfer(operation: str, target: str, remote: int) -> None:
    ends = [
        agent.get_xfer_descs([(at, buffer.length, 0)], "DRAM") for at in (buffer.address, remote)
    ]
    request = agent.initialize_xfer(operation, *ends, target)
    state = agent.transfer(request)
    while state == "PROC":
        time.sleep(0.001)
        state = agent.check_xfer_state(request)
    require(state == "DONE", operation)
    agent.release_xfer_handle(request)


if IS_TARGET:
    peer.send((agent.get_agent_metadata(), buffer.address))
    while not peer.poll(0.01):
        agent.get_new_notifs()
    require(peer.recv() == buffer.digest(), "the data that was written")
else:
    metadata, remote = peer.recv()
    target = agent.add_remote_agent(metadata)
    buffer.scramble()
    written = buffer.digest()
    transfer("WRITE", target, remote)
    buffer.scramble()
    transfer("READ", target, remote)
    require(buffer.digest() == written, "the data that was read")
    peer.send(written)
print("verified")
