"""Runs blocks of bash, and blocks of Python whose variables last, in a process that can be killed.

Both go through a `Shell`, which brings clipping and a memory cap, and their git only reads.
"""

import shlex
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

from agent import Shell, protect_git
from lesson_kit.code_act.worker import PAUSE, put, take
from lesson_kit.common import show
from lesson_kit.search import web_search

WORKER = Path(__file__).resolve().with_name("worker.py")
MAX_FILE_KIB = 2**20  # or a block that prints for ever could fill the disk
RESTARTED = "[Python was restarted: the variables of earlier blocks are gone]"
AFRESH = """import os, sys, types
sys.modules["__main__"] = types.ModuleType("__main__")
os.chdir({workspace!r})"""
COMMANDS = {"python": "", "python3": "", "pip": "-m pip", "pip3": "-m pip"}


class Runner:
    def __init__(self, workspace: Path, timeout: float) -> None:
        self._shell = shell_for_blocks(workspace)
        self.timeout, self.scratch = timeout, self._shell.scratch
        self._worker: Shell | None = None  # a shell of its own, so that it can be killed alone
        self._setup = ""

    def bash(self, code: str) -> str:
        """What the code printed."""
        put(self.scratch / "block", code)
        return self._shell.run(shlex.join(["bash", f"{self.scratch}/block"]), self.timeout)[0]

    def python(self, code: str) -> str:
        """What the code printed. If it hangs or kills the worker, a new one takes its place."""
        output = self._send(code)
        if self._worker:
            return output
        return "\n".join([output, RESTARTED, self._send(self._setup)]).strip()

    def start_afresh(self, setup: str) -> str:
        """Go on in an empty namespace, and give what `setup` prints there. It runs now, and again
        after every restart."""
        self._setup = setup
        self._send(AFRESH.format(workspace=str(self._shell.workspace)))
        return self._send(setup)

    def _send(self, code: str) -> str:
        """What the worker printed. A worker that does not finish the code is closed."""
        self._worker = self._worker or self._start_worker()
        folder = self._worker.scratch
        (folder / "output").write_text("")
        put(folder / "code", code)
        status = wait_for_status(folder, self.timeout)
        output, _ = self._worker.run(shlex.join(["cat", f"{folder}/output"]))
        if status == "done":
            return output
        self._worker.close()
        self._worker = None
        return f"{output}\n{status}".strip()

    def _start_worker(self) -> Shell:
        shell = Shell(self._shell.workspace)
        shell.env = self._shell.env
        python, folder = shlex.join([sys.executable, str(WORKER)]), shlex.quote(str(shell.scratch))
        # Subprocesses inherit the output file. If the worker dies, bash leaves an empty status.
        command = f"{python} {folder} >> {folder}/output 2>&1; echo > {folder}/status"
        shell.run(f"ulimit -f {MAX_FILE_KIB}; ({command}) &>/dev/null &")
        return shell

    def close(self) -> None:
        if self._worker:
            self._worker.close()
        self._shell.close()
        with suppress(OSError):  # It stays unless it is empty.
            Path(self._shell.env["TMPDIR"]).rmdir()


def shell_for_blocks(workspace: Path) -> Shell:
    shell = Shell(workspace)
    if warning := protect_git(shell):
        show("notice", warning)
    shell.env.pop("TAVILY_API_KEY", None)  # a shell withholds only the model's key
    # The scratch folder is removed at the end, and a block may move a user's file to $TMPDIR.
    shell.env["TMPDIR"] = tempfile.mkdtemp(prefix="scratch-")
    # What `pip` installs in a bash block must be there for the Python blocks to import.
    scripts = Path(tempfile.mkdtemp(dir=shell.scratch))
    for name, arguments in COMMANDS.items():
        put(scripts / name, f'#!/bin/sh\nexec {shlex.quote(sys.executable)} {arguments} "$@"\n')
        (scripts / name).chmod(0o755)
    shell.env["PATH"] = f"{scripts}:{Path(sys.executable).parent}:{shell.env['PATH']}"
    return shell


def wait_for_status(folder: Path, timeout: float) -> str:
    """How the block ended. Meanwhile we search for it, because it has no key."""
    deadline = time.monotonic() + timeout
    while not (folder / "status").exists():
        if time.monotonic() > deadline:
            return f"[killed: timed out after {timeout:g} s]"
        for file in folder.glob("*.query"):
            threading.Thread(target=answer, args=[file, take(file)], daemon=True).start()
        time.sleep(PAUSE)
    return take(folder / "status")


def answer(file: Path, query: str) -> None:
    try:
        results = web_search(query)
    except ConnectionError as error:
        results = f"Error: {error}"
    with suppress(FileNotFoundError):  # the worker has been closed meanwhile
        put(file.with_suffix(".results"), results)
