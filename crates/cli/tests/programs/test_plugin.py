"""The pytest plugin of the wheel."""

import signal
import subprocess
import sys
from pathlib import Path

import pytest

from softverbs import Cluster, ClusterError, wait_until


def test_commands_run_on_their_hosts(rdma_cluster, tmp_path):
    first, second = rdma_cluster.hosts
    assert (rdma_cluster["node2"], second.address()) == (second, "198.18.1.2")
    done = second.run(
        "hostname; cat; echo $WORD >&2; pwd", input="in\n", env={"WORD": "a"}, cwd=tmp_path
    )
    assert (done.stdout, done.stderr) == (f"node2\nin\n{tmp_path}\n", "a\n")
    assert first.run(["echo", "$HOME  ;", Path("x")]).stdout == "$HOME  ; x\n"
    assert first.run("exit 3", check=False).returncode == 3
    with pytest.raises(ClusterError, match="status 127"):
        first.run(["absent"])
    with pytest.raises(TimeoutError):
        first.run("sleep 1000", timeout=0.05)
    assert not first.processes[-1].running


def test_signals_and_power(rdma_cluster):
    host = rdma_cluster["node1"]
    server = host.start("exec iperf3 -s --forceflush")
    host.wait_for_listener(5201)
    server.wait_for_output("listening")
    server.send_signal(signal.SIGSTOP)
    wait_until(lambda: ") T " in host.run(f"cat /proc/{server.pid}/stat").stdout)
    assert server.kill() == -signal.SIGKILL

    sleeper = host.start("sleep 1000")
    host.kill()
    assert not sleeper.running
    with pytest.raises(ClusterError, match="node1 is off"):
        host.run("true")
    host.restart()
    host.start("exit 1")
    with pytest.raises(ClusterError, match="nothing listens"):
        host.wait_for_listener(5201)


@pytest.mark.rdma_cluster(hosts=3, rails=2)
def test_counters_match_a_transfer(rdma_cluster):
    client, server, idle = rdma_cluster.hosts
    server.start("rping -s -C 10 -S 4096")
    server.wait_for_listener(7174)
    client.run(f"rping -c -a {server.address(rail=2)} -C 10 -S 4096")
    # In each round the server reads the data and writes it back, and each end sends two notes.
    assert client.counters().bytes_sent == 10 * (4096 + 2 * 16)
    assert client.counters("sv1").bytes_received == 10 * (4096 + 2 * 16)
    assert client.counters("sv0").bytes_sent == idle.counters().bytes_received == 0


def test_faults_and_links(rdma_cluster):
    first, second = rdma_cluster.hosts
    second.add_fault("fail=open_device")
    assert [host.run("ibv_devinfo", check=False).returncode != 0 for host in (first, second)] == [
        False,
        True,
    ]
    rdma_cluster.clear_faults()
    second.link_down()
    assert "PORT_DOWN" in second.run("ibv_devinfo").stdout
    second.link_up(rail=1)
    assert "PORT_ACTIVE" in second.run("ibv_devinfo").stdout
    with pytest.raises(ClusterError, match="the fault"):
        rdma_cluster.add_fault("lose")


@pytest.mark.rdma_cluster(hosts=1)
@pytest.mark.parametrize("rdma_cluster", [{"transport": "iwarp"}], indirect=True)
def test_a_parameter_adds_to_the_marker(rdma_cluster):
    (host,) = rdma_cluster.hosts
    assert "iWARP" in host.run("ibv_devinfo").stdout


def test_a_bad_option_is_named():
    with pytest.raises(ClusterError, match="from 1 to 254"):
        Cluster(hosts=0)


def test_a_failure_shows_the_hosts(tmp_path):
    (tmp_path / "test_failing.py").write_text(
        "def test(rdma_cluster):\n"
        "    rdma_cluster['node2'].run('echo word of $SOFTVERBS_HOST')\n"
        "    rdma_cluster['node2'].start('rping -s')\n"
        "    rdma_cluster['node2'].wait_for_listener(7174)\n"
        "    rdma_cluster['node1'].run('rping -c -a node2 -p 1')\n"
    )
    line = [sys.executable, "-m", "pytest", "test_failing.py"]
    output = subprocess.run(line, cwd=tmp_path, capture_output=True, text=True, check=False).stdout
    first, second = output.split("- softverbs node1 -")[1].split("- softverbs node2 -")
    assert "Explained errors:" in first and "REJECTED" in first.split("Explained errors:")[1]
    assert "word of node2" in second and "$ rping -s  [running]" in second


def test_a_cluster_ends_with_a_killed_process():
    code = "import os, softverbs; c = softverbs.Cluster(); print(c.name, flush=True); os.kill(os.getpid(), 9)"
    name = subprocess.run(
        [sys.executable, "-c", code], stdout=subprocess.PIPE, text=True, check=False
    ).stdout.strip()
    assert name.startswith("python-")
    wait_until(lambda: name not in Path("/proc/net/unix").read_text())
