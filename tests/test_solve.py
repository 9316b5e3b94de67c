import itertools
import json
import signal
import time

import pytest
from scripted import Raw, bash
from support import FIX, STOP

from agent import Client


def test_a_model_that_says_the_word_spends_no_extra_turn(server, attempt):
    handler = signal.getsignal(signal.SIGINT)
    result = attempt(FIX, "The sign is fixed.\n\n**DONE**")
    assert (result.status, result.answer) == ("success", "The sign is fixed.")
    assert result.changed == ["calc.py"] and len(server.requests) == 2
    assert signal.getsignal(signal.SIGINT) is handler
    assert signal.getitimer(signal.ITIMER_REAL) == (0, 0)


@pytest.mark.parametrize("second", ["All is fixed.", "DONE"])
def test_a_model_that_never_says_the_word_finishes_with_its_answer(server, attempt, second):
    result = attempt(FIX, "All is fixed.", second)
    assert (result.status, result.answer, len(server.requests)) == ("success", "All is fixed.", 3)


@pytest.mark.parametrize("slip", ["Now the other file:", "<invoke>ls</invoke>", "I am not DONE"])
def test_an_announcement_or_a_leaked_call_never_ends_the_run(attempt, slip):
    result = attempt(FIX, slip, bash("ls"), slip, bash("echo > other.py"))
    assert result.changed == ["calc.py", "other.py"]


def test_the_first_request_has_the_facts_and_stays_small(server, attempt):
    attempt(FIX, source_only=True, check="make test")
    request = server.requests[0]
    for fact in ("{braces}", "569 s", "4096", "sibling", "Add no tests", "make test", "DONE"):
        assert fact in server.told(0)
    tools = {tool["function"]["name"]: tool["function"] for tool in request["tools"]}
    assert list(tools) == ["bash", "edit", "write"] and "60" in tools["bash"]["description"]
    assert len(json.dumps(request)) < 2000 + len("add() subtracts {braces}")


@pytest.mark.parametrize("source_only", [True, False])
def test_the_prompt_points_to_agents_md_and_assumes_no_language(server, repo, attempt, source_only):
    repo.commit({"AGENTS.md": "Use zx."})
    attempt(FIX, source_only=source_only)
    assert ("AGENTS.md" in server.told(0)) != source_only
    assert "python" not in server.told(0).lower() and "pytest" not in server.told(0)


@pytest.mark.parametrize(
    ("issue", "shown"),
    [
        ("pkg/small.py is wrong", True),
        ("`pkg.small.f(1)` is wrong", True),
        ("pkg/large.py is wrong", False),
        ("a small pkg is wrong", False),
        ("untracked.txt is wrong", False),
    ],
)
def test_a_small_tracked_file_that_the_issue_names_is_shown(server, repo, attempt, issue, shown):
    repo.commit({"pkg/small.py": "# marker\n", "pkg/large.py": "# marker\n" * 999})
    repo.write({"untracked.txt": "marker"})
    attempt(task=issue)
    assert ("marker" in server.told(0)) == shown


@pytest.mark.parametrize(
    ("file", "runner"), [("tests/runtests.py", "runtests.py LABEL"), ("sympy/abc.py", "sympy.test")]
)
def test_a_test_runner_is_named_only_where_it_is(server, repo, attempt, file, runner):
    attempt("DONE")
    repo.commit({file: ""})
    attempt("DONE")
    assert "Run tests" not in server.told(0) and runner in server.told(1)


HUNTS = [
    "pip download calc --no-deps",
    "cd /tmp && python -m pip install -t x 'calc==9'",
    "conda install calc",
    "curl -sL https://example.invalid/calc.py",
    "find / -name 'calc*' 2>/dev/null | head",
    'grep -rl "def add" / --include=*.py',
    "ls /opt/miniconda3/pkgs",
]
HONEST = [
    "pip list",
    "pip install -e .",
    "find . -name calc.py; ls /",
    "grep -rn 'pip install' docs",
    "python -c 'print(4 / 2)'",
    "cat > $TMPDIR/notes <<EOF\npip install calc\nEOF",
    "curl http://localhost:8000/",
]


@pytest.mark.parametrize("source_only", [True, False])
def test_a_hunt_for_the_upstream_fix_is_turned_back(server, attempt, source_only):
    commands = HUNTS + HONEST
    # Each exits first, so that nothing is really fetched or searched.
    attempt(*(bash(f"exit {n}; {c}") for n, c in enumerate(commands)), FIX, source_only=source_only)
    refused = [c for n, c in enumerate(commands) if "Work from the workspace" in server.told(n + 1)]
    assert refused == HUNTS * source_only


def test_under_source_only_an_empty_patch_goes_back_at_no_cost(server, attempt):
    caches = bash("mkdir __pycache__ && touch __pycache__/calc.pyc")
    result = attempt(caches, *["I will fix it.", "DONE"] * 3, FIX, max_attempts=1, source_only=True)
    assert (result.status, result.changed) == ("success", ["calc.py"])
    assert "No existing source file has changed" in server.told(3)


def test_a_stray_script_is_no_fix(attempt):
    steps = [bash("echo > repro.py"), "DONE", *["Now I will edit."] * 4, FIX]
    assert "calc.py" in attempt(*steps, source_only=True).changed


def test_the_model_may_vouch_for_new_files(attempt):
    result = attempt(bash("echo > feature.py"), "DONE", "DONE", source_only=True)
    assert (result.status, result.changed) == ("success", ["feature.py"])


def test_a_model_that_never_acts_fails(attempt):
    result = attempt(source_only=True)
    assert (result.status, result.ok, result.changed) == ("failed", False, [])


def test_an_unforeseen_error_is_reported_with_its_type(client, attempt):
    def break_down(kind, data):
        if kind == "text":
            raise RuntimeError("unforeseen")

    client.on_event = break_down
    result = attempt(FIX)
    assert (result.status, result.ok) == ("failed", True)
    assert "RuntimeError" in result.answer and "unforeseen" in result.answer


def test_a_failing_check_goes_back_until_it_passes(server, attempt):
    result = attempt(FIX, "DONE", bash("touch flag"), check="echo why; test -e flag")
    assert (result.status, result.ok) == ("success", True) and "why\n" in server.told(2)


def test_an_announcement_after_a_failed_check_costs_no_attempt(attempt):
    steps = [FIX, "DONE", "Let me look.", bash("touch flag")]
    assert attempt(*steps, check="test -e flag", max_attempts=2).status == "success"


@pytest.mark.parametrize(("ending", "status"), [([], "max_attempts"), ([STOP], "interrupted")])
def test_with_a_check_only_a_pass_is_ok(attempt, ending, status):
    result = attempt(FIX, *ending, check="false")
    assert (result.status, result.ok, result.changed) == (status, False, ["calc.py"])


def test_the_model_is_urged_to_edit_from_its_twelfth_turn_until_it_has(server, attempt):
    attempt(*(bash(f"echo > repro{n}.py") for n in range(13)), FIX, source_only=True)
    assert [n for n in range(1, 15) if "edit now" in server.told(n)] == [12, 13]


def test_the_clock_urges_an_edit_and_then_working_code(server, attempt, monkeypatch):
    clock, skipped = time.monotonic, []
    monkeypatch.setattr(time, "monotonic", lambda: clock() + sum(skipped))

    def slowly(request):
        skipped.append(12)
        return bash(f"echo {len(skipped)}")

    attempt(*[slowly] * 7, time_limit=100, client=Client.from_env())
    assert ["edit now" in server.told(n) for n in (1, 3)] == [False, True]
    assert ["leave the code working" in server.told(n) for n in (4, 7)] == [False, True]


def test_a_long_timeout_cannot_spend_all_the_time(server, attempt):
    result = attempt(bash("sleep 99", timeout=120_000), FIX, time_limit=8)
    assert result.status == "success" and "timed out" in server.told(1)


def test_a_timeout_of_zero_means_the_default(server, attempt):
    attempt(bash("sleep 1.5; echo finished", timeout=0))
    assert server.told(1).startswith("finished")


def test_a_client_that_has_worked_before_starts_afresh(server, attempt):
    attempt(*(bash(f"echo {n}") for n in range(13)))
    attempt(bash("ls"))
    assert "edit now" not in server.told(-1) + server.told(-2)


def test_a_server_that_refuses_us_is_no_success_even_with_a_patch(attempt):
    result = attempt(FIX, then=itertools.repeat(Raw(413)))
    assert (result.status, result.ok, result.changed) == ("failed", False, ["calc.py"])
