import ast
import re
import shutil

import pytest
from scripted import Raw
from support import ROOT, run, run_on_terminal

import agent

LESSONS = ["first_agent", "code_act", "planner", "assistant", "self_correcting", "team"]
ALSO_NEEDED = {"planner": ["code_act.py"]}  # as the workshop's page says


@pytest.mark.parametrize("name", LESSONS)
def test_help_and_a_missing_setting(lesson, name):
    assert "Lesson" in lesson(name, "--help").stdout
    done = lesson(name, "a task")
    assert (done.returncode, done.stderr) == (1, "error: Set OPENAI_BASE_URL and OPENAI_MODEL.\n")


@pytest.mark.parametrize("name", LESSONS)
def test_a_refused_key_is_explained(server, lesson, name):
    server.play(Raw(401, "no"))
    done = lesson(name, "a task")
    assert done.returncode == 1 and "OPENAI_API_KEY" in done.stdout + done.stderr


@pytest.mark.parametrize("name", ["code_act", "planner"])
def test_lessons_that_run_code_ask_first(server, folder, name):
    done = run_on_terminal(f"examples/{name}.py", "a task", typed="n\n", cwd=folder)
    assert (done.returncode, server.requests) == (1, []) and "unconfirmed" in done.stderr


def test_only_public_names_are_imported():
    imported = {
        alias.name
        for file in (ROOT / "examples").rglob("*.py")
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.ImportFrom) and node.module == "agent"
        for alias in node.names
    }
    assert imported and imported <= set(agent.__all__)


@pytest.mark.parametrize("name", LESSONS)
def test_a_copy_runs_takes_options_and_ends_with_its_cost(server, folder, monkeypatch, name):
    monkeypatch.delenv("PYTHONPATH")
    for piece in [f"{name}.py", "../agent.py", "lesson_kit", *ALSO_NEEDED.get(name, [])]:
        source = ROOT / "examples" / piece
        (shutil.copytree if source.is_dir() else shutil.copy)(source, folder / source.name)
    server.count_tokens = lambda request: 100
    server.play(then=['{"steps": [{"goal": "Go"}], "passed": true}'] * 3)
    done = run(folder / f"{name}.py", "a task", "--option", "max_tokens=99", cwd=folder)
    assert done.returncode == 0 and {request["max_tokens"] for request in server.requests} == {99}
    turns = len(server.requests)
    cost = f"Turns: {turns}. Tokens: {100 * turns} in ({7 * turns} cached), {10 * turns} out."
    assert re.fullmatch(re.escape(cost) + r" Time: [\d.]+ s\.", done.stderr.splitlines()[-1])


def test_tokens_that_the_server_never_counted_are_not_shown_as_zero(server, lesson):
    server.count_tokens = lambda request: 0
    assert "Turns: 1. Tokens: not reported. Time: " in lesson("first_agent", "Hello").stderr


def test_a_task_that_is_not_utf_8_is_refused(lesson):
    done = lesson("assistant", "caf\udce9")
    assert done.returncode == 2 and "not UTF-8" in done.stderr
