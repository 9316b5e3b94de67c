"""Play a fault against the three agents, or against your own. A script stands in for the model."""

import argparse
import itertools
import tempfile
from pathlib import Path

from lesson_kit.break_it.faults import FAULTS, GOAL, TASK, WORK, Fault
from lesson_kit.break_it.summary import summary_check
from lesson_kit.common import launch, say, show
from lesson_kit.loopback import Response
from lesson_kit.programs import TIME_LIMIT, flags_in, help_of, run
from lesson_kit.scripted_model import SUMMARY, is_aside, playing

import agent

HERE = Path(__file__).resolve().parent
PROGRAMS = [HERE / "bare_loop.py", HERE / "small_agent.py", Path(agent.__file__)]


def arguments_for(program: Path) -> list[str]:
    """The bare loop takes only the task, and the others take flags."""
    flags = flags_in(help_of(program))
    task = ["--task", TASK] if "--task" in flags else [TASK]
    return [*task, "--time-limit", str(TIME_LIMIT)] if "--time-limit" in flags else task


def in_short(output: str) -> list[str]:
    """The output without its rows of numbers, and with no endless line."""
    rows = itertools.groupby(output.splitlines(), key=lambda line: line.strip(" |").isdecimal())
    lines = [
        line
        for are_numbers, group in rows
        for line in (["  | [rows of numbers]"] if are_numbers else group)
    ]
    return [line if len(line) < 240 else f"{line[:100]} ..." for line in lines if line]


def play(fault: Fault, program: Path) -> bool:
    """Whether the program does the task in spite of the fault."""
    arguments, requests, bodies = arguments_for(program), [], []

    def measure_and_refuse(body: bytes) -> Response | None:
        refusal = fault.refusal(body)
        entry = f"{len(body):,}"
        if refusal:
            entry += " (refused)"
        if is_aside(body):
            entry += " (asks for a summary)"
        if SUMMARY.text.encode() in body:
            entry += " (holds the summary)"
        requests.append(entry)
        bodies.append(body)
        return refusal

    show("notice", f"\n--- {program.name} ---")
    model = playing([*fault.turns, WORK], measure_and_refuse)
    with model as endpoint, tempfile.TemporaryDirectory() as folder:
        output, ending = run(program, arguments, folder, endpoint)
        is_done = Path(folder, GOAL).exists()
    lines = in_short(output)
    show("text", "\n".join(f"    {line}" for line in lines))
    outcome = "did the task" if is_done else "did NOT do the task"
    say(f"{program.name} {outcome}: {ending}.")
    say(f"  Bytes in its last requests: {'; '.join(requests[-8:]) or 'none'}")
    objection = fault.objection(bodies, is_done)
    if not is_done:
        if ending == "exit status 0":
            say("  It stopped as if it had finished.")
        elif lines:
            say(f"  Its last line: {lines[-1]}")
    if objection:
        say(f"  Not passed. Hint: {objection if requests else 'It never met the fault.'}")
    return not objection


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("fault", choices=[*FAULTS, "summary"], help="`summary` checks exercise 2")
    parser.add_argument("file", nargs="?", type=Path, help="your changed copy of one of the three")
    flags = parser.parse_args()
    if flags.fault == "summary":
        if not flags.file:
            parser.error("`summary` needs your changed copy of small_agent.py")
        check = summary_check()
        say(check.story)
        return 0 if play(check, flags.file) else 1
    fault = FAULTS[flags.fault]

    say(fault.story)
    results = [play(fault, program) for program in ([flags.file] if flags.file else PROGRAMS)]
    say(f"To compare: the cure marked `{flags.fault}` in small_agent.py.")
    say(f"Further reading: agent.py, section {fault.cure}")
    return 1 if flags.file and not all(results) else 0


if __name__ == "__main__":
    launch(main)
