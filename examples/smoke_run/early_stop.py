"""Ends a run soon after its bug is fixed, since a small model can go on for minutes."""

import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

GRACE = 15  # An agent gets this many seconds to finish by itself.


def wait_or_stop(
    agent: subprocess.Popen[bytes], files: list[Path], is_fixed: Callable[[], bool]
) -> bool:
    """Wait until the agent ends, or stop it once its fix has stood long enough. Say if we did."""
    graded = contents_of(files)
    fixed_since: float | None = None
    while agent.poll() is None:
        with suppress(subprocess.TimeoutExpired):
            agent.wait(0.25)
        # The test runs only after a change, since it takes the CPU from a local model.
        if (contents := contents_of(files)) != graded:
            graded = contents
            if not is_fixed():
                fixed_since = None
            elif fixed_since is None:
                fixed_since = time.monotonic()
        if fixed_since and time.monotonic() - fixed_since > GRACE and agent.poll() is None:
            agent.terminate()
            return True
    return False


def contents_of(files: list[Path]) -> dict[Path, bytes]:
    contents = {}
    for file in files:
        with suppress(OSError):  # The model may have deleted it.
            contents[file] = file.read_bytes()
    return contents
