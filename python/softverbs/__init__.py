"""RDMA clusters for tests, with no adapter and no root.

pytest finds the fixture ``rdma_cluster`` by itself. Other code can use :class:`Cluster`::

    with softverbs.Cluster(hosts=2) as cluster:
        client, server = cluster.hosts
        server.start("rping -s -C 3")
        server.wait_for_listener(7174)
        client.run("rping -c -a node2 -C 3 -V")
"""

from ._cluster import Cluster
from ._host import Counters, Host
from ._process import Process
from ._program import ClusterError, wait_until

__all__ = ["Cluster", "ClusterError", "Counters", "Host", "Process", "wait_until"]
