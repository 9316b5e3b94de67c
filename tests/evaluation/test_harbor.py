"""The real Harbor on toy tasks. Skipped without Harbor or bubblewrap."""

import importlib.util
import itertools
import os
import re
import shutil
import signal
import subprocess
import threading

import pytest
import toys
from scripted import KEY, Raw, bash
from support import FIXED, ROOT, command_for, run

pytestmark = pytest.mark.skipif(
    not (importlib.util.find_spec("harbor") and shutil.which("bwrap")),
    reason="needs the extra `evaluate` and bubblewrap",
)
COMMAND = ("examples/evaluate.py", *toys.ON_BUBBLEWRAP, "--out", "out")
AS_PLAIN = ("--agent", ROOT / "tests/evaluation/plain_agent.py")


@pytest.fixture(autouse=True)
def in_own_folder(server, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", f"{ROOT}:{ROOT}/tests/evaluation")
    monkeypatch.setenv("TMPDIR", str(tmp_path))  # a killed run leaves its roots behind


def assert_key_was_used_but_not_shown(server, done, folder):
    assert server.authorization == f"Bearer {KEY}"
    assert KEY not in done.stdout + done.stderr
    assert "timeout -s KILL 600" in (folder / "command-lines.txt").read_text()
    assert not [f for f in folder.rglob("*") if f.is_file() and KEY.encode() in f.read_bytes()]


def test_a_run_from_start_to_report(server, tmp_path):
    toys.make_tasks(tmp_path, "hesitant", "wrong", "unchosen")
    server.play(then=itertools.repeat(toys.model()))
    done = run(*COMMAND, "--ids", "toy-hesitant", "toy-wrong")
    assert done.returncode == 0 and "About to pay for 2 of 2 trials" in done.stderr
    assert "Resolved 1 of 2:" in done.stdout and "wrong fix (1): toy-wrong" in done.stdout
    assert done.stdout == run("examples/evaluate.py", "--report", "out").stdout
    assert "Instance ID" not in str(server.requests)
    assert_key_was_used_but_not_shown(server, done, tmp_path / "out")

    (patch,) = tmp_path.glob("out/toy-wrong*/agent/patch.diff")
    changed = [line for line in patch.read_text().splitlines() if line.startswith("+++")]
    assert changed == ["+++ b/calc.py", "+++ b/new.py"]
    shown = run("examples/evaluate.py", "--report", patch.parents[1]).stdout
    assert "Failed in FAIL_TO_PASS: test_add" in shown

    server.play(then=itertools.repeat(toys.model({})))
    again = run(*COMMAND, "--lost-in", "out", "--out", "again").stdout
    assert "Resolved 1 of 1:" in again and "toy-wrong" in again


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_a_stopped_run_pays_only_for_what_is_missing(server, tmp_path, stop):
    toys.make_tasks(tmp_path, "first", "second")
    reached, play = threading.Event(), toys.model({"second": [bash("sleep 600")]})

    def step(request):
        if toys.task_of(request) == "second":
            reached.set()
        return play(request)

    server.play(then=itertools.repeat(step))
    command = [*COMMAND, "--parallel", "1"]
    with subprocess.Popen(command_for(*command)) as process:
        reached.wait(100)
        os.kill(process.pid, stop)
    assert "1 unfinished" in run("examples/evaluate.py", "--report", "out").stdout

    server.requests.clear()
    server.play(then=itertools.repeat(toys.model()))
    done = run(*command)
    assert "pay for 1 of 2 trials" in done.stderr and "Resolved 2 of 2:" in done.stdout
    assert set(map(toys.task_of, server.requests)) == {None, "second"}


def test_a_wrong_key_starts_nothing(server, tmp_path):
    toys.make_tasks(tmp_path, "first")
    server.play(then=itertools.repeat(Raw(401, {"error": "Unknown key"})))
    done = run(*COMMAND)
    assert (done.returncode, done.stdout) == (1, "") and "Unknown key" in done.stderr
    assert len(server.requests) == 1 and not (tmp_path / "out").exists()


def test_the_same_command_completes_a_run_whose_server_failed(server, tmp_path):
    toys.make_tasks(tmp_path, "first", "second")
    server.play(then=itertools.repeat(toys.model({"second": toys.SCRIPTS["refused"][1:]})))
    done = run(*COMMAND)
    assert done.returncode == 1 and "Resolved 1 of 1:" in done.stdout
    assert re.search(r"server \(1\): toy-second.*402.*Out of credit", done.stdout)

    server.requests.clear()
    server.play(then=itertools.repeat(toys.model()))
    done = run(*COMMAND)
    assert done.returncode == 0 and "Resolved 2 of 2:" in done.stdout
    assert set(map(toys.task_of, server.requests)) == {None, "second"}


def test_a_looping_patch_stays_a_loss_and_killed_tests_are_none(server, tmp_path):
    loop = "echo 'while True: pass' >> calc.py"
    scripts = {
        "looping": [bash(loop)],
        "crashing": [bash(f"{loop}; kill -KILL $PPID")],  # Harbor records only this error
        "killed": [bash("echo 'import os; os.kill(os.getpid(), 9)' >> calc.py")],
    }
    toys.make_tasks(tmp_path, *scripts)
    for name in ("looping", "crashing"):
        (tmp_path / f"tasks/toy-{name}/task.toml").write_text("[verifier]\ntimeout_sec = 2\n")
    server.play(then=itertools.repeat(toys.model(scripts)))
    done = run(*COMMAND)
    assert "wrong fix (2): toy-crashing, toy-looping" in done.stdout
    assert "harness (1): toy-killed. The tests were killed" in done.stdout

    server.play(then=itertools.repeat(toys.model()))
    done = run(*COMMAND)
    assert "pay for 1 of 3 trials" in done.stderr and "Resolved 1 of 3:" in done.stdout


@pytest.mark.skipif(importlib.util.find_spec("daytona") is not None, reason="the extra is there")
def test_a_missing_cloud_extra_is_one_line(server, monkeypatch, tmp_path):
    toys.make_tasks(tmp_path, "first")
    monkeypatch.setenv("OPENAI_BASE_URL", server.url.replace("127.0.0.1", "host.docker.internal"))
    monkeypatch.setenv("DAYTONA_API_KEY", "unused")
    done = run("examples/evaluate.py", "-p", "tasks", "-e", "daytona")
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert "pip install 'harbor[daytona]'" in done.stderr.splitlines()[-1]


def test_the_small_agent_is_an_entry(server, tmp_path):
    toys.make_tasks(tmp_path, "first", "wrong", "refused")
    server.play(then=itertools.repeat(toys.model()))
    done = run(*COMMAND, "--agent", ROOT / "examples/small_agent.py")
    assert "Resolved 1 of 2:" in done.stdout and "wrong fix (1): toy-wrong" in done.stdout
    assert "server (1): toy-refused" in done.stdout and "Out of credit" in done.stdout
    assert_key_was_used_but_not_shown(server, done, tmp_path / "out")


def test_an_agent_with_few_flags_and_no_trajectory(server, tmp_path):
    scripts = {
        "right": [Raw(body=f"Path('calc.py').write_text({FIXED!r})")],
        "wrong": [Raw(body="Path('calc.py').write_text('add = max'); print('error: none left')")],
        "crashing": [Raw(body="1 / 0")],
        "refused": [Raw(503)],
        "misused": [Raw(body="parser.error('no such model')")],
    }
    toys.make_tasks(tmp_path, *scripts)
    server.play(then=itertools.repeat(toys.model(scripts)))
    done = run(*COMMAND, *AS_PLAIN)
    assert "Resolved 1 of 3:" in done.stdout and "Tokens: none recorded" in done.stdout
    for line in (
        "wrong fix (1): toy-wrong",
        "no patch (1): toy-crashing",
        "server (1): toy-refused. error: HTTP 503",
        "harness (1): toy-misused. The agent refused to start: agent.py: error: no such model",
    ):
        assert line in done.stdout
    shown = run("examples/evaluate.py", "--report", *tmp_path.glob("out/toy-wrong*")).stdout
    assert "The model says:" in shown and "+add = max" in shown


def test_an_agent_that_stops_for_the_clock_is_not_excused_as_the_servers_loss(
    server, monkeypatch, tmp_path
):
    toys.make_tasks(tmp_path, "first")
    (tmp_path / "sitecustomize.py").write_text("from evaluation import plan\nplan.SECONDS = 5")
    monkeypatch.setenv("PYTHONPATH", f"{os.environ['PYTHONPATH']}:{ROOT}/examples:{tmp_path}")
    stop = "import time; time.sleep(4.5); sys.exit('error: The time is up.')"
    server.play("Hello.", Raw(body=stop))
    done = run(*COMMAND, *AS_PLAIN)
    assert done.returncode == 0 and "out of time (1): toy-first" in done.stdout


def test_an_agent_that_crashes_because_the_server_is_down(server, tmp_path):
    toys.make_tasks(tmp_path, "first")
    server.play("Hello.", Raw(body="<html>"), then=itertools.repeat(Raw(402, "Out of credit")))
    assert "server (1): toy-first. HTTP 402: Out of credit" in run(*COMMAND, *AS_PLAIN).stdout


@pytest.mark.skipif(not toys.PEER.exists(), reason="needs mini-swe-agent beside Harbor")
def test_the_peer_gets_the_same_options_and_keeps_the_key(server, tmp_path):
    toys.make_tasks(tmp_path, "first")
    server.play("Hello.", *toys.for_peer("env; python", "sed -i 's/-/+/' calc.py"))
    done = run(*COMMAND, *toys.AS_PEER)
    assert "Resolved 1 of 1:" in done.stdout
    options = {"max_tokens": 4096, "temperature": 0.2, "reasoning_effort": "high"}
    assert options.items() <= server.requests[1].items()
    assert "Python of the task" in server.told(2)
    assert (
        "env; python" in run("examples/evaluate.py", "--report", *tmp_path.glob("out/toy*")).stdout
    )
    assert_key_was_used_but_not_shown(server, done, tmp_path / "out")


@pytest.mark.parametrize(
    "flags, words",
    [
        (["-p", "tasks"], "install Docker"),
        ([*toys.ON_BUBBLEWRAP, "--ids", "toy-typo"], "No such task: toy-typo"),
        ([*toys.ON_BUBBLEWRAP, "-i", "toy-*"], "--ids or --count"),
        (["-p", "nowhere", "-e", "bubblewrap:Bubblewrap"], "nowhere"),
    ],
)
def test_a_mistake_is_one_line_before_anything_is_spent(monkeypatch, tmp_path, flags, words):
    toys.make_tasks(tmp_path, "first")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("OPENAI_BASE_URL", "https://example.invalid/v1")
    done = run("examples/evaluate.py", *flags)
    assert done.returncode == 1 and words in done.stderr and done.stderr.count("\n") == 1
    assert not (tmp_path / "jobs").exists()
