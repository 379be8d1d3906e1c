"""Starting and stopping a cluster."""

from __future__ import annotations

import os
import secrets
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from ._host import Host
from ._program import TIMEOUT, ClusterError, Control, program

#: Keeps the cluster up for as long as its input is open, and so no longer than our process lives.
_KEEPER = """
trap '' PIPE
program=$1 name=$2 folder=$3
shift 3
if "$program" cluster --name "$name" --detach "$@"; then
    echo up
    read -r _
    "$program" cluster stop "$name"
fi
rm -rf -- "$folder"
"""


def _flags(options: Mapping[str, object]) -> Iterator[str]:
    for name, given in options.items():
        for value in given if isinstance(given, (list, tuple)) else [given]:
            if isinstance(value, bool):
                value = "on" if value else "off"
            if value is not None:
                text = os.fspath(value) if isinstance(value, os.PathLike) else value
                yield f"--{name.replace('_', '-')}={text}"


class Cluster:
    """A running cluster. It ends with :meth:`stop`, its ``with`` block or this process.

    Each keyword is an option of ``softverbs cluster``, such as ``hosts=3``, ``failover=True`` or
    ``fault=["loss=1%"]``.
    """

    def __init__(self, **options: object) -> None:
        __tracebackhide__ = True
        self.name = f"python-{secrets.token_hex(8)}"
        self.hosts: list[Host] = []
        keeper = ["/bin/sh", "-c", _KEEPER, "sh", program(), self.name]
        # Each host has a /dev/shm of its own.
        is_shared = Path(tempfile.gettempdir()).resolve().parts[:3] != ("/", "dev", "shm")
        folder = tempfile.mkdtemp(prefix="softverbs-cluster-", dir=None if is_shared else "/tmp")
        self._control = Control(self.name, Path(folder))
        self._keeper = subprocess.Popen(
            [*keeper, folder, *_flags(options)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            errors="replace",
            start_new_session=True,
        )
        if not (self._keeper.stdout and self._keeper.stdout.readline()):
            raise ClusterError(self._keeper.communicate()[1].strip())
        names = self._control.run("on", "node1", "--", "printenv", "SOFTVERBS_HOSTS")
        self.hosts = [Host(self._control, name) for name in names.strip().split(",")]

    def __enter__(self) -> Cluster:  # noqa: PYI034 - typing.Self needs Python 3.11
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def __getitem__(self, name: str) -> Host:
        return {host.name: host for host in self.hosts}[name]

    def add_fault(self, fault: str, *, seed: int | None = None) -> None:
        """Puts a fault in force on every host that is on."""
        seeding = [] if seed is None else [f"--seed={seed}"]
        self._control.run("fault", "add", *seeding, "--", fault)

    def clear_faults(self) -> None:
        self._control.run("fault", "clear")

    def stop(self) -> None:
        """Ends all that runs in it. The output of its processes can still be read."""
        if self._keeper.returncode is None:
            for host in self.hosts:
                for process in host.processes:
                    process._close()
            self._keeper.communicate("\n", timeout=TIMEOUT)
