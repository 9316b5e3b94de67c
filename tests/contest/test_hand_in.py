"""What a contest run leaves for the grader."""

import os
import sys

import pytest
from scripted import bash
from support import BREAK, BUGGY, FIX, FIXED, LITTER, REVERT, STOP


@pytest.mark.parametrize(
    "damage",
    [
        [BREAK],
        [bash("touch old.py; git show HEAD:./calc.py > calc.py")],
        [bash("git stash")],
        [bash("echo 'print(1)' > repro.py"), bash("git checkout .")],
        [bash("echo '(' >> other.py")],
    ],
)
def test_a_run_that_is_cut_short_goes_back_to_the_last_fix_that_compiles(
    repo, notices, attempt, damage
):
    repo.commit({"old.py": "", "other.py": ""})
    result = attempt(FIX, bash("echo 'X = 1' > new.py; rm old.py"), *damage, STOP)
    assert (result.status, result.ok) == ("interrupted", True)
    assert set(result.changed) - {"repro.py"} == {"calc.py", "new.py", "old.py"}
    assert (repo.read("calc.py"), repo.read("new.py"), repo.read("other.py")) == (
        FIXED,
        "X = 1\n",
        "",
    )
    assert not (repo.path / "old.py").exists() and len(notices) > 2


def test_a_broken_scratch_file_does_not_cost_the_only_fix(repo, attempt):
    attempt(bash("echo > repro.py"), bash("echo '(' > bad_input.py"), FIX, STOP)
    assert repo.read("calc.py") == FIXED


def test_a_file_too_large_to_watch_does_not_replace_the_fix(repo, attempt):
    repo.write({"data.txt": "x" * 3_000_000})
    attempt(FIX, bash("echo >> data.txt"), REVERT, STOP)
    assert repo.read("calc.py") == FIXED


def test_a_signal_during_the_checkpoint_does_not_let_a_broken_patch_count(repo, attempt):
    interrupt_once = f"grep -q broken calc.py && mkdir .venv/once && kill {os.getpid()} && sleep 9"
    python = f'#!/bin/sh\n{interrupt_once}\nexec {sys.executable} "$@"'
    repo.commit({".venv/bin/python": python})
    assert attempt(FIX, BREAK).status == "interrupted" and repo.read("calc.py") == FIXED


def test_a_finished_run_never_goes_back(repo, attempt):
    repo.commit({"other.py": ""})
    assert attempt(FIX, REVERT, bash("echo > other.py")).changed == ["other.py"]
    assert repo.read("calc.py") == BUGGY


@pytest.mark.parametrize("ending", [[], [STOP]])
def test_source_only_removes_litter_on_every_way_out(repo, notices, attempt, ending):
    repo.commit({"sample.db": "\0old"})
    more = bash(r"printf '\0new' > sample.db; mkdir demo; git init -q $PWD/demo; touch demo/f")
    result = attempt(LITTER, more, FIX, bash("python -m py_compile calc.py"), *ending)
    assert result.changed == ["a/latest.py", "calc.py"] and result.ok
    assert repo.git("status", "--short", "-uall") == " M calc.py\n?? a/latest.py\n"
    for name in ("a/tests/t.py", "demo/", "out.png", "sample.db", "__pycache__"):
        assert name in "".join(notices)


def test_a_new_module_in_a_shipped_package_named_test_stays(repo, attempt):
    repo.commit({"pkg/__init__.py": "", "pkg/test/__init__.py": ""})
    files = "pkg/test/utils.py pkg/test/test_utils.py testing/utils.py src/test/CalcTest.java"
    new = bash(f"mkdir -p testing src/test; touch {files}")
    assert attempt(new, FIX).changed == ["calc.py", "pkg/test/utils.py"]


def test_the_patch_is_never_cleaned_to_nothing(attempt):
    result = attempt(bash("mkdir tests; echo > tests/t.py"))
    assert result.changed == ["tests/t.py"] and result.ok


def test_a_large_new_file_is_litter_and_an_old_one_is_not(repo, attempt):
    repo.write({"old.txt": "x" * 3_000_000})
    assert attempt(FIX, bash("cp old.txt new.txt")).changed == ["calc.py"]
    assert repo.git("status", "--short") == " M calc.py\n?? old.txt\n"


def test_no_file_is_changed_once_git_has_failed(repo, tmp_path, notices, attempt):
    damage = bash(f"rm {tmp_path}/tmp/.agent-*/store/first-index; echo '# later' > calc.py")
    attempt(FIX, LITTER, REVERT, damage, STOP)
    assert repo.read("calc.py") == "# later\n" and (repo.path / "out.png").exists()
    assert any("git" in notice.lower() for notice in notices)


def test_nothing_is_left_outside_the_workspace(tmp_path, attempt):
    assert attempt(FIX).undo == "" and not any((tmp_path / "tmp").iterdir())


def test_old_tests_go_back_and_need_not_compile(server, repo, attempt):
    repo.commit({"tests/__init__.py": ""})
    tests = bash("echo '(' > tests/helper.py; echo 'import helper (' > tests/__init__.py")
    result = attempt(FIX, tests)
    assert (result.status, result.changed, len(server.requests)) == ("success", ["calc.py"], 3)
    assert repo.git("status", "--short") == " M calc.py\n"


def test_new_source_is_not_deleted_because_git_failed_to_take_another_file(repo, attempt):
    repo.commit({".gitattributes": "*.ps1 working-tree-encoding=UTF-16\n"})
    attempt(FIX, bash("echo 'X = 1' > helper.py; echo no-utf-16 > build.ps1"))
    assert (repo.read("calc.py"), repo.read("helper.py")) == (FIXED, "X = 1\n")


def test_a_fix_counts_even_if_git_cannot_take_a_file_of_the_same_command(repo, attempt):
    repo.commit({".gitattributes": "*.ps1 working-tree-encoding=UTF-16\n"})
    result = attempt(bash("sed -i s/-/+/ calc.py; echo no-utf-16 > build.ps1"))
    assert (result.ok, result.changed) == (True, ["build.ps1", "calc.py"])


@pytest.mark.parametrize(("first", "left"), [([FIX], FIXED), ([], BUGGY)])
def test_a_broken_file_does_not_cost_a_later_fix_in_another(repo, attempt, first, left):
    repo.commit({"total.py": "x = 1\n"})
    assert attempt(*first, BREAK, bash("echo 'x = 2' > total.py"), STOP).ok
    assert (repo.read("calc.py"), repo.read("total.py")) == (left, "x = 2\n")


def test_an_undone_fix_comes_back_beside_a_broken_file(repo, attempt):
    repo.commit({"total.py": ""})
    assert attempt(FIX, REVERT, bash("echo '(' > total.py"), STOP).changed == ["calc.py"]


def test_an_ignored_file_that_a_command_rebuilds_is_left_alone(repo, attempt):
    repo.commit({".gitignore": "*.so\n", "ext.so": "old"})
    assert attempt(FIX, bash("echo new > ext.so")).changed == ["calc.py"]
    assert repo.read("ext.so") == "new\n"
