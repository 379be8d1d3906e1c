"""Two clients go on when their server loses a rail. Run it with pytest."""

import pytest

from softverbs import Cluster, wait_until


@pytest.mark.rdma_cluster(hosts=3, rails=2, failover=True)
def test_clients_survive_the_loss_of_a_rail(rdma_cluster: Cluster) -> None:
    server, *clients = rdma_cluster.hosts
    for port, client in enumerate(clients, 7000):
        server.start(f"rping -s -p {port} -S 4096")
        server.wait_for_listener(port)
        client.start(f"rping -c -a {server.name} -p {port} -V -S 4096")
    wait_until(lambda: [qp["migration"] for qp in server.qps()] == ["armed", "armed"])

    server.link_down(rail=1)

    wait_until(lambda: all(host.counters(port=2).bytes_received > 100_000 for host in clients))
    assert all(process.running for host in clients for process in host.processes)
