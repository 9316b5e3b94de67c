import itertools
import json
import re
import signal
import time
from contextlib import suppress

import pytest
from scripted import KEY, Raw, Say, bash, edit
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
    for fact in ("{braces}", "4096", "16000", "sibling", "encode the bug", "make test", "DONE"):
        assert fact in server.told(0)
    assert re.search(r"\b\d+ s\b", server.told(0))
    tools = {tool["function"]["name"]: tool["function"] for tool in request["tools"]}
    assert list(tools) == ["bash", "edit", "write"] and "60" in tools["bash"]["description"]
    assert len(json.dumps(request)) < 2100 + len(
        "add() subtracts {braces} This must pass: make test"
    )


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
    attempt(FIX)
    repo.commit({file: "", "a.py": "", "b.py": "", "c.py": ""})
    attempt(task="a.py, b.py, c.py and calc.py are wrong")
    assert runner not in server.told(0) and runner in server.told(2)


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


def test_the_check_that_ended_a_run_is_named(attempt):
    assert "test -e flag" in attempt(FIX, check="test -e flag").answer


def test_a_long_timeout_cannot_spend_all_the_time(server, attempt):
    result = attempt(bash("sleep 99", timeout=120_000), FIX, time_limit=8)
    assert result.status == "success" and "timed out" in server.told(1)


def together(*steps):
    return Say(calls=[call for step in steps for call in step.calls])


@pytest.mark.parametrize("source_only", [True, False])
def test_syntax_is_judged_once_after_a_replys_last_call(server, attempt, source_only):
    halves = together(edit("return a", "return (a"), edit("- b", "+ b)"))
    lasting = together(edit("b)\n", "b\n"), bash("ls"), bash("pwd"))
    attempt(halves, lasting, source_only=source_only)
    assert [server.told(n).count("SyntaxError") for n in (1, 2)] == [0, 1]
    assert "SyntaxError" in server.requests[2]["messages"][-1]["content"]
    assert "in order" in server.told(0)


HANG, SLOW = bash("sleep 99", timeout=1), bash("sleep 2; echo finished")


@pytest.mark.parametrize("source_only", [True, False])
@pytest.mark.parametrize(
    ("steps", "finishes"),
    [
        ([together(HANG, bash("ls"), SLOW)], False),
        ([together(bash("echo >> calc.py; sleep 99", timeout=1), SLOW)], False),
        ([together(HANG, FIX, SLOW)], True),
        ([HANG, SLOW], True),
    ],
)
def test_after_a_time_out_a_replys_commands_get_little_time_until_a_file_changes(
    server, attempt, monkeypatch, steps, finishes, source_only
):
    monkeypatch.setattr("agent.SHORT_TIMEOUT", 1)
    attempt(*steps, STOP, source_only=source_only)
    assert ("finished" in server.told(len(steps))) == finishes


def test_the_user_hears_that_the_check_runs_and_how_it_ends(notices, attempt):
    attempt(FIX, "DONE", bash("touch flag"), check="test -e flag")
    failed, passed = (notices[n + 1] for n, line in enumerate(notices) if "test -e flag" in line)
    assert failed != passed and "check" in failed and "check" in passed


def test_a_timeout_of_zero_means_the_default(server, attempt):
    attempt(bash("sleep 1.5; echo finished", timeout=0))
    assert server.told(1).startswith("finished")


def test_a_server_that_refuses_us_is_no_success_even_with_a_patch(attempt):
    result = attempt(FIX, then=itertools.repeat(Raw(413)))
    assert (result.status, result.ok, result.changed) == ("failed", False, ["calc.py"])


def test_an_answer_with_no_change_goes_back_once(server, attempt):
    result = attempt("I fixed it.\nDONE", FIX, "Now I have.\nDONE")
    assert (result.answer, result.changed) == ("Now I have.", ["calc.py"])
    result = attempt("It adds.\nDONE", "DONE")
    assert (result.status, result.answer, len(server.requests)) == ("success", "It adds.", 5)


@pytest.mark.parametrize("second", ["DONE", "It subtracts.\nDONE", "No change is needed.\nDONE"])
def test_the_answer_to_a_question_survives_being_sent_back(attempt, second):
    assert attempt("It subtracts.\nDONE", second).answer.count("It subtracts.") == 1


def test_the_everyday_model_is_never_urged_to_edit_but_is_told_to_finish(server, attempt, after):
    attempt(*(bash(f"echo {n}") for n in range(14)), after(460, bash("echo late")))
    assert "question" in server.told(0) and "late" in server.told(15)
    assert not any("edit" in server.told(n) for n in range(1, 16))
    assert ["finish" in server.told(n) for n in (14, 15)] == [False, True]


def test_the_deadline_holds_even_if_its_first_alarm_is_swallowed(client, attempt):
    def swallow_an_alarm(kind, data):
        if kind == "text":
            with suppress(BaseException):
                time.sleep(30)
            time.sleep(30)

    client.on_event = swallow_an_alarm
    assert attempt("DONE", time_limit=3, check="false", max_attempts=1).status == "timeout"


def test_under_nohup_a_hang_up_does_not_end_the_run(attempt):
    old_handler = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        assert attempt(bash("kill -HUP $PPID"), FIX).status == "success"
    finally:
        signal.signal(signal.SIGHUP, old_handler)


def test_a_run_that_times_out_names_what_the_server_last_said(attempt):
    result = attempt(FIX, then=itertools.repeat(Raw(402, "Insufficient Balance")), time_limit=4)
    assert result.status == "timeout" and "Insufficient Balance" in result.answer


@pytest.mark.parametrize("name", ["PYTHONPATH", "VIRTUAL_ENV"])
@pytest.mark.parametrize("source_only", [True, False])
def test_commands_get_the_users_python_settings_outside_the_contest(
    attempt, monkeypatch, name, source_only
):
    monkeypatch.setenv(name, "mine")
    result = attempt(FIX, check=f'test "${name}" = mine', source_only=source_only)
    assert result.ok != source_only


def test_a_changed_prompt_may_hold_braces(server, attempt, monkeypatch):
    monkeypatch.setattr("agent.TASK_PROMPT", 'Answer as {"issue": {issue}}.')
    assert attempt(FIX).ok and 'Answer as {"issue": {issue}}.' in server.told(0)


@pytest.mark.parametrize("is_exported", [True, False])
def test_commands_get_the_key_under_no_name(repo, attempt, monkeypatch, is_exported):
    monkeypatch.setenv("DEEPSEEK_API_KEY", KEY)
    monkeypatch.setenv("HEADER", f"Bearer {KEY}")
    if not is_exported:  # The client has it all the same.
        monkeypatch.delenv("OPENAI_API_KEY")
    attempt(bash("env > env.txt"))
    assert KEY not in repo.read("env.txt") and "HEADER=Bearer" in repo.read("env.txt")


def test_a_key_that_is_only_a_word_costs_no_variable(client, attempt, monkeypatch):
    client.api_key = "ollama"
    for name in ("OPENAI_API_KEY", "OWNER"):
        monkeypatch.setenv(name, "ollama")
    assert attempt(FIX, check='test "$OWNER" = ollama').ok


def test_the_user_is_told_which_model_is_being_waited_for(notices, attempt):
    told_before = []
    attempt(lambda request: told_before.extend(notices) or FIX)
    assert "scripted" in told_before[-1]


@pytest.mark.parametrize(
    ("url", "is_local"), [("http://localhost:1", True), ("http://a.test", False)]
)
def test_only_a_server_on_this_machine_is_said_to_be_on_a_cpu(server, attempt, url, is_local):
    events = []
    client = Client(url, "scripted", KEY, on_event=lambda kind, data: events.append(data))
    client.http = Client(server.url, "scripted").http
    assert attempt(FIX, client=client).ok and ("CPU" in str(events)) == is_local
