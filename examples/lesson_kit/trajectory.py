"""Reads the file that `agent.py --trajectory` wrote, in any of its releases."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

TOKENS = ("tokens_in", "tokens_cached", "tokens_out")
# The first release has no `fault` event, so only its notices tell of a failed request.
SERVER_NOTICES = re.compile(r"Retrying in|^failed: (HTTP|Cannot connect|.*Gave up after)")


@dataclass
class Trajectory:
    """What the agent did. None stands for what this kind of trajectory does not record."""

    path: Path
    status: str = ""  # It stays empty if the run was killed.
    turns: int | None = None
    first_edit: int | None = None
    cut_replies: int | None = None
    tokens: tuple[int, ...] = (0, 0, 0)
    seconds: float = 0
    seconds_thinking: float = 0
    calls: int = 0
    faults: Counter[str] = field(default_factory=Counter)
    server_faults: int = 0  # how often the server had failed in a row when the run ended
    complaint: str = ""  # the first notice of those failures, which has the server's words


def read_text(path: Path) -> str:
    return path.read_text("utf-8-sig", errors="replace") if path.exists() else ""


def events_in(path: Path) -> Iterator[tuple[str, float, Any]]:
    for line in read_text(path).splitlines():
        with suppress(ValueError, LookupError, TypeError):  # A kill can cut the last line.
            event = json.loads(line)
            yield event["event"], event["time"], event["data"]


def read_trajectory(path: Path) -> Trajectory:
    """A killed run has no `end`, and the first release wrote no `reply`, `patch` or `fault`."""
    seen, is_first_release, thinking_since = Trajectory(path, turns=0), False, 0.0
    for kind, time, data in events_in(path):
        if thinking_since:  # A thought lasts until the next event.
            seen.seconds_thinking += time - thinking_since
        thinking_since = time if kind == "thinking" else 0
        if kind == "start":
            is_first_release = "options" not in data
        elif kind == "reply":
            seen.turns = (seen.turns or 0) + 1
            seen.cut_replies = (seen.cut_replies or 0) + data["cut"]
            seen.tokens = tuple(n + data[name] for n, name in zip(seen.tokens, TOKENS, strict=True))
        elif kind == "message":
            seen.calls += data["role"] == "tool"
        elif kind == "patch" and data:
            seen.first_edit = seen.first_edit or seen.turns
        elif kind == "fault":
            seen.faults[data] += 1
            seen.server_faults += data == "server"
        elif kind == "notice":
            seen.server_faults += is_first_release and bool(SERVER_NOTICES.search(data))
            if seen.server_faults:
                seen.complaint = seen.complaint or data
        elif kind == "end":
            seen.status, seen.turns, seen.seconds = data["status"], data["turns"], data["seconds"]
            seen.cut_replies = data["cut_replies"]
            seen.tokens = tuple(data[name] for name in TOKENS)
        if kind in ("reply", "message", "thinking"):
            seen.server_faults, seen.complaint = 0, ""
    return seen
