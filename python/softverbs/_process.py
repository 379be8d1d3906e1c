"""A command that runs on a host."""

from __future__ import annotations

import os
import shlex
import signal
import subprocess
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Sequence, Union

from ._program import TIMEOUT, ClusterError, Control, wait_until

StrPath = Union[str, "os.PathLike[str]"]
#: A line for ``sh``, or a program and its arguments.
Command = Union[str, Sequence[StrPath]]

#: How much of each stream a report shows.
_REPORTED_LINES = 100


def last_lines(text: str) -> str:
    lines = text.splitlines()
    left_out = len(lines) - _REPORTED_LINES
    note = [f"[{left_out} earlier lines]"] if left_out > 0 else []
    return "\n".join(note + lines[-_REPORTED_LINES:])


class Process:
    """Made by :meth:`Host.start`. Its output is kept, and it ends with its cluster at the latest."""

    def __init__(
        self,
        control: Control,
        host: str,
        command: Command,
        env: Mapping[str, str],
        cwd: StrPath | None,
        input: str,
    ) -> None:
        if isinstance(command, str):
            self.command, words = command, ["sh", "-c", command]
        else:
            words = [os.fspath(word) for word in command]
            self.command = shlex.join(words)
        self.host = host
        self._control = control
        self._folder = Path(tempfile.mkdtemp(dir=control.folder))
        self._was_signalled = False
        self._kept: dict[str, str] | None = None
        (self._folder / "stdin").write_text(input)
        note_pid = ["/bin/sh", "-c", 'echo $$ >"$0" && exec "$@"', str(self._folder / "pid")]
        with ExitStack() as files:
            self._client = subprocess.Popen(
                control.line("on", host, "--", *note_pid, *words),
                stdin=files.enter_context(open(self._folder / "stdin")),
                stdout=files.enter_context(open(self._folder / "stdout", "a")),
                stderr=files.enter_context(open(self._folder / "stderr", "a")),
                cwd=cwd,
                env={**os.environ, **env},
                start_new_session=True,
            )
        wait_until(lambda: not self.running or self._read("pid"), what=f"{self} to start")
        if not self._read("pid"):
            raise ClusterError(self.stderr.strip())

    def __repr__(self) -> str:
        return f"`{self.command}` on {self.host}"

    def _read(self, name: str) -> str:
        if self._kept is not None:
            return self._kept[name]
        path = self._folder / name
        return path.read_text(errors="replace") if path.exists() else ""

    def _close(self) -> None:
        """Keeps the output for when the cluster and its folder have gone."""
        self._client.kill()
        self._client.wait()
        self._kept = {name: self._read(name) for name in ("pid", "stdout", "stderr")}

    @property
    def pid(self) -> int:
        """As its host sees it."""
        return int(self._read("pid"))

    @property
    def stdout(self) -> str:
        """All that it has printed so far."""
        return self._read("stdout")

    @property
    def stderr(self) -> str:
        return self._read("stderr")

    @property
    def returncode(self) -> int | None:
        """``None`` while it runs, and minus the signal if one has ended it."""
        return self._client.poll()

    @property
    def running(self) -> bool:
        return self.returncode is None

    def wait(self, *, timeout: float = TIMEOUT, check: bool = True) -> int:
        """Waits for its end. With ``check``, a status other than 0 is an error, unless it was signalled."""
        __tracebackhide__ = True
        wait_until(lambda: not self.running, timeout=timeout, what=f"{self} to end")
        status = self._client.wait()
        if check and status != 0 and not self._was_signalled:
            raise ClusterError(f"{self} ended with status {status}\n{last_lines(self.stderr)}")
        return status

    def wait_for_output(self, text: str, *, timeout: float = TIMEOUT) -> None:
        """Waits until either stream holds ``text``."""
        __tracebackhide__ = True

        def has_printed() -> bool:
            has_ended = not self.running
            found = text in self.stdout or text in self.stderr
            if has_ended and not found:
                raise ClusterError(f"{self} ended without printing {text!r}")
            return found

        wait_until(has_printed, timeout=timeout, what=f"{self} to print {text!r}")

    def send_signal(self, number: int) -> None:
        """Signals it and its children, unless it has ended."""
        if self.running:
            self._was_signalled |= number not in (signal.SIGSTOP, signal.SIGCONT)
            line = f"kill -{int(number)} -{self.pid} 2>/dev/null || true"
            self._control.run("on", self.host, "--", "/bin/sh", "-c", line)

    def terminate(self) -> int:
        """Sends ``SIGTERM``, and waits for its end."""
        self.send_signal(signal.SIGTERM)
        return self.wait(check=False)

    def kill(self) -> int:
        """Sends ``SIGKILL``, and waits for its end."""
        self.send_signal(signal.SIGKILL)
        return self.wait(check=False)

    def report(self) -> str:
        """The command, how it has ended, and the end of its output."""
        state = "running" if self.running else f"status {self.returncode}"
        streams = [last_lines(text) for text in (self.stdout, self.stderr) if text]
        return "\n".join([f"$ {self.command}  [{state}]", *streams])
