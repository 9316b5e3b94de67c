"""What a run will do: Harbor's arguments, the tasks, and what is left to do in its folder."""

import argparse
import fcntl
import hashlib
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

from lesson_kit.ping import PING, PING_TOOLS

from agent import AgentError, Client
from evaluation.trials import Json, bare, read_json, read_run, scored_folders, trial_folders

PEER = "mini-swe-agent"
# Revision 2. Harbor stores the digest, so a run that is begun with "@2" could not go on.
DIGEST = "sha256:b934b0cc3dc800fe945eaf9f1623329db97ee3133c706d20644524c7759fb341"
DATASET, UNPINNED = f"swe-bench/swe-bench-verified@{DIGEST}", "swebench-verified"
SECONDS, CPUS, MEMORY_MIB = 600, 2, 2048  # the contest's limits
UNSOLVABLE = {  # they fail even with the reference patch, says Harbor's SWE-bench adapter
    "astropy__astropy-7606",
    "astropy__astropy-8707",
    "astropy__astropy-8872",
    "django__django-10097",
}


def harbor_arguments(flags: argparse.Namespace) -> list[str]:
    out = flags.out or Path("jobs", Path(flags.agent).stem)
    contestant = "Peer" if flags.agent == PEER else "Entry"
    # A run that was begun before the data set was pinned goes on with the name that it had.
    begun_on = [entry.get("name") for entry in read_json(out / "config.json").get("datasets", [])]
    return [
        f"--dataset={UNPINNED if UNPINNED in begun_on else DATASET}",
        f"--agent=evaluation.contestants:{contestant}",
        f"--model=openai/{os.environ['OPENAI_MODEL'].strip()}",
        f"--override-cpus={CPUS}",
        f"--override-memory-mb={MEMORY_MIB}",
        f"--n-attempts={flags.attempts}",
        f"--n-concurrent={flags.parallel}",
        f"--jobs-dir={out.resolve().parent}",
        f"--job-name={out.resolve().name}",
    ]


def check_reach(environment: str | None) -> None:
    """Each of Harbor's own environments has a network of its own; a custom one comes as None."""
    host = urlsplit(os.environ["OPENAI_BASE_URL"].strip()).hostname
    if environment and host in ("localhost", "127.0.0.1", "0.0.0.0", "::1"):
        raise AgentError(
            f"In a container, {host} is the container itself. "
            "Set OPENAI_BASE_URL to an address that it can reach."
        )


def check_endpoint() -> None:
    """Ask for a few tokens. A failure is an AgentError with the server's words."""
    # Only a container knows this machine by these names.
    url = re.sub(r"host\.(docker|containers)\.internal", "localhost", os.environ["OPENAI_BASE_URL"])
    client = Client.from_env(base_url=url, patience=120)
    with client.http:
        # A server refuses a model that cannot call tools only if the request offers one.
        client.complete([PING], PING_TOOLS, max_tokens=16)


def choose(names: list[str], ids: list[str], count: int, seed: int) -> list[str]:
    """The tasks asked for, or a sample. A larger sample with the same seed holds the smaller."""
    full_names = {bare(name): name for name in names}
    if unknown := sorted(name for name in ids if bare(name) not in full_names):
        raise AgentError(f"No such task: {', '.join(unknown)}. An id looks like {names[0]}.")
    solvable = full_names.keys() - UNSOLVABLE
    shuffled = sorted(solvable, key=lambda name: hashlib.sha256(f"{seed} {name}".encode()).digest())
    return sorted({full_names[bare(name)] for name in ids or shuffled[:count]})


def lost_tasks(folder: Path) -> list[str]:
    """The tasks with a loss in the score. What the server or the harness lost is not one."""
    lost = [trial.task for trial in read_run(folder).judged if trial.verdict != "resolved"]
    if not lost:
        raise AgentError(f"The score of {folder} holds no lost task.")
    return lost


@contextmanager
def claim(folder: Path, config: Json, agent: str) -> Iterator[None]:
    """Hold the folder for this run alone, and clear away the trials that are to be redone."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise AgentError(f"Another run is using {folder}.") from None
        refuse_to_mix(folder, config)
        if agent != PEER:
            keep_copy(Path(agent), folder / "agent.py")
        for path in set(trial_folders(folder)) - scored_folders(folder):
            shutil.rmtree(path)  # Harbor would keep even a cancelled one
        yield
    finally:
        os.close(lock)


def refuse_to_mix(folder: Path, config: Json) -> None:
    """Harbor deletes each subfolder that is no finished trial, and resumes only the same job."""
    if others := set(filter(Path.is_dir, folder.iterdir())) - set(trial_folders(folder)):
        raise AgentError(f"Harbor would delete {min(others)}. Move it, or choose another --out.")
    if (folder / "config.json").exists():
        before = read_json(folder / "config.json")
        names = config.keys() - {"jobs_dir", "job_name", "debug"}  # these may change
        if changed := sorted(name for name in names if before.get(name) != config[name]):
            raise AgentError(
                f"The run in {folder} began with other {', '.join(changed)} (see its config.json). "
                "Give the same flags and model, or choose another --out."
            )


def keep_copy(agent: Path, copy: Path) -> None:
    """Trials run the copy, so that an edit made meanwhile cannot get into half of the score."""
    if not copy.exists():
        shutil.copyfile(agent, copy)
    if agent.read_bytes() != copy.read_bytes():
        raise AgentError(
            f"{agent} has changed since this run began. "
            f"Choose another --out, or go on with --agent {copy} --out {copy.parent}."
        )
