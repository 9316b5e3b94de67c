"""Python whose variables last from block to block, in a process that can be killed."""

import os
import shlex
import sys
from pathlib import Path

from agent import Shell

WORKER = Path(__file__).resolve().with_name("worker.py")
RESTARTED = "[Python was restarted: the variables of earlier blocks are gone]"


class Interpreter:
    """Talks to the worker through a `Shell`, which brings time-outs, clipping and a memory cap.

    `setup` is code that runs first, and again after every restart.
    """

    def __init__(self, workspace: Path, timeout: float, setup: str = "") -> None:
        self.workspace, self.timeout, self.setup = workspace, timeout, setup
        self._shell: Shell | None = None

    def run(self, code: str) -> tuple[str, int]:
        """What the code printed, and 0 if it raised nothing."""
        if self._shell is None:
            self._shell = self._start_worker()
            output, failed = self.run(self.setup)
            if failed:
                self.close()
                return output, failed
        status = self._shell.scratch / "status"
        status.unlink(missing_ok=True)
        (self._shell.scratch / "block").write_text(code, encoding="utf-8", errors="replace")
        output, _ = self._shell.run('cd "$TMPDIR" && cat block > code && cat output', self.timeout)
        if status.exists():
            return output, int(status.read_text())
        self.close()  # it hung or died; the next block starts a new worker
        return f"{output}\n{RESTARTED}".lstrip(), 1

    def _start_worker(self) -> Shell:
        shell = Shell(self.workspace)
        for name in ("code", "output"):
            os.mkfifo(shell.scratch / name)
        shell.run(shlex.join([sys.executable, str(WORKER), str(shell.scratch)]) + " &>/dev/null &")
        return shell

    def close(self) -> None:
        if self._shell:
            self._shell.close()
        self._shell = None
