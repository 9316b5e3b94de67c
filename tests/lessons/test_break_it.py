import re

import pytest
from support import ROOT

RUN, CAUGHT = "capture_output=True", "(ValueError, LookupError, TypeError)"
DECODE, REFUSED = '.decode(errors="replace")', "    if not response.is_success"
GIVE_UP, CALLS = 'sys.exit(f"No reply from {URL}: {error}")', "    for call in reply"
GO_ON = """    if response["choices"][0]["finish_reason"] == "length":
        add({"role": "user", "content": "Go on."})
"""


def on_413(statement):
    branch = f"    if response.status_code == 413:\n        {statement}\n"
    return {REFUSED: f"{branch}        return think(messages)\n{REFUSED}"}


@pytest.fixture
def answer(folder):
    """Writes a student's copy of the bare loop with some replacements, and gives its name."""

    def answer(changes):
        source = (ROOT / "examples/bare_loop.py").read_text()
        for old, new in changes.items():
            assert old in source
            source = source.replace(old, new)
        (folder / "mine.py").write_text(source)
        return "mine.py"

    return answer


@pytest.mark.parametrize(
    ("fault", "why"),
    [
        ("hang", "still waiting"),
        ("flood", "maximum context length"),
        ("cut", "exit status 0"),
        ("413", "HTTP 413"),
        ("drop", "No reply from"),
    ],
)
def test_a_fault_stops_only_the_bare_loop(lesson, fault, why):
    done = lesson("break_it", fault)
    assert "bare_loop.py did NOT do the task" in done.stdout and why in done.stdout
    assert "\nsmall_agent.py did the task: exit status 0" in done.stdout
    assert "\nagent.py did the task: exit status 0" in done.stdout
    assert done.returncode == 0 and done.stdout.count("Hint:") == 1 and len(done.stderr) < 6000
    section = re.search(r"section (\w+)", done.stdout)[1]
    assert re.search(rf"^# =+ {section}\b", (ROOT / "agent.py").read_text(), re.M)
    assert f"Cure for `{fault}`" in (ROOT / "examples/small_agent.py").read_text()


@pytest.mark.parametrize(
    ("fault", "changes"),
    [
        ("hang", {RUN: f"{RUN}, timeout=2", CAUGHT: "subprocess.TimeoutExpired"}),
        ("flood", {DECODE: f"{DECODE}[:10000]"}),
        ("cut", {CALLS: GO_ON + CALLS}),
        ("413", on_413("del messages[1:3]")),
        ("drop", {GIVE_UP: "return think(messages)"}),
    ],
)
def test_the_natural_answer_passes(lesson, answer, fault, changes):
    done = lesson("break_it", fault, answer(changes))
    assert done.returncode == 0 and "mine.py did the task" in done.stdout
    assert "Hint" not in done.stdout and "bare_loop" not in done.stdout
    assert done.stdout.count("(refused)") == (fault == "413")


@pytest.mark.parametrize(
    ("fault", "changes", "why", "hint"),
    [
        ("hang", {RUN: f"{RUN}, timeout=60"}, "still waiting", "60 s is longer"),
        ("hang", {RUN: f"{RUN}, timeout=1"}, "line: subprocess.TimeoutExpired", "Catch"),
        ("cut", {'"model": MODEL': '"max_tokens": 9999'}, "as if it had finished", "finish_reason"),
        ("413", on_413("del messages[1:4]"), "each result its call", "a call with its result"),
        ("413", on_413("del messages[:-2]"), "task is no longer", "Keep the task"),
        ("413", {DECODE: f"{DECODE}[:1000]"}, "HTTP 413", "Drop old messages"),
        ("413", {'"messages": messages': '"messages": messages[:1]'}, "did the task", "never saw"),
        (
            "cut",
            {"import httpx": "open('hello.txt', 'w'); sys.exit()"},
            "did the task",
            "never met",
        ),
        ("drop", {"import json": "import"}, "SyntaxError", "never met"),
    ],
)
def test_a_near_miss_gets_its_reason_and_a_hint(lesson, answer, fault, changes, why, hint):
    done = lesson("break_it", fault, answer(changes))
    reason, advice = done.stdout.split("Hint:")
    assert done.returncode == 1 and why in reason and hint in advice


def test_a_missing_file_is_named(lesson):
    done = lesson("break_it", "cut", "nowhere.py")
    assert (done.returncode, done.stderr) == (1, "error: No such file: nowhere.py\n")
