"""Score the agent on SWE-bench Verified under the contest's limits, through Harbor."""

import argparse
import importlib.util
import math
import os
import sys
from pathlib import Path

from evaluation import plan
from evaluation.replay import replay
from evaluation.report import Prices, comparison, report
from evaluation.trials import read_run
from lesson_kit.common import launch, say
from lesson_kit.programs import PROJECT

from agent import AgentError, Client, positive


def price(text: str) -> float:
    if not 0 <= float(text) < math.inf:
        raise ValueError(text)
    return float(text)


def parse_flags() -> tuple[argparse.Namespace, list[str]]:
    epilog = "Other arguments go to `harbor run` as they are, such as -e daytona."
    parser = argparse.ArgumentParser(description=__doc__, epilog=epilog, allow_abbrev=False)
    choice = parser.add_mutually_exclusive_group().add_argument
    choice("--count", type=positive, default=30, metavar="N", help="tasks in the sample (30)")
    choice("--ids", nargs="+", default=[], metavar="ID", help="these tasks in place of a sample")
    choice("--lost-in", type=Path, metavar="DIR", help="only the tasks which that run lost")
    add = parser.add_argument
    add("--seed", type=int, default=0, metavar="N", help="of the sample (0)")
    add("--attempts", type=positive, default=1, metavar="N", help="trials of each task (1)")
    add("--parallel", type=positive, default=2, metavar="N", help="trials at once (2)")
    ours = str(PROJECT / "agent.py")
    add("--agent", default=ours, metavar="FILE", help=f"an agent's one file, or {plan.PEER}")
    add("--out", type=Path, metavar="DIR", help="run or go on here (jobs/ and the agent's name)")
    kinds = ("IN", "CACHED", "OUT")
    add("--prices", type=price, nargs=3, metavar=kinds, help="for a million tokens; adds the cost")
    shown = "only show a run, a trial or a trajectory, or compare two runs"
    add("--report", type=Path, nargs="+", metavar="PATH", help=shown)
    flags, for_harbor = parser.parse_known_args()
    if flags.report and (for_harbor or len(flags.report) > 2):
        parser.error("--report takes one path or two, and no argument for Harbor")
    return flags, for_harbor


def check_set_up(agent: str) -> None:
    if agent != plan.PEER and not os.path.isfile(agent):
        raise AgentError(f"--agent takes an agent's file or {plan.PEER}; {agent} is neither.")
    Client.from_env()  # it names a setting that is missing or malformed
    if importlib.util.find_spec("harbor"):
        return
    install = "`pip install -e '.[evaluate]'`"
    if sys.version_info < (3, 12):
        raise AgentError(f"Harbor needs Python 3.12 or later. Make a venv with one; run {install}.")
    raise AgentError(f"Harbor is not installed. Run {install}.")


def show(paths: list[Path], prices: Prices) -> int:
    first, *others = paths
    if not others and replay(first):
        return 0
    runs = [read_run(folder) for folder in paths]
    say(comparison(runs, prices) if others else report(runs[0], prices))
    return 0 if all(len(run.judged) == run.planned for run in runs) else 1


def main() -> int:
    flags, for_harbor = parse_flags()
    paths = flags.report
    if not paths:
        if flags.lost_in:
            flags.ids = plan.lost_tasks(flags.lost_in)
        check_set_up(flags.agent)
        # Harbor would report its use, and LiteLLM fetch a price list, unless told before import.
        os.environ |= {"HARBOR_TELEMETRY": "0", "LITELLM_LOCAL_MODEL_COST_MAP": "True"}
        from evaluation.job import run_job

        paths = [run_job(flags, for_harbor)]
    return show(paths, flags.prices)


if __name__ == "__main__":
    launch(main)
