"""Measures what the agent itself costs, against floors taken in the same run. Linux only.

Run it by hand on a quiet machine:  .venv/bin/python tests/benchmark.py
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path
from statistics import median

import httpx
from scripted import KEY, Raw, Server, bash, stream_of
from support import FIX, Repository, command_for

FLOOR = [sys.executable, "-c", "import httpx; httpx.Client()"]
REPEATS = 15
ISSUE = "add() subtracts"
WINDOW = 20  # turns around the 60th and the 600th, whose median stands for that turn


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


def run_agent(repo, *steps):
    """Play the steps, and give the server and the seconds until its first request."""
    with closing(TimingServer()) as server:
        server.play(*steps)
        env = {"PATH": f"{Path(sys.executable).parent}:{os.defpath}", "OPENAI_API_KEY": KEY}
        flags = [
            "--task",
            ISSUE,
            "--base-url",
            server.url,
            "--model",
            "m",
            "--source-only",
            "--yes",
        ]
        started = time.monotonic()
        with tempfile.TemporaryFile() as log:
            command = command_for("agent.py", *flags)
            subprocess.run(command, cwd=repo.path, env=env, stdout=log, stderr=log)
    return server, server.arrived[0] - started


def report(what, value, target, unit):
    verdict = "met" if value <= target else "MISSED"
    print(f"{what:<54}{value:>8.2f} {unit:<6}target {target:<8.2f}{verdict}")
    return value <= target


def start_up(small, large):
    floors, smalls, larges = [], [], []
    for _ in range(REPEATS):  # in turn, so that a slow moment hits all three alike
        floors.append(seconds(lambda: subprocess.run(FLOOR, check=True)))
        smalls.append(run_agent(small)[1])
        larges.append(run_agent(large)[1])
    floor, first = median(floors), median(smalls)
    yield report(f"First request / floor ({first:.3f} / {floor:.3f} s)", first / floor, 1.5, "x")
    yield report("First request, extra for 7,000 files", median(larges) - first, 0.5, "s")


def bare_shell():
    subprocess.run(["bash", "-c", "true"])


def encode_and_send(body):
    """What plain httpx spends on this body, after a command has cooled the caches as in a turn."""
    request, costs = json.loads(body), []
    with closing(TimingServer()) as server, httpx.Client(trust_env=False) as client:
        for _ in range(2 * WINDOW):
            bare_shell()
            started = time.monotonic()
            client.post(f"{server.url}/chat/completions", json=request)
            costs.append(server.arrived[-1] - started)
    return costs


def turns(repo):
    bare, early, late, short, long = [], [], [], [], []
    for _ in range(REPEATS):
        server, _ = run_agent(repo, *(bash(f"true {n}") for n in range(600 + WINDOW)))
        costs = [b - a for a, b in zip(server.answered, server.arrived[1:], strict=False)]
        early += costs[60 - WINDOW : 60 + WINDOW]
        late += costs[600 - WINDOW : 600 + WINDOW]
        long += encode_and_send(server.bodies[600])
        short += encode_and_send(server.bodies[60])
        bare += [seconds(bare_shell) for _ in range(2 * WINDOW)]
    bare, early, late, short, long = (1000 * median(c) for c in (bare, early, late, short, long))
    yield report(f"Turn 60 / bash -c true ({early:.2f} / {bare:.2f} ms)", early / bare, 5, "x")
    yield report("Turn 600, extra over turn 60", late - early, long - short, "ms")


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
    yield report("First request without the issue", size, 2500, "bytes")


def main():
    with tempfile.TemporaryDirectory() as folder:
        small, large = Repository(Path(folder, "small")), Repository(Path(folder, "large"))
        small.commit({"tests/test_calc.py": ""})
        large.commit({f"p{n // 20}/m{n}.py": f"x = {n}\n" * 500 for n in range(7000)})
        met = [*start_up(small, large), *turns(small), *memory(small), *first_request(small)]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
