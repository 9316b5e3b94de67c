"""Try the agent on a small real bug, and grade it with tests that the model never saw."""

import argparse
import functools
import json
import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from pathlib import Path

from lesson_kit.common import launch, parser_for, say
from lesson_kit.programs import PROJECT, contest_command, flags_in, help_of
from lesson_kit.scripted_model import Turn, playing
from lesson_kit.trajectory import read_trajectory
from smoke_run import local_ollama
from smoke_run.checkup import check_endpoint
from smoke_run.diagnosis import Loss, diagnose, verdict
from smoke_run.early_stop import GRACE, wait_or_stop
from smoke_run.sample_bugs import BUGS, Bug

from agent import Client, Shell, confirm, positive

SCRIPTED = "The replies in this run are scripted: no model was tested."
HOW_TO_GET_A_MODEL = f"""No endpoint was found. To test a model, do one of these and run this again:
- install Ollama (https://ollama.com), start it, and run {local_ollama.PULL_HINT}
- set OPENAI_BASE_URL, OPENAI_API_KEY and OPENAI_MODEL"""


def find_endpoint() -> dict[str, str] | None:
    """The OPENAI_* variables for the run; None only if nothing is named and nothing is found."""
    url, model = (os.getenv(f"OPENAI_{name}", "").strip() for name in ("BASE_URL", "MODEL"))
    if url:
        return {}
    address = local_ollama.local_address()
    if not (model or local_ollama.is_running(address)):
        return None
    model = model or local_ollama.model_with_tools(address)
    return {"OPENAI_BASE_URL": f"{address}/v1", "OPENAI_MODEL": model, "OPENAI_API_KEY": "ollama"}


def git(repository: Path, *arguments: str) -> str:
    """Git without the user's settings, whose hooks or signing keys have no place here."""
    env = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}
    command = ["git", "-c", "user.name=smoke", "-c", "user.email=smoke@example.invalid", *arguments]
    return subprocess.check_output(command, cwd=repository, env=env, errors="replace")


def make_repository(repository: Path, bug: Bug) -> None:
    for name, text in (bug.files | {".gitignore": "__pycache__/\n"}).items():
        (repository / name).parent.mkdir(parents=True, exist_ok=True)
        (repository / name).write_text(text)
    git(repository, "init", "-q")
    git(repository, "add", "-A")
    git(repository, "commit", "-qm", "Start")
    git(repository, "tag", "start")  # an agent that does not guard .git may commit its work


def command_for(flags: argparse.Namespace, task: Path, repository: Path, log: str) -> list[str]:
    places = {
        "python": sys.executable,
        "/agent/agent.py": str(flags.agent.resolve()),
        "/task/TASK.md": str(task),
        "/testbed": str(repository),
    }
    ours = [f"--time-limit={flags.time_limit}", f"--trajectory={log}"]
    ours += [f"--option={name}={json.dumps(value)}" for name, value in flags.option]
    return contest_command(flags.usage, places, *ours)


@contextmanager
def running(command: list[str], variables: dict[str, str]) -> Iterator[subprocess.Popen[bytes]]:
    # The line that agent.py prints on stdout is also the last of its trajectory.
    has_trajectory = any(word.startswith("--trajectory") for word in command)
    stdout = subprocess.DEVNULL if has_trajectory else sys.stderr
    with subprocess.Popen(command, env=os.environ | variables, stdout=stdout) as process:
        try:
            yield process
            process.wait()
        finally:
            process.terminate()  # if we are interrupted, it still gets to clean up
            process.wait()


def passes_hidden_test(bug: Bug, repository: Path) -> bool:
    with closing(Shell(repository)) as shell:
        # A fresh cache folder, since Python can mistake a quick edit for no edit.
        python = [sys.executable, "-X", f"pycache_prefix={shell.scratch}"]
        output, _ = shell.run(shlex.join([*python, "-c", bug.hidden_test + "print('all passed')"]))
    return output.endswith("all passed")  # the exit status alone would trust a stray sys.exit(0)


def try_bug(bug: Bug, variables: dict[str, str], flags: argparse.Namespace) -> Loss | None:
    say(f"\n=== {bug.name} ===")
    handle, trajectory = tempfile.mkstemp(prefix=f"smoke-{bug.name}-", suffix=".jsonl")
    os.close(handle)
    with tempfile.TemporaryDirectory(prefix="smoke-") as folder:
        task, repository = Path(folder, "TASK.md"), Path(folder, bug.name)
        task.write_text(bug.issue)
        make_repository(repository, bug)
        was_stopped = False
        with running(command_for(flags, task, repository, trajectory), variables) as agent:
            if not flags.all:  # That is a measurement, so each agent runs to its own end.
                files = [repository / name for name in bug.files]
                is_fixed = functools.partial(passes_hidden_test, bug, repository)
                was_stopped = wait_or_stop(agent, files, is_fixed)
        if was_stopped:
            say(f"The hidden tests had passed for {GRACE} s, so the smoke run stopped the agent.")
        git(repository, "add", "--intent-to-add", ".")
        say("\n" + (git(repository, "diff", "start") or "The diff is empty."))
        edited = git(repository, "diff", "--name-only", "start", "--", *bug.files).split()
        fixed = passes_hidden_test(bug, repository)
    run = read_trajectory(Path(trajectory))
    if run.status == "interrupted" and not was_stopped:
        say(f"The run so far: {trajectory}")
        raise KeyboardInterrupt

    loss = None if fixed else diagnose(run, edited, flags.time_limit)
    about = f"({bug.name}; the agent's status: {run.status or f'exit {agent.returncode}'})"
    if loss:
        say(f"NOT FIXED: {loss.cause} {about}\nTry: {loss.advice}")
    else:
        say(f"FIXED: the hidden tests pass {about}")
    if loss and os.path.getsize(trajectory):
        say(f"The whole run: {trajectory}")
    else:
        os.remove(trajectory)
    tokens_in, _, tokens_out = run.tokens
    figures = {"turns": run.turns, "tokens in": tokens_in, "out": tokens_out, "s": run.seconds}
    say(", ".join(f"{n:,} {unit}" for unit, n in figures.items() if n))  # A 0 was not measured.
    return loss


def parse_flags() -> argparse.Namespace:
    parser = parser_for(__doc__)
    add = parser.add_argument
    add("--all", action="store_true", help="every bug, not only the easiest")
    add("--agent", type=Path, default=PROJECT / "agent.py", metavar="FILE", help="another agent")
    add("--time-limit", type=positive, default=600, help="seconds for each bug")
    add("--yes", action="store_true", help="do not ask before running commands")
    flags = parser.parse_args()
    flags.usage = help_of(flags.agent)
    if not {"--task-file", "--workspace"} <= flags_in(flags.usage):
        parser.error(f"`python {flags.agent} --help` fails, or lacks --task-file or --workspace")
    if flags.option and "--option" not in flags_in(flags.usage):
        say(f"{flags.agent} takes no --option, so only the endpoint's checks get it.")
    return flags


def main() -> int:
    flags = parse_flags()
    endpoint = find_endpoint()
    if endpoint is None:
        say(f"{SCRIPTED}\n{HOW_TO_GET_A_MODEL}")
    else:
        os.environ |= endpoint
        client = Client.from_env(patience=flags.time_limit, options=dict(flags.option))
        if endpoint:
            settings = " ".join(f"{name}={shlex.quote(endpoint[name])}" for name in endpoint)
            say(f"For agent.py and the lessons to use this Ollama too:\nexport {settings}")
        say(f"Checking {client.model} at {client.http.base_url}")
        # Only agent.py and its copies take this flag, and they warn of a small context themselves.
        works = check_endpoint(client, tells_context="--trajectory" not in flags_in(flags.usage))
        if not (works and (flags.yes or confirm(tempfile.gettempdir()))):
            return 1
    losses = {}
    for bug in BUGS if flags.all else BUGS[:1]:
        script = [Turn(command=command) for command in bug.fixing_commands()]
        with playing(script) if endpoint is None else nullcontext(endpoint) as variables:
            losses[bug.name] = try_bug(bug, variables, flags)
    if flags.all:
        say(f"\n{'Bug':<10}Result")
        for name, loss in losses.items():
            say(f"{name:<10}{f'not fixed: {loss.cause}' if loss else 'fixed'}")
    say(SCRIPTED if endpoint is None else verdict(losses))
    return 1 if any(losses.values()) else 0


if __name__ == "__main__":
    launch(main)
