"""Says, from a run's trajectory, why the bug is still there and what to try next."""

from dataclasses import dataclass

from lesson_kit.trajectory import Trajectory

from smoke_run.checkup import NO_THINKING
from smoke_run.local_ollama import PULL_HINT

ENOUGH_TURNS = 5  # a sample bug can be read, fixed and tried in this many
MANY_FAULTS = 4  # in a row: a server that is merely slow may stall a few times
LARGER_MODEL = f"a larger model, such as {PULL_HINT}"


@dataclass
class Loss:
    cause: str
    advice: str = LARGER_MODEL
    was_fair: bool = False  # whether the set-up worked, so that only the bug was too hard


def diagnose(run: Trajectory, edited: list[str], time_limit: int) -> Loss:
    """A wrong edit is the model's own. After it, a cause comes before those that it can bring."""
    if edited:
        return Loss(f"the model edited {', '.join(edited)}, and the fix is wrong", was_fair=True)
    if run.faults["context"]:
        advice = "a larger context; for Ollama, set OLLAMA_CONTEXT_LENGTH as the README shows"
        return Loss("the history did not fit the server's context", advice)
    if not run.status:
        return Loss("the source is as it was", "reading the agent's last lines above")

    turns, is_late = run.turns or 0, run.status == "timeout"
    more_time = f"--time-limit {3 * time_limit}"
    if run.server_faults >= (MANY_FAULTS if is_late else 1):
        return Loss("the server stopped answering", "its log, or the same run a little later")
    if is_late and (thought := run.seconds_thinking) > run.seconds / 2:
        return Loss(f"thinking ate the clock ({thought:.0f} s)", f"{NO_THINKING}, or {more_time}")
    if run.cut_replies and run.cut_replies >= turns / 2:
        advice = f"{NO_THINKING}, or " if run.seconds_thinking else ""
        advice += "a higher --option max_tokens=N"
        return Loss(f"{run.cut_replies} of {turns} replies hit the output cap", advice)
    if is_late and turns < ENOUGH_TURNS:
        return Loss("the server is too slow for the time limit", f"{more_time}, or a smaller model")
    if not run.calls:  # the server's chat template may be at fault as well as the model
        return Loss("the model called no tool")
    if run.faults["call"] == run.calls:
        return Loss(f"all {run.calls} of the model's calls were refused as wrong", was_fair=True)
    return Loss("the model used its tools, but left the source as it was", was_fair=True)


def verdict(losses: dict[str, Loss | None]) -> str:
    """What the runs show of the set-up, and what of the model. A fixed bug has no loss."""
    too_hard = [name for name, loss in losses.items() if loss and loss.was_fair]
    unfair = [name for name, loss in losses.items() if loss and not loss.was_fair]
    sentences = ["The set-up works."] if len(unfair) < len(losses) else []
    if too_hard:
        sentences.append(f"This model is too weak for: {', '.join(too_hard)}.")
    if unfair:
        sentences.append(f"See `Try:` above before you judge the model on: {', '.join(unfair)}.")
    return " ".join(sentences)
