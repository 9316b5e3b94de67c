"""What a run hands in."""

import os
import shutil
import subprocess
import sys

import pytest
from scripted import bash
from support import BUGGY, FIX, FIXED, STOP, write_files

BREAK = bash("echo 'def broken(' >> calc.py")
REVERT = bash("git show HEAD:./calc.py > calc.py")
LITTER = bash(r"mkdir -p a/tests; echo > a/tests/t.py; printf '\0' > out.png; echo > a/latest.py")


def test_a_syntax_error_reaches_the_model_at_once_and_costs_an_attempt(server, attempt):
    result = attempt(bash("echo 'def f(' > \"it's new.py\""), max_attempts=2)
    assert (result.status, result.ok, len(server.requests)) == ("max_attempts", True, 3)
    assert all("SyntaxError" in server.told(n) and "it's new.py" in server.told(n) for n in (1, 2))


def test_syntax_is_judged_by_the_projects_python(server, repo, attempt):
    repo.commit({".venv/bin/python": '#!/bin/sh\ngrep -q + || exit 0; echo "too new" >&2; exit 1'})
    attempt(FIX)
    assert "too new" in server.told(1)


@pytest.mark.parametrize("is_committed", [True, False])
def test_a_file_that_never_compiled_is_not_blamed(repo, attempt, is_committed):
    repo.commit({"template.py": ""})
    (repo.commit if is_committed else repo.write)({"template.py": "def {{ name }}():\n"})
    assert attempt(bash("echo '    pass' >> template.py")).status == "success"


@pytest.mark.parametrize(
    "damage",
    [
        [BREAK],
        [bash("touch old.py; git show HEAD:./calc.py > calc.py")],
        [bash("git stash")],
        [bash("echo 'print(1)' > repro.py"), bash("git checkout .")],
        [bash("rm new.py; echo '(' >> other.py")],
        [bash("echo '(' >> new.py")],
        [bash("echo '(' > newer.py")],
    ],
)
def test_a_run_that_is_cut_short_goes_back_to_the_last_sound_patch(repo, notices, attempt, damage):
    repo.commit({"old.py": "", "other.py": ""})
    result = attempt(FIX, bash("echo 'X = 1' > new.py; rm old.py"), *damage, STOP)
    assert (result.status, result.ok) == ("interrupted", True)
    assert set(result.changed) - {"repro.py"} == {"calc.py", "new.py", "old.py"}
    assert (repo.read("calc.py"), repo.read("new.py"), repo.read("other.py")) == (
        FIXED,
        "X = 1\n",
        "",
    )
    assert not (repo.path / "old.py").exists() and any("Put back" in text for text in notices)


def test_a_broken_scratch_file_does_not_cost_the_only_fix(repo, attempt):
    attempt(bash("echo > repro.py"), bash("echo '(' > bad_input.py"), FIX, STOP)
    assert repo.read("calc.py") == FIXED


def test_a_file_too_large_to_watch_does_not_replace_the_sound_patch(repo, attempt):
    repo.write({"data.txt": "x" * 3_000_000})
    attempt(FIX, bash("echo >> data.txt"), REVERT, STOP)
    assert repo.read("calc.py") == FIXED


def test_a_signal_during_the_checkpoint_does_not_make_a_broken_patch_sound(repo, attempt):
    interrupt_once = f"grep -q broken calc.py && mkdir .venv/once && kill {os.getpid()} && sleep 9"
    python = f'#!/bin/sh\n{interrupt_once}\nexec {sys.executable} "$@"'
    repo.commit({".venv/bin/python": python})
    assert attempt(FIX, BREAK).status == "interrupted" and repo.read("calc.py") == FIXED


def test_a_finished_run_never_goes_back(repo, attempt):
    assert attempt(FIX, REVERT).changed == [] and repo.read("calc.py") == BUGGY


def test_a_deletion_is_a_patch(attempt):
    assert attempt(bash("rm calc.py"), source_only=True).changed == ["calc.py"]


def test_earlier_changes_are_not_this_runs_work(repo, attempt):
    repo.commit({"other.py": "a = 1\n", ".gitignore": "*.bin\n"})
    repo.write({"other.py": "broken(", "tests/mine.py": "", "calc.py": "mine", "mine.bin": "\0"})
    os.utime(repo.path / "mine.bin", (1, 1))
    result = attempt(FIX, bash("rm .gitignore"), source_only=True)
    assert result.status == "success" and "other.py" not in result.changed
    assert "calc.py" in result.changed and "tests/mine.py" not in result.changed
    assert (repo.path / "tests/mine.py").exists() and (repo.path / "mine.bin").exists()


def test_an_edit_to_an_untracked_file_is_a_patch(repo, attempt):
    repo.write({"draft.py": ""})
    assert attempt(bash("echo 'X = 1' > draft.py"), source_only=True).changed == ["draft.py"]


@pytest.mark.parametrize("more", ["", "; echo -n '# mine' > tests/test_mine.py"])
def test_a_users_file_is_no_litter_after_a_rename(repo, attempt, more):
    repo.write({"tests/mine.py": "# mine"})
    os.utime(repo.path / "tests/mine.py", (1, 1))
    attempt(FIX, bash(f"mv tests/mine.py tests/test_mine.py{more}"), source_only=True)
    assert repo.read("tests/test_mine.py") == "# mine"


def test_an_edit_that_git_is_told_to_overlook_survives_an_undo(repo, attempt):
    repo.commit({"conf.py": "A = 1\n"})
    repo.git("update-index", "--assume-unchanged", "conf.py")
    repo.write({"conf.py": "A = 'mine'\n"})
    attempt(bash("git checkout -- ."))
    assert repo.read("conf.py") == "A = 'mine'\n"


@pytest.mark.parametrize("ending", [[], [STOP]])
def test_source_only_removes_litter_on_every_way_out(repo, notices, attempt, ending):
    repo.commit({"sample.db": "\0old"})
    more = bash(r"printf '\0new' > sample.db; mkdir demo; git init -q $PWD/demo; touch demo/f")
    result = attempt(
        LITTER, more, FIX, bash("python -m py_compile calc.py"), *ending, source_only=True
    )
    assert result.changed == ["a/latest.py", "calc.py"] and result.ok
    assert repo.git("status", "--short", "-uall") == " M calc.py\n?? a/latest.py\n"
    assert "Removed from the patch: a/tests/t.py, demo/, out.png, sample.db" in notices


def test_a_new_module_in_a_shipped_package_named_test_stays(repo, attempt):
    repo.commit({"pkg/__init__.py": "", "pkg/test/__init__.py": ""})
    files = "pkg/test/utils.py pkg/test/test_utils.py testing/utils.py src/test/CalcTest.java"
    new = bash(f"mkdir -p testing src/test; touch {files}")
    assert attempt(new, FIX, source_only=True).changed == ["calc.py", "pkg/test/utils.py"]


def test_nothing_is_removed_without_the_flag(attempt):
    assert len(attempt(LITTER).changed) == 3


def test_the_patch_is_never_cleaned_to_nothing(attempt):
    result = attempt(bash("mkdir tests; echo > tests/t.py"), source_only=True)
    assert result.changed == ["tests/t.py"] and result.ok


def test_a_subfolder_of_a_repository_is_a_workspace(repo, attempt):
    repo.commit({"testing/pkg/calc.py": ""})
    steps = [FIX, bash("echo > new.py"), BREAK, STOP]
    result = attempt(*steps, workspace=repo.path / "testing/pkg", source_only=True)
    assert result.changed == ["calc.py", "new.py"] and repo.read("testing/pkg/calc.py") == FIXED


@pytest.mark.parametrize(
    "making",
    [
        "git worktree add -q ../$0",
        "git clone -q --depth 1 file://$PWD ../$0",
        "git clone -q . ../$0 && git -C ../$0 update-index --split-index",
        "git init -q ../$0 && cp calc.py ../$0 && git -C ../$0 add calc.py",
    ],
    ids=["worktree", "shallow", "split index", "no commit"],
)
def test_other_kinds_of_repository_work(server, repo, tmp_path, attempt, making):
    repo.commit({"more.py": ""})
    subprocess.run(["bash", "-c", making, "name"], cwd=repo.path, check=True)
    workspace = tmp_path / "name"
    result = attempt(FIX, bash("git log && git stash && cat calc.py"), workspace=workspace)
    assert result.changed == ["calc.py"] and BUGGY in server.told(2)


def test_a_workspace_may_have_any_name(repo, tmp_path, attempt):
    workspace = repo.path.rename(tmp_path / 'it\'s "my" $(café) \\ folder')
    assert attempt(FIX, bash("git stash"), workspace=workspace).changed == ["calc.py"]


@pytest.mark.parametrize("folder", ["plain", "repo/ignored"])
def test_outside_git_changes_are_said_to_be_untracked(repo, tmp_path, notices, attempt, folder):
    repo.commit({".gitignore": "ignored/\n"})
    write_files(tmp_path / folder, {"calc.py": ""})
    result = attempt(FIX, workspace=tmp_path / folder, source_only=True)
    assert (result.status, result.ok) == ("success", True) and "not tracked" in notices[-1]
    assert (tmp_path / folder / "calc.py").read_text() == FIXED


def test_a_machine_without_git_is_like_a_folder_outside_it(repo, tmp_path, attempt, monkeypatch):
    (tmp_path / "bin").mkdir()
    for program in ("bash", "env", "rm"):
        (tmp_path / "bin" / program).symlink_to(shutil.which(program))
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    assert attempt(FIX, source_only=True).ok and repo.read("calc.py") == FIXED


@pytest.mark.skipif(os.getuid() != 0, reason="only root can give a folder away")
def test_a_repository_that_belongs_to_another_user_works(server, repo, attempt):
    subprocess.run(["chown", "-R", "12345", repo.path], check=True)
    result = attempt(FIX, bash("git stash && cat calc.py"))
    assert result.changed == ["calc.py"] and BUGGY in server.told(2)
