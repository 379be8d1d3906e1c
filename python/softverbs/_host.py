"""One host of a cluster."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ._process import Command, Process, StrPath, last_lines
from ._program import TIMEOUT, ClusterError, Control, wait_until

#: The state of a listening socket in ``/proc/net/tcp``.
_TCP_LISTEN = "0A"


@dataclass(frozen=True)
class Counters:
    """What a host's ports have counted since it started, for all programs, past and present."""

    #: By their names in sysfs, such as ``port_xmit_packets`` and ``rcvd_rnr_err``.
    by_name: Mapping[str, int]

    @property
    def bytes_sent(self) -> int:
        """Of payload. Ports count in words, so it is rounded down to four bytes."""
        return 4 * self.by_name["port_xmit_data"]

    @property
    def bytes_received(self) -> int:
        return 4 * self.by_name["port_rcv_data"]


class Host:
    def __init__(self, control: Control, name: str) -> None:
        self.name = name
        #: All that were started on it, in order.
        self.processes: list[Process] = []
        self._control = control
        self._explanations = control.folder / f"{name}.explain"

    def __repr__(self) -> str:
        return self.name

    def address(self, rail: int = 1) -> str:
        """Its IPv4 address on a rail. Rails count from 1."""
        return self._output("getent", "hosts", f"{self.name}-eth{rail - 1}").split()[0]

    def _output(self, *command: str) -> str:
        return self._control.run("on", self.name, "--", *command)

    def start(
        self,
        command: Command,
        *,
        env: Mapping[str, str] | None = None,
        cwd: StrPath | None = None,
        input: str = "",
    ) -> Process:
        """Starts a line for ``sh``, or a list of words. ``env`` adds to this process's variables."""
        __tracebackhide__ = True
        variables = {"SOFTVERBS_EXPLAIN": str(self._explanations), **(env or {})}
        self.processes.append(Process(self._control, self.name, command, variables, cwd, input))
        return self.processes[-1]

    def run(
        self,
        command: Command,
        *,
        env: Mapping[str, str] | None = None,
        cwd: StrPath | None = None,
        input: str = "",
        timeout: float = TIMEOUT,
        check: bool = True,
    ) -> Process:
        """Starts a command and waits for its end. If that takes too long, it is killed."""
        __tracebackhide__ = True
        process = self.start(command, env=env, cwd=cwd, input=input)
        try:
            process.wait(timeout=timeout, check=check)
        finally:
            process.kill()
        return process

    def listens(self, port: int) -> bool:
        """Whether a program listens on this port, by rdma_cm or by TCP."""
        addresses = (address for device in self._devices() for address in device["listeners"])
        if any(address.endswith(f":{port}") for address in addresses):
            return True
        table = self._output("/bin/sh", "-c", "cat /proc/net/tcp*")
        rows = (line.split() for line in table.splitlines())
        return any(row[1].endswith(f":{port:04X}") and row[3] == _TCP_LISTEN for row in rows)

    def wait_for_listener(self, port: int, *, timeout: float = TIMEOUT) -> None:
        """Waits until :meth:`listens`. It is an error if the latest process here fails first."""
        __tracebackhide__ = True

        def is_listening() -> bool:
            found = self.listens(port)
            if not found and self.processes and self.processes[-1].returncode:
                raise ClusterError(f"nothing listens on {self}:\n{self.processes[-1].report()}")
            return found

        wait_until(is_listening, timeout=timeout, what=f"a listener on port {port} of {self}")

    def link_down(self, rail: int | None = None) -> None:
        """Pulls the cable of one rail, or all of them."""
        self._control.run("link", "down", self._cables(rail))

    def link_up(self, rail: int | None = None) -> None:
        self._control.run("link", "up", self._cables(rail))

    def _cables(self, rail: int | None) -> str:
        return self.name if rail is None else f"{self.name}/{rail}"

    def kill(self) -> None:
        """Cuts its power."""
        self._control.run("host", "kill", self.name)
        for process in self.processes:
            process.wait(check=False)

    def restart(self) -> None:
        """Cuts its power, unless it is off, and starts it again."""
        self.kill()
        self._control.run("host", "start", self.name)

    def add_fault(self, fault: str, *, seed: int | None = None) -> None:
        """Puts a fault, such as ``loss=1%``, in force for its programs, present and future."""
        seeding = [] if seed is None else [f"--seed={seed}"]
        self._control.run("fault", f"--host={self.name}", "add", *seeding, "--", fault)

    def clear_faults(self) -> None:
        self._control.run("fault", f"--host={self.name}", "clear")

    def counters(self, device: str | None = None, port: int | None = None) -> Counters:
        """The sums over all its ports, or over some."""
        sums: Counter[str] = Counter()
        answer = json.loads(self._output("softverbs", "answer", "read-ports", "null"))
        if "Err" in answer:
            raise ClusterError(f"{self}: {answer['Err']}")
        for row in answer["Ok"]:
            if device in (None, row["device"]) and port in (None, row["port"]):
                sums.update(row["counters"])
        if not sums:
            raise ClusterError(f"{self} has no such device or port")
        return Counters(dict(sums))

    def status(self) -> list[dict[str, Any]]:
        """Its processes that have a device open, as ``softverbs status --json`` has them."""
        status = json.loads(self._control.run("status", f"--host={self.name}", "--json"))
        return list(status["processes"])

    def _devices(self) -> list[dict[str, Any]]:
        return [device for process in self.status() for device in process["devices"]]

    def qps(self) -> list[dict[str, Any]]:
        """The QPs of :meth:`status`."""
        return [qp for device in self._devices() for qp in device["qps"]]

    def explanations(self) -> str:
        """Why calls, requests and connections of its commands have failed, as by ``--explain``."""
        path = self._explanations
        return path.read_text(errors="replace") if path.exists() else ""

    def report(self) -> str:
        """Its commands with their output, and its explained errors."""
        parts = [process.report() for process in self.processes]
        if explanations := self.explanations():
            parts.append(f"Explained errors:\n{last_lines(explanations)}")
        return "\n".join(parts)
