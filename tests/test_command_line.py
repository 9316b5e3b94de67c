import itertools
import json
import re
import shlex
import signal
import subprocess
import sys
from collections import defaultdict
from functools import partial

import pytest
from scripted import KEY, Raw, Say, bash, call, edit
from support import FIX, STOP, closed_port, command_for, eventually, has_ended, run, run_on_terminal

from agent import Printer


@pytest.fixture
def cli(server, repo):
    return lambda *flags, **options: run("agent.py", *flags, cwd=repo.path, **options)


def test_a_run_streams_to_stderr_and_ends_with_one_json_line(server, cli):
    cut = Say(reasoning="Pondering \x1b]0;title\x07", finish="length")
    server.play(cut, bash(r"printf '\033[2J%d' $((6*7))"), FIX)
    done = cli("--task", "Fix it")
    summary = json.loads(done.stdout)
    assert done.returncode == 0 and summary.pop("seconds") >= 0 and summary.pop("tokens_in") > 0
    assert summary.pop("undo") == done.stderr.splitlines()[-1]
    assert summary == {
        "status": "success",
        "turns": 4,
        "cut_replies": 1,
        "tokens_cached": 28,
        "tokens_out": 40,
        "answer": "",
        "changed": ["calc.py"],
    }
    assert all(text in done.stderr for text in ("Pondering", "command: printf", "42"))
    assert "\x1b" not in done.stderr


def test_the_trajectory_is_versioned_keyless_and_no_part_of_the_patch(server, repo, cli):
    server.play(bash(f"cat run.jsonl; echo {KEY[:5]}''{KEY[5:]}"), FIX, f"It was {KEY}.\nDONE")
    done = cli("--task", "Fix it", "--trajectory", "run.jsonl")
    events = [json.loads(line) for line in repo.read("run.jsonl").splitlines()]
    start, end = events[0]["data"], events[-1]["data"]
    assert (start["version"], start["model"], start["options"]["max_tokens"]) == (
        1,
        "scripted",
        4096,
    )
    messages = [event["data"] for event in events if event["event"] == "message"]
    assert messages[:-1] == server.requests[-1]["messages"]
    assert end == json.loads(done.stdout) and end["changed"] == ["calc.py"]
    assert KEY not in repo.read("run.jsonl") and '"version": 1' in server.told(1)


def test_the_trajectory_measures_each_reply(server, repo, cli):
    server.play(Raw(503), Say(reasoning="Hm", finish="length"), call("grep"), FIX)
    cli("--task", "Fix it", "--trajectory", "run.jsonl")
    data = defaultdict(list)
    for event in map(json.loads, repo.read("run.jsonl").splitlines()):
        data[event["event"]].append(event["data"])
    assert [reply["cut"] for reply in data["reply"]] == [True, False, False, False]
    assert sum(reply["tokens_in"] for reply in data["reply"]) == data["end"][0]["tokens_in"]
    assert data["reply"][0]["seconds"] > 0 and data["thinking"] == ["Hm"]
    assert (data["fault"], data["patch"]) == (["server", "call"], [["calc.py"]])


def test_options_are_json_or_text_and_null_leaves_one_out(server, cli):
    options = ["max_tokens=99", "reasoning_effort=none", "temperature=null", 'stop=["a=b"]']
    cli("--task", "x", *(f"--option={option}" for option in options))
    request = server.requests[0]
    assert (request["max_tokens"], request["reasoning_effort"]) == (99, "none")
    assert request["stop"] == ["a=b"] and "temperature" not in request
    assert "99 tokens" in server.told(0)


def test_a_question_ends_with_its_answer_and_no_patch(server, cli):
    server.play("In calc.py.\nDONE")
    done = cli("--task", "Where is add?")
    summary = json.loads(done.stdout)
    assert (done.returncode, summary["status"], summary["answer"]) == (1, "success", "In calc.py.")
    assert (summary["changed"], summary["undo"]) == ([], "")


@pytest.mark.parametrize(
    ("flags", "variables", "cause"),
    [
        (["--task-file", "missing.md"], {}, "missing.md"),
        (["--task-file", "."], {}, "directory"),
        (["--task-file", "-"], {}, "empty"),
        (["--task", " \n"], {}, "empty"),
        (["--task-file", "utf16.md"], {}, "UTF-8"),
        (["--task-file", "huge.md"], {}, "1 MiB"),
        (["--task", "x", "--workspace", "nowhere"], {}, "nowhere"),
        (["--task", "x", "--trajectory", "no/log"], {}, "no/log"),
        (["--task", "x"], {"OPENAI_MODEL": ""}, "OPENAI_MODEL"),
        (["--task", "x", "--base-url", "localhost:11434"], {}, "http://"),
        (["--task", "x"], {"OPENAI_API_KEY": "sk-é"}, "OPENAI_API_KEY"),
        (["--task", "x", "--base-url", "https://x.invalid"], {"OPENAI_API_KEY": ""}, "API_KEY"),
        (["--task", "x", "--base-url", "https://x.invalid"], {"ALL_PROXY": "ftp://x"}, "PROXY"),
    ],
)
def test_bad_input_gets_one_line_and_no_request(
    server, repo, cli, monkeypatch, flags, variables, cause
):
    (repo.path / "utf16.md").write_text("Fix it", encoding="utf-16")
    (repo.path / "huge.md").write_text("x" * (2**20 + 1))
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    done = cli(*flags)
    assert (done.returncode, done.stdout, server.requests) == (2, "", [])
    assert cause in done.stderr and done.stderr.count("\n") == 1


@pytest.mark.parametrize("flags", [[], ["--task=x", "--time-limit=0"], ["--task=x", "--option=x"]])
def test_bad_usage_exits_with_two(cli, flags):
    assert cli(*flags).returncode == 2


@pytest.mark.parametrize("key", [KEY + "\n", ""])
def test_untidy_input_just_works(server, cli, monkeypatch, key):
    monkeypatch.setenv("OPENAI_API_KEY", key)
    monkeypatch.setenv("HTTP_PROXY", f"http://127.0.0.1:{closed_port()}")
    monkeypatch.setenv("ALL_PROXY", f"socks5://127.0.0.1:{closed_port()}")
    server.play(FIX)
    done = cli("--task-file", "-", "--base-url", server.url + "/", input="\ufeffFix\r\nit\r\n")
    assert done.returncode == 0 and "<issue>\nFix\nit\n</issue>" in server.told(0)


@pytest.mark.parametrize(
    ("flags", "typed", "status", "asked"),
    [([], "y\n", 0, 1), ([], "\n", 1, 1), (["--yes"], "", 0, 0)],
)
def test_a_terminal_is_asked_once(server, repo, flags, typed, status, asked):
    server.play(FIX)
    done = run_on_terminal("agent.py", "--task", "x", *flags, typed=typed, cwd=repo.path)
    assert (done.returncode, bool(server.requests)) == (status, status == 0)
    assert done.stderr.count(f"unconfirmed in {repo.path}") == asked


def test_a_refusal_exits_with_one(server, cli):
    server.play(Raw(401, {"error": "unauthorized"}))
    done = cli("--task", "x")
    assert (done.returncode, json.loads(done.stdout)["status"]) == (1, "failed")
    assert "unauthorized" in done.stderr and "OPENAI_API_KEY" in done.stderr


@pytest.mark.parametrize("fault", [Say(hang=b""), Raw(429, headers={"Retry-After": 999})])
def test_the_deadline_leaves_the_patch_and_exits_with_zero(server, cli, fault):
    server.play(FIX, then=itertools.repeat(fault))
    done = cli("--task", "x", "--time-limit", "6")
    summary = json.loads(done.stdout)
    assert (done.returncode, summary["status"]) == (0, "timeout")
    assert summary["changed"] == ["calc.py"]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
def test_signals_lead_through_the_clean_up(server, repo, tmp_path, number):
    record = tmp_path / "record"
    server.play(FIX, bash(f"sleep 60 & echo $! $TMPDIR > {record}; wait"))
    command = command_for("agent.py", "--task", "x", "--yes")
    hear_hangups = partial(signal.signal, signal.SIGHUP, signal.SIG_DFL)  # even under nohup
    options = {"cwd": repo.path, "stdout": subprocess.PIPE, "preexec_fn": hear_hangups}
    with subprocess.Popen(command, **options) as process:
        assert eventually(lambda: record.exists() and record.read_text())
        for _ in range(2):
            process.send_signal(number)
        assert json.load(process.stdout)["status"] == "interrupted"
    pid, scratch = record.read_text().split()
    assert process.returncode == 0 and has_ended(pid) and not (tmp_path / scratch).exists()


def test_a_terminal_gets_colour(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.delenv("NO_COLOR", raising=False)
    Printer()("message", {"role": "tool", "content": "one\ntwo"})
    assert capsys.readouterr().err == "\x1b[2m  | one\n  | two\x1b[0m\n"


def test_an_edit_is_shown_as_in_a_diff_with_its_true_indentation(server, cli):
    server.play(edit("b):\n    return a - b", "b):\n    return a + b"))
    shown = "    - b):\n    -     return a - b\n    + b):\n    +     return a + b\n"
    assert shown in cli("--task", "Go").stderr


def test_an_edit_that_only_deletes_shows_no_new_line(capsys):
    Printer()("call", {"name": "edit", "arguments": {"old_string": "a\r\nb", "new_string": ""}})
    assert capsys.readouterr().err.split()[2:] == ["-", "a", "-", "b"]


def test_the_lines_of_a_long_argument_stay_aligned(capsys):
    Printer()("call", {"name": "write", "arguments": {"content": "if a:\n    b"}})
    first, second = capsys.readouterr().err.splitlines()[-2:]
    assert second.index("b") == first.index("if") + 4


@pytest.mark.parametrize("flags", [[], ["--source-only"], ["--check", "false\nfalse"]])
@pytest.mark.parametrize("ending", [[], [STOP], [Raw(413)] * 9])
def test_the_outcome_stands_just_above_the_changed_files(server, cli, ending, flags):
    server.play(FIX, *ending)
    done = cli("--task", "Go", *flags)
    summary, lines = json.loads(done.stdout), done.stderr.splitlines()
    outcome = lines[lines.index("Changed files: calc.py") - 1]
    assert re.search(rf"{summary['status']}.* {summary['turns']} turn.* \d+ s", outcome)
    assert lines[-1] == (summary["undo"] or "Changed files: calc.py")


def test_every_flag_has_help(cli):
    _, options = cli("--help").stdout.split("options:")
    entries = re.split(r"\n  (?=--)", options)[1:]
    assert len(entries) == 13 and all(re.search(r"\s\s+\w", entry) for entry in entries)
    assert "disposable" in options


@pytest.mark.parametrize("logging", ["> run.log 2>&1", "2>&1 | tee run.log", "&>> calc.log"])
def test_the_agents_own_log_is_no_change(server, repo, logging):
    repo.commit({"calc.log": "an earlier run\n"})
    server.play(bash("ls"))
    command = shlex.join(command_for("agent.py", "--task", "x", "--yes"))
    done = subprocess.run(["bash", "-o", "pipefail", "-c", f"{command} {logging}"], cwd=repo.path)
    summary = json.loads(repo.read(re.findall(r"\w+\.log", logging)[0]).splitlines()[-1])
    assert (done.returncode, summary["changed"], summary["undo"]) == (1, [], "")
