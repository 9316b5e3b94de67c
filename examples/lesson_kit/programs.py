"""Runs an agent's file as a process, whoever wrote it."""

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from agent import AgentError

PROJECT = Path(__file__).resolve().parents[2]
TIME_LIMIT = 15  # seconds


def run(program: Path, arguments: list[str], folder: str, env: dict[str, str]) -> tuple[str, str]:
    """What a program printed, and how it ended."""
    with subprocess.Popen(
        [sys.executable, program.resolve(), *arguments],
        cwd=folder,
        env=os.environ | env,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
    ) as process:
        try:
            output, _ = process.communicate(timeout=TIME_LIMIT)
            ending = f"exit status {process.returncode}"
        except subprocess.TimeoutExpired as late:
            output, ending = late.output or b"", f"still waiting after {TIME_LIMIT} s"
        finally:
            with suppress(OSError):
                os.killpg(process.pid, signal.SIGTERM)  # the program, and what it has started
    return output.decode(errors="replace"), ending


def help_of(program: Path) -> str:
    if not program.is_file():
        raise AgentError(f"No such file: {program}")
    # It might take --help for a task, so it gets an empty folder and a port where nothing can be.
    nowhere = {"OPENAI_BASE_URL": "http://127.0.0.1:0", "OPENAI_MODEL": "none"}
    with tempfile.TemporaryDirectory() as folder:
        return run(program, ["--help"], folder, nowhere)[0]


def flags_in(usage: str) -> set[str]:
    return set(re.findall(r"--\w[\w-]*", usage))


def contest_command(usage: str, places: dict[str, str], *more_flags: str) -> list[str]:
    """The entrypoint of agent.json with other places and more flags, less those not in `usage`."""
    entrypoint = json.loads((PROJECT / "agent.json").read_bytes())["entrypoint"]
    words = [*(places.get(word, word) for word in entrypoint), *more_flags]
    known = flags_in(usage)
    return [word for word in words if not word.startswith("--") or word.partition("=")[0] in known]
