import itertools
import os
import signal
import time

import pytest
from scripted import Raw, Say, bash
from support import FIX, FIXED, write_files

from agent import solve


@pytest.fixture
def attempt(server, repo):
    def attempt(*steps, then=(), **options):
        server.play(*steps, then=then)
        return solve("add() subtracts {braces}", **{"workspace": repo.path} | options)

    return attempt


def test_a_fix_is_reviewed_once_with_its_diff(server, attempt):
    handler = signal.getsignal(signal.SIGINT)
    result = attempt(FIX, "Fixed.", "All is well.")
    assert (result.status, result.answer, result.changed) == (
        "success",
        "All is well.",
        ["calc.py"],
    )
    assert "+    return a + b" in server.told(2) and len(server.requests) == 3
    assert signal.getsignal(signal.SIGINT) is handler
    assert signal.getitimer(signal.ITIMER_REAL) == (0, 0)


def test_the_first_message_has_the_facts_and_stays_small(server, repo, attempt):
    repo.commit({"tests/test_calc.py": ""})
    attempt(FIX, source_only=True, check="true")
    for fact in ("{braces}", str(repo.path), "Python 3.", "600 s", "4096", "Add no tests", "true"):
        assert fact in server.told(0)
    assert [tool["function"]["name"] for tool in server.requests[0]["tools"]] == [
        "bash",
        "str_replace_editor",
    ]


@pytest.mark.parametrize(
    ("files", "has_pytest", "runner"),
    [
        (["tests/runtests.py", "tests/test_sqlite.py"], True, "--settings=test_sqlite"),
        (["bin/test"], True, "bin/test"),
        (["sympy/testing/runtests.py"], False, "sympy.test("),
        (["tests/test_a.py"], True, "-m pytest -q"),
        (["tests/test_a.py"], False, "-m unittest"),
        (["README"], True, None),
    ],
)
def test_only_a_runner_that_is_there_is_named(server, repo, attempt, files, has_pytest, runner):
    python = (
        f'#!/bin/sh\ncase "$*" in -V) echo Python 3.6.1;; *pytest*) exit {1 - has_pytest};; esac'
    )
    repo.commit(dict.fromkeys(files, "") | {".venv/bin/python": python})
    attempt(FIX)
    assert "Python 3.6.1" in server.told(0)
    assert runner in server.told(0) if runner else "Run tests" not in server.told(0)


def test_an_empty_patch_goes_back_at_no_cost(server, attempt):
    caches = bash("mkdir __pycache__ && touch __pycache__/calc.pyc")
    result = attempt(caches, *["I will fix it."] * 6, FIX, max_attempts=1)
    assert (result.status, result.changed) == ("success", ["calc.py"])
    assert "No source file has changed" in server.told(2)


def test_a_stray_script_is_no_fix(server, attempt):
    steps = [bash("echo > repro.py"), *["Now I will edit."] * 4, FIX]
    assert "calc.py" in attempt(*steps, source_only=True).changed
    assert "only added files" in server.told(5)


def test_the_model_may_vouch_for_new_files(attempt):
    result = attempt(bash("echo > feature.py"), "Done.", "NEW FILES ONLY", source_only=True)
    assert (result.status, result.changed) == ("success", ["feature.py"])


def test_a_deletion_is_a_patch(attempt):
    assert attempt(bash("rm calc.py")).changed == ["calc.py"]


def test_a_users_file_is_no_litter_after_a_rename(repo, attempt):
    repo.write({"tests/mine.py": "# mine"})
    attempt(FIX, bash("mv tests/mine.py tests/test_mine.py"), source_only=True)
    assert repo.read("tests/test_mine.py") == "# mine"


def test_an_unforeseen_error_still_leaves_a_result(client, attempt):
    def break_down(kind, data):
        if kind == "text":
            raise RuntimeError("unforeseen")

    client.on_event = break_down
    result = attempt(FIX, client=client)
    assert (result.status, result.answer, result.ok) == ("failed", "unforeseen", True)


def test_a_model_that_never_acts_fails(attempt):
    result = attempt()
    assert (result.status, result.ok, result.changed) == ("failed", False, [])


def test_a_syntax_error_goes_back_and_costs_an_attempt(server, attempt):
    result = attempt(bash("echo 'def f(' > \"it's new.py\""), max_attempts=2)
    assert (result.status, result.ok, len(server.requests)) == ("max_attempts", True, 3)
    assert "SyntaxError" in server.told(2) and "it's new.py" in server.told(2)


def test_syntax_is_judged_by_the_projects_python(server, repo, attempt):
    python = '#!/bin/sh\n[ "$1" = -V ] && echo Python 3.6.1 || { echo "too new for me"; exit 1; }'
    repo.commit({".venv/bin/python": python})
    attempt(FIX)
    assert "too new for me" in server.told(2)


def test_a_failing_check_goes_back_until_it_passes(server, attempt):
    result = attempt(FIX, "Done.", bash("touch flag"), check="echo why; test -e flag")
    assert (result.status, result.ok) == ("success", True) and "why\n" in server.told(2)


def test_a_check_that_still_fails_is_no_success(attempt):
    result = attempt(FIX, check="false")
    assert (result.status, result.ok, result.changed) == ("max_attempts", False, ["calc.py"])


def test_earlier_changes_are_not_this_runs_work(repo, attempt):
    repo.commit({"other.py": "a = 1\n", ".gitignore": "*.bin\n"})
    repo.write({"other.py": "broken(", "tests/mine.py": "", "calc.py": "mine", "mine.bin": "\0"})
    time.sleep(0.05)
    result = attempt("Done.", FIX, bash("rm .gitignore"), source_only=True)
    assert result.status == "success" and "other.py" not in result.changed
    assert "calc.py" in result.changed and "tests/mine.py" not in result.changed
    assert (repo.path / "tests/mine.py").exists() and (repo.path / "mine.bin").exists()


LITTER = bash(r"mkdir -p a/tests; echo > a/tests/t.py; printf '\0' > out.png; echo > a/latest.py")


@pytest.mark.parametrize("ending", [[], [Say(hang=b"")], [bash("kill -TERM $PPID; sleep 9")]])
def test_source_only_removes_litter_on_every_way_out(client, notices, attempt, ending):
    result = attempt(LITTER, FIX, *ending * 9, source_only=True, client=client, time_limit=3)
    assert result.changed == ["a/latest.py", "calc.py"] and result.ok
    assert notices[-1] == "Removed from the patch: a/tests/t.py, out.png"


def test_nothing_is_removed_without_the_flag(attempt):
    assert len(attempt(LITTER).changed) == 3


def test_the_patch_is_never_cleaned_to_nothing(attempt):
    result = attempt(bash("mkdir tests; echo > tests/t.py"), source_only=True)
    assert result.changed == ["tests/t.py"] and result.ok


def test_a_subfolder_of_a_repository_is_a_workspace(repo, attempt):
    repo.commit({"testing/pkg/calc.py": ""})
    result = attempt(
        FIX, bash("echo > new.py"), workspace=repo.path / "testing/pkg", source_only=True
    )
    assert result.changed == ["calc.py", "new.py"]


@pytest.mark.parametrize("folder", ["plain", "repo/ignored"])
def test_a_folder_outside_git_works_without_the_patch_checks(
    server, repo, tmp_path, attempt, folder
):
    repo.commit({".gitignore": "ignored/\n"})
    write_files(tmp_path / folder, {"calc.py": ""})
    result = attempt(FIX, workspace=tmp_path / folder, source_only=True)
    assert (result.status, result.ok, len(server.requests)) == ("success", True, 2)
    assert (tmp_path / folder / "calc.py").read_text() == FIXED


@pytest.mark.skipif(os.getuid() != 0, reason="only root can give a folder away")
def test_a_repository_that_belongs_to_another_user_is_read(repo, attempt):
    for path in (repo.path, repo.path / ".git"):
        os.chown(path, 12345, 12345)
    assert attempt(FIX).changed == ["calc.py"]


def test_the_model_is_told_the_time_and_urged_on(server, attempt):
    result = attempt(then=(bash(f"sleep .05; echo {n}") for n in itertools.count()), time_limit=8)
    assert (result.status, result.ok) == ("timeout", False)
    assert server.told(1).endswith(" s left]") and "Finish now" in server.told(-1)
    first_urged = next(n for n in range(len(server.requests)) if "edit now" in server.told(n))
    assert 4 < server.times[first_urged] - server.times[0] < 6


def test_a_late_answer_is_not_reviewed(server, attempt):
    def slowly(request):
        time.sleep(0.7)
        return bash(f"echo {len(request['messages'])}")

    result = attempt(FIX, *[slowly] * 6, time_limit=8)
    assert result.status == "success" and len(server.requests) == 8
    assert "edit now" not in server.told(-1)


def test_a_long_timeout_cannot_spend_all_the_time(server, attempt):
    result = attempt(bash("sleep 99", timeout=120_000), FIX, time_limit=4)
    assert result.status == "success" and "timed out" in server.told(1)


def test_a_server_that_refuses_us_is_no_success_even_with_a_patch(attempt):
    result = attempt(FIX, then=itertools.repeat(Raw(413)))
    assert (result.status, result.ok, result.changed) == ("failed", False, ["calc.py"])
