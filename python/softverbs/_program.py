"""Running the ``softverbs`` program, and waiting."""

from __future__ import annotations

import functools
import importlib.metadata
import shutil
import subprocess
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")

#: The seconds that any wait may take, unless it is told otherwise.
TIMEOUT = 60.0


class ClusterError(Exception):
    """A cluster could not do as it was asked, or a command on it has failed."""


@functools.lru_cache(maxsize=None)
def program() -> str:
    """The program that came with this package, whether or not it is on the search path."""
    try:
        files = importlib.metadata.files("softverbs") or []
    except importlib.metadata.PackageNotFoundError:
        files = []
    installed = (str(file.locate()) for file in files if file.name == "softverbs")
    found = next(filter(shutil.which, installed), None) or shutil.which("softverbs")
    if found is None:
        raise ClusterError("the softverbs program is not installed")
    return found


@dataclass(frozen=True)
class Control:
    """What the parts of a cluster share."""

    name: str
    #: Holds the output of its commands.
    folder: Path

    def line(self, command: str, *arguments: str) -> list[str]:
        return [program(), command, f"--cluster={self.name}", *arguments]

    def run(self, command: str, *arguments: str) -> str:
        """Runs a command of ``softverbs`` on the cluster, and returns what it has printed."""
        __tracebackhide__ = True
        done = subprocess.run(
            self.line(command, *arguments),
            check=False,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            cwd="/",
            errors="replace",
            timeout=TIMEOUT,
        )
        if done.returncode != 0:
            raise ClusterError(done.stderr.strip())
        return done.stdout


def wait_until(
    condition: Callable[[], T | None], *, timeout: float = TIMEOUT, what: str = "a condition"
) -> T:
    """Calls ``condition`` until its result is true, and returns that. Raises ``TimeoutError``."""
    __tracebackhide__ = True
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout:g} s in vain for {what}")
        time.sleep(0.02)
    return result
