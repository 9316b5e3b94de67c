"""Print a stored run as it was seen live, and what came of it."""

import json
import sys
from collections.abc import Iterator
from contextlib import redirect_stderr
from pathlib import Path

from lesson_kit.common import say
from lesson_kit.trajectory import events_in, read_text

from agent import AgentError, Printer
from evaluation import trials
from evaluation.trials import Json


def replay(path: Path) -> bool:
    """Show a trial or a trajectory, and say whether the path was one."""
    path = path.resolve()
    if path.is_file() and path.parent.name == "agent" and trials.is_trial(path.parents[1]):
        replay_trial(path.parents[1])  # The trial also has the patch and the grades.
    elif path.is_file():
        if not any(events_in(path)):
            raise AgentError(f"{path} is not the folder of a run, nor a trajectory with events.")
        try:
            replay_events(path)
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise AgentError(f"{path} has an event that no agent.py wrote: {error!r}") from None
    elif trials.is_trial(path) and not trials.trial_folders(path):  # A run may have such a name.
        replay_trial(path)
    else:
        return False
    return True


def replay_trial(folder: Path) -> None:
    logs = folder / "agent"
    replay_events(logs / trials.TRAJECTORY)
    say(read_text(logs / trials.PRINTED) or read_text(logs / "mini-swe-agent.txt"))
    say(f"The patch:\n{read_text(logs / trials.PATCH) or '(none)'}")
    for line in failed_tests(trials.read_json(folder / trials.GRADES)):
        say(line)
    if trial := trials.read_trial(folder):
        say(f"{trial.task}: {trial.verdict} ({trial.status}). {trial.problem}".strip())
    else:
        say("This trial has not finished.")


def replay_events(trajectory: Path) -> None:
    show, started = Printer(), 0.0
    waiting: list[Json] = []  # A reply holds all its calls, but each is shown before its result.
    with redirect_stderr(sys.stdout):
        for kind, time, data in events_in(trajectory):
            if kind == "start":  # A file may hold several runs.
                started, waiting = time, []
            if kind == "end":  # Its data is the JSON line that the live run ended with.
                say(json.dumps(data))
            if kind not in ("message", "notice") or is_from("system", data):
                continue
            print(f"[{time - started:.1f} s]")
            if is_from("assistant", data):
                if thought := data.get("reasoning") or data.get("reasoning_content"):
                    show("thinking", thought)
                if data["content"]:
                    show("text", data["content"])
                waiting = [call["function"] for call in data.get("tool_calls", [])]
            else:
                show(kind, data)
            if kind == "message" and waiting:
                call = waiting.pop(0)
                show("call", call | {"arguments": json.loads(call["arguments"])})
            show.end_line()


def is_from(role: str, data: Json | str) -> bool:
    return isinstance(data, dict) and data["role"] == role


def failed_tests(grades: Json) -> Iterator[str]:
    """From SWE-bench's report. FAIL_TO_PASS tests the fix, and PASS_TO_PASS what worked before."""
    for task in grades.values():
        groups = task.get("tests_status", {}) if isinstance(task, dict) else {}
        for group, tests in groups.items():
            yield from (f"Failed in {group}: {name}" for name in tests["failure"])
