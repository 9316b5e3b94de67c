"""Give the planner a practice task, and check its work. Other flags go on to planner.py."""

import argparse
import tempfile
from pathlib import Path

import planner
from lesson_kit.common import launch, say, show
from lesson_kit.practice import exhibitors, shop, staff

from agent import AgentError

TASKS = {"staff": staff.set_up, "exhibitors": exhibitors.set_up, "shop": shop.set_up}


def empty_folder(given: Path | None) -> Path:
    """An old answer must not be checked, and none of the user's files overwritten."""
    folder = given or Path(tempfile.mkdtemp(prefix="practice-"))
    folder.mkdir(parents=True, exist_ok=True)
    if any(folder.iterdir()):
        raise AgentError(f"The workspace {folder} is not empty.")
    return folder


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("--workspace", type=Path, help="an empty folder (default: a new one)")
    flags, planner_flags = parser.parse_known_args()

    folder = empty_folder(flags.workspace)
    with TASKS[flags.task](folder) as task:
        show("notice", f"The work will be in {folder}.")
        try:
            planner.main([task.prompt, f"--workspace={folder}", *planner_flags])
        except AgentError as error:  # the work may be right all the same
            show("notice", f"error: {error}")
        passed, verdict = task.verdict()
    say(verdict)
    return 0 if passed else 1


if __name__ == "__main__":
    launch(main)
