"""Measures what the agent itself costs, against floors taken in the same run. Linux only.

Run it by hand on a quiet machine:  .venv/bin/python tests/benchmark.py [LARGE_REPOSITORY]
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path
from statistics import median

from scripted import KEY, Raw, Server, bash, call, edit, stream_of
from support import FIX, ROOT, Repository, command_for

FLOOR = [sys.executable, "-c", "import httpx; httpx.Client()"]
RELEASE = "b4b6bee"  # the commit whose agent.py is timed beside today's
REPEATS = 15
ISSUE = "add() subtracts"
TURNS = 40
UNTRACKED = 100_000
SHORT_LIMIT = 20  # seconds: a short run has the least to spare for its clean-up


class TimingServer(Server):
    """Notes when each request has arrived and its reply is ready, to leave out its own time."""

    def __init__(self):
        super().__init__()
        self.arrived, self.answered, self.bodies = [], [], []

    def next_step(self, body):
        self.arrived.append(time.monotonic())
        self.bodies.append(body)
        step = next(self.steps, None) or Raw(413)  # refusing is the quickest way to end a run
        reply = step if isinstance(step, Raw) else Raw(body=b"".join(stream_of(step, self.ids)))
        self.answered.append(time.monotonic())
        return reply


def seconds(action):
    started = time.monotonic()
    action()
    return time.monotonic() - started


def run_agent(repo, *steps, time_limit=600, issue=ISSUE, is_contest=True, program="agent.py"):
    """Play the steps, and give the server and the seconds until its first request."""
    with closing(TimingServer()) as server:
        server.play(*steps)
        env = {"PATH": f"{Path(sys.executable).parent}:{os.defpath}", "OPENAI_API_KEY": KEY}
        env["TMPDIR"] = str(repo.path.parent)  # An everyday run leaves its undo there.
        flags = ["--task-file", "-", "--yes", "--time-limit", time_limit]
        flags += ["--source-only"] if is_contest else []
        command = command_for(program, *flags, "--base-url", server.url, "--model", "m")
        started = time.monotonic()
        with tempfile.TemporaryFile() as log:
            subprocess.run(
                command, cwd=repo.path, env=env, input=issue.encode(), stdout=log, stderr=log
            )
    return server, server.arrived[0] - started


def report(what, value, target, unit):
    verdict = "met" if value <= target else "MISSED"
    print(f"{what:<58}{value:>8.2f} {unit:<6}target {target:<8.2f}{verdict}")
    return value <= target


def start_up(small, large):
    floors, smalls, larges = [], [], []
    for _ in range(REPEATS):  # in turn, so that a slow moment hits all three alike
        floors.append(seconds(lambda: subprocess.run(FLOOR, check=True)))
        smalls.append(run_agent(small)[1])
        larges.append(run_agent(large)[1])
    floor, first = median(floors), median(smalls)
    yield report(f"First request / floor ({first:.3f} / {floor:.3f} s)", first / floor, 1.5, "x")
    yield report("First request, extra for the large tree", median(larges) - first, 0.5, "s")


def turn_times(repo, steps, **options):
    server, _ = run_agent(repo, *steps, **options)
    pairs = zip(server.answered[: len(steps)], server.arrived[1:], strict=False)
    return [arrived - answered for answered, arrived in pairs]


def edits(count):
    return [bash(f"echo 'x = {n}' >> calc.py") for n in range(count)]


def contest_turns(large, release):
    ours, released = [], []
    for _ in range(5):
        ours += turn_times(large, edits(TURNS))
        released += turn_times(large, edits(TURNS), program=release)
    turn, released_turn = median(ours), median(released)
    yield report("Contest turn with an edit, large tree", turn, 0.2, "s")
    label = f"The same / the release ({turn:.3f} / {released_turn:.3f} s)"
    yield report(label, turn / released_turn, 1, "x")


def untracked(repo):
    """A file that is read gets a new access time."""
    names = [f"data/{n // 1000}/{n}.py" for n in range(UNTRACKED)]
    repo.write(dict.fromkeys(names, "x = 1\n"))
    files = [repo.path / name for name in names]
    for file in files:
        os.utime(file, (0, 1))
    control = files.pop()
    control.read_bytes()
    if not control.stat().st_atime:
        sys.exit("This file system keeps no access times. Set TMPDIR to one that does.")
    writes = (call("write", file_path="calc.py", content=f"x = {n}") for n in range(10_000))
    took = seconds(lambda: run_agent(repo, *writes, time_limit=SHORT_LIMIT))
    read = sum(file.stat().st_atime > 0 for file in files)
    yield report(f"Files read, of {UNTRACKED:,} untracked", read, 0, "files")
    yield report("A run among them that is cut by its deadline", took, SHORT_LIMIT, "s")


def peak_mib(status):
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024


def memory(repo):
    show_status = "; print(open('/proc/self/status').read())"
    floor = peak_mib(subprocess.check_output([*FLOOR[:2], FLOOR[2] + show_status], text=True))
    for label, step in {"plain": FIX, "1 GB printed": bash("yes | head -c 1000000000")}.items():
        server, _ = run_agent(repo, step, bash("grep VmHWM /proc/$PPID/status"))
        peak = peak_mib(json.loads(server.bodies[2])["messages"][-1]["content"])
        label = f"Peak memory / floor, {label} ({peak:.1f} / {floor:.1f} MiB)"
        yield report(label, peak / floor, 1.4, "x")


def first_request(repo):
    size = len(run_agent(repo)[0].bodies[0]) - len(ISSUE)
    yield report("First request without the issue", size, 2100, "bytes")


def growth(what, small, large):
    """Ten times the input may take ten times as long, with a half more for noise."""
    return report(f"{what} ({large:.2f} / {small:.2f} s)", large / small, 15, "x")


def failed_edit(repo):
    def seconds_in(megabytes):
        lines = (f"value_{n:07} = compute(first, {n:07}, 9)\n" for n in range(megabytes * 24_400))
        repo.write({".gitignore": "big.txt\n", "big.txt": "".join(lines)})
        misses = [edit(f"value_7 = compute(frist, {n}, 9)", "x", "big.txt") for n in range(3)]
        return median(turn_times(repo, misses))

    yield growth("Failed edit, 50 MB / 5 MB", seconds_in(5), seconds_in(50))


def long_issue(large):
    def seconds_for(kilobytes):
        issue = "".join(f"pkg{n:06}/mod.py a-b " for n in range(kilobytes * 25))
        issue += "-a" * (kilobytes * 250)  # A pasted blob has no spaces.
        return median(run_agent(large, issue=issue)[1] for _ in range(5))

    yield growth("First request, issue of 1 MB / 100 kB", seconds_for(100), seconds_for(1000))


def everyday_calls(repo, **options):
    """The seconds of the first call, which takes the backup, and those of a later one."""
    runs = [turn_times(repo, edits(10), is_contest=False, **options) for _ in range(5)]
    return median(run[0] for run in runs), median(time for run in runs for time in run[1:])


def everyday_peak(repo, step):
    server, _ = run_agent(repo, step, step, bash("grep VmHWM /proc/$PPID/status"), is_contest=False)
    return peak_mib(json.loads(server.bodies[3])["messages"][-1]["content"])


def backup(large, release):
    first, later = everyday_calls(large)
    released_first, released_later = everyday_calls(large, program=release)
    yield report(f"First call, with the backup (release: {released_first:.2f} s)", first, 2, "s")
    yield report(f"A later call (release: {released_later:.2f} s)", later, 0.25, "s")

    new_files = [bash(f"touch new-{n}.txt") for n in range(20)]
    making = median(turn_times(large, new_files, is_contest=False))
    yield report("A later call that makes a file", making, 0.25, "s")

    huge = Repository(large.path.with_name("huge"))
    for number in range(10):
        shutil.copytree(large.path, huge.path / str(number), ignore=shutil.ignore_patterns(".git"))
    huge.commit({})
    huge_first, huge_later = everyday_calls(huge)
    yield growth("First call, ten times the files", first, huge_first)
    yield growth("A later call, ten times the files", later, huge_later)
    yield report("Peak memory, ten times the files", everyday_peak(huge, FIX), 120, "MiB")


def large_file(repo):
    """Only the last byte changes, so each comparison must read to the end."""
    with open(repo.path / "large", "wb") as file:
        file.truncate(200_000_000)
    change = bash("printf x | dd of=large bs=1 seek=199999999 conv=notrunc")
    yield report("Peak memory, a changed file of 200 MB", everyday_peak(repo, change), 120, "MiB")
    (script,) = (it.parent.with_name("undo.py") for it in repo.path.parent.glob("*/before/large"))
    at_exit = "import atexit; atexit.register(lambda: print(open('/proc/self/status').read()))"
    command = [sys.executable, "-c", f"{at_exit}; import runpy; runpy.run_path({str(script)!r})"]
    peak = peak_mib(subprocess.check_output(command, text=True))
    yield report("The same in its undo", peak, 120, "MiB")


def undo_of_many(folder):
    """Half of the files are changed in place, and the other half are moved."""

    def seconds_for(count):
        (folder / str(count)).mkdir()
        repo = Repository(folder / str(count) / "repo")
        halves = ("edited", "moved")
        repo.commit({f"{halves[n % 2]}/{n // 200}/{n}.txt": f"{n}\n" for n in range(count)})
        change = "find edited -type f | xargs sed -i s/^/x/; mkdir src; mv moved src/"
        # So many files are more than a backup takes unasked, and so the command names them.
        run_agent(repo, bash(f": *.txt; {change}", timeout=300), is_contest=False)
        (script,) = repo.path.parent.glob("undo-*/undo.py")
        command = [sys.executable, script]
        took = seconds(lambda: subprocess.run(command, check=True, capture_output=True))
        assert not repo.git("status", "--short")
        return took

    yield growth("Undo of 40,000 / 4,000 changed files", seconds_for(4000), seconds_for(40_000))


def main():
    with tempfile.TemporaryDirectory() as folder:
        small, large = Repository(Path(folder, "small")), Repository(Path(folder, "large"))
        if sys.argv[1:]:  # its committed files, so that the original stays as it is
            large.git("fetch", "-q", "--depth=1", Path(sys.argv[1]).resolve(), "HEAD")
            large.git("checkout", "FETCH_HEAD", "--", ".")
            large.commit({})
        else:
            large.commit({f"p{n // 20}/m{n}.py": f"x = {n}\n" * 500 for n in range(7000)})
        release = Path(folder, "release.py")
        release.write_bytes(
            subprocess.check_output(["git", "show", f"{RELEASE}:agent.py"], cwd=ROOT)
        )
        met = [*start_up(small, large), *contest_turns(large, release), *memory(small)]
        met += [*backup(large, release), *large_file(Repository(Path(folder, "data")))]
        met += undo_of_many(Path(folder))
        met += [*first_request(small), *long_issue(large), *failed_edit(small), *untracked(small)]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
