"""Read a job folder that Harbor wrote, and judge each trial in it."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from lesson_kit.trajectory import Trajectory, read_text, read_trajectory

from agent import AgentError

Json = dict[str, Any]

TRAJECTORY, PEER_TRAJECTORY = "trajectory.jsonl", "mini-swe-agent.trajectory.json"
PRINTED = "trajectory.txt"  # the output of an agent that has no --trajectory
PATCH, GRADES = "patch.diff", "verifier/report.json"
# Harbor's names for what ended a trial. Any other error is the harness's.
SERVER_ERRORS = re.compile(
    r"(Api\w+|UnknownApi|AgentAuthentication|ModelNotFound|UnsupportedModel\w+|NetworkConnection)"
)
AGENT_ERRORS = re.compile(
    r"(AgentTimeout|NonZeroAgentExitCode|(OutputToken|ContextWindow)Exceeded|AgentSafetyRefusal)"
)
KILLED = re.compile(r"/tests/test.sh: line \d+: +\d+ Killed")  # as bash reports it
ADVICE = {
    "no logs": "The agent's logs did not come back.",
    "not graded": "The grader failed; see the trial's verifier/test-stdout.txt.",
    "tests killed": "The tests were killed. Try --override-memory-mb 4096 with another --out.",
}


@dataclass
class Trial:
    folder: Path
    task: str
    verdict: str  # resolved, or the cause of the loss
    status: str
    problem: str  # what Harbor or the server said went wrong
    trajectory: Trajectory
    tokens: tuple[int, ...]
    seconds: float

    @property
    def is_scored(self) -> bool:
        return self.verdict not in ("server", "harness")


@dataclass
class Run:
    folder: Path
    planned: int
    trials: list[Trial]

    @property
    def judged(self) -> list[Trial]:
        return [trial for trial in self.trials if trial.is_scored]


def read_run(folder: Path) -> Run:
    if not folder.exists():
        raise AgentError(f"{folder} does not exist.")
    job = read_json(folder / "result.json")
    if "n_total_trials" not in job:
        raise AgentError(f"{folder} is not the folder of a run: it has no result.json of a job.")
    trials = [trial for path in trial_folders(folder) if (trial := read_trial(path))]
    return Run(folder, job["n_total_trials"], trials)


def is_trial(path: Path) -> bool:
    """Harbor names a trial after its task, with seven random letters. The name alone is not
    enough: a trial may be deleted to be redone, and a user's my__project must not be."""
    has_record = (path / "trial.log").exists() or (path / "result.json").exists()
    return has_record and path.resolve().match("*__???????")


def trial_folders(folder: Path) -> list[Path]:
    return sorted(filter(is_trial, folder.glob("*")))


def scored_folders(folder: Path) -> set[Path]:
    trials = map(read_trial, trial_folders(folder))
    return {trial.folder for trial in trials if trial and trial.is_scored}


def read_json(path: Path) -> Json:
    """Nothing, if a kill left the file unwritten or half-written."""
    with suppress(FileNotFoundError, NotADirectoryError, ValueError):
        return dict(json.loads(path.read_bytes()))
    return {}


def read_trial(folder: Path) -> Trial | None:
    """None for a trial that was stopped or is still running."""
    result = read_json(folder / "result.json")
    exception = result.get("exception_info") or {}
    error = exception.get("exception_type", "")
    if not result or error == "CancelledError":
        return None
    trajectory = read_logs(folder / "agent")
    verdict, status = judge(folder, result, error, trajectory)
    used = result["agent_result"] or {}
    tokens = tuple(used.get(f"n_{kind}_tokens") or 0 for kind in ("input", "cache", "output"))
    seconds = seconds_of(result["agent_execution"])
    message = trajectory.complaint or exception.get("exception_message", "")
    problem = ADVICE.get(status, one_line(message))
    task = bare(result["task_name"])
    return Trial(folder, task, verdict, status, problem, trajectory, tokens, seconds)


def judge(folder: Path, result: Json, error: str, trajectory: Trajectory) -> tuple[str, str]:
    """The verdict, and the status that explains it. The first cause that fits is the one."""
    status, patch = error or trajectory.status or "crashed", folder / "agent" / PATCH
    log = read_text(folder / "trial.log")
    rewards = (result["verifier_result"] or {}).get("rewards") or {}
    if rewards.get("reward") == 1:
        return "resolved", status
    if not result["agent_execution"]:
        return "harness", status
    if SERVER_ERRORS.match(error):
        return "server", status
    # Harbor records only a trial's first error, so a later one is known only from its log.
    if error == "VerifierTimeoutError" or "Verifier execution timed out" in log:
        status = "tests hung"  # This is a loss, since redoing it would give a second try.
    elif error and not AGENT_ERRORS.match(error):
        return "harness", status
    elif not (rewards and (folder / GRADES).exists()):
        # A grader that has failed to install itself still gives a 0, but writes no report.
        return "harness", "not graded"
    elif KILLED.search(read_text(folder / "verifier/test-stdout.txt")):
        # The tests run in the agent's container, so its 2 GiB bind them too.
        return "harness", "tests killed"
    if not (patch.exists() and trajectory.path.exists()):
        return "harness", error or "no logs"
    if trajectory.server_faults:
        return "server", status
    if status in ("timeout", "AgentTimeoutError"):
        return "out of time", status
    return "wrong fix" if patch.stat().st_size else "no patch", status


def bare(task: str) -> str:
    """A task's name without its publisher's, such as swe-bench/."""
    return task.rpartition("/")[2]


def one_line(message: str) -> str:
    """Docker's errors hold the whole log of a build, and the cause is at its end."""
    line = " ".join(message.split())
    return line if len(line) <= 300 else f"{line[:60]} ... {line[-240:]}"


def seconds_of(phase: Json | None) -> float:
    if not phase:
        return 0
    times = (phase[name].removesuffix("Z") for name in ("started_at", "finished_at"))
    start, end = map(datetime.fromisoformat, times)
    return (end - start).total_seconds()


def read_logs(logs: Path) -> Trajectory:
    if (logs / PRINTED).exists():
        return Trajectory(logs / PRINTED, "finished")  # Any other end is recorded as an error.
    if (logs / PEER_TRAJECTORY).exists():
        info = read_json(logs / PEER_TRAJECTORY).get("info", {})
        turns = info.get("model_stats", {}).get("api_calls", 0)
        return Trajectory(logs / PEER_TRAJECTORY, info.get("exit_status", ""), turns)
    return read_trajectory(logs / TRAJECTORY)
