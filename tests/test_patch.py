"""What counts as a change, and which errors are the model's."""

import os
import shutil
import subprocess
import sys

import pytest
from scripted import bash, edit, write
from support import BREAK, BUGGY, FIX, FIXED, LITTER, STOP, write_files


def test_a_syntax_error_reaches_the_model_at_once_and_costs_an_attempt(server, attempt):
    result = attempt(bash("echo 'def f(' > \"it's new.py\""), max_attempts=2)
    assert (result.status, result.ok, len(server.requests)) == ("max_attempts", False, 3)
    assert all("SyntaxError" in server.told(n) and "it's new.py" in server.told(n) for n in (1, 2))
    assert "it's new.py" in result.answer


def test_syntax_is_judged_by_the_projects_python(server, repo, attempt):
    repo.commit({".venv/bin/python": '#!/bin/sh\ngrep -q + || exit 0; echo "too new" >&2; exit 1'})
    attempt(FIX)
    assert "too new" in server.told(1)


BROKEN_PYTHON = "#!/bin/sh\necho 'no version is chosen' >&2; exit 127"
OLD_PYTHON = f"""#!/bin/sh
text=$(cat); case $text in *+*) echo 'too new' >&2; exit 1;; esac
echo "$text" | {sys.executable} "$@" """


@pytest.mark.parametrize(
    ("place", "python"),
    [("bin", BROKEN_PYTHON), ("bin", OLD_PYTHON), ("repo/.venv/bin", BROKEN_PYTHON)],
    ids=["broken", "old", "broken venv"],
)
@pytest.mark.parametrize(("step", "is_ok"), [(FIX, True), (BREAK, False)])
def test_a_stray_python_misjudges_nothing(
    repo, tmp_path, attempt, monkeypatch, place, python, step, is_ok
):
    write_files(tmp_path / place, {"python": python})
    monkeypatch.setenv("PATH", str(tmp_path / place), prepend=":")
    assert attempt(step, write("new.py", "x = 1\n")).ok == is_ok


def test_of_two_pythons_that_object_the_one_that_reads_further_is_shown(
    server, tmp_path, attempt, monkeypatch
):
    newer = "#!/bin/sh\ngrep -q . || exit 0; echo 'line 3: the real error' >&2; exit 1"
    write_files(tmp_path / "bin", {"python": newer})
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=":")
    attempt(write("new.py", "syntax of the future\n\n(\n"), STOP)
    assert "the real error" in server.told(1)


def test_in_the_contest_the_python_on_the_path_is_the_projects(tmp_path, attempt, monkeypatch):
    write_files(tmp_path / "bin", {"python": OLD_PYTHON})
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=":")
    assert not attempt(FIX, source_only=True).ok


@pytest.mark.parametrize("source_only", [True, False])
@pytest.mark.parametrize(
    ("command", "is_ok"),
    [
        ("mv pkg src", True),
        ("mv pkg/app.py pkg/other.py", True),
        ("mv pkg src; echo >> src/app.py", True),
        ("mv pkg src; echo '(' >> src/sound.py", False),
    ],
)
def test_a_moved_files_error_is_old(repo, attempt, command, is_ok, source_only):
    repo.commit({"pkg/app.py": "class {{ name }}:\n", "pkg/sound.py": ""})
    assert attempt(FIX, bash(command), source_only=source_only).ok == is_ok


@pytest.mark.parametrize("source_only", [True, False])
@pytest.mark.parametrize("files", ["$(find app -type f)", "app/*.py"])
def test_a_formatter_hides_no_error(server, repo, notices, attempt, files, source_only):
    repo.commit({f"app/m{n}.py": "x=1\n" for n in range(110)})
    formatter = bash(f"sed -i 's/=/ = /' {files}")
    attempt(formatter, edit("a - b", "(a"), STOP, source_only=source_only)
    assert "SyntaxError" in server.told(2)
    assert any("app/m99.py" in notice and "app/m0.py" not in notice for notice in notices)


@pytest.mark.parametrize("source_only", [True, False])
@pytest.mark.parametrize(
    "steps", [[BREAK, bash("sed -i s/1/2/ app/*")], [bash("rm -r app"), BREAK]]
)
def test_many_other_files_crowd_out_no_error_of_a_command(repo, attempt, steps, source_only):
    repo.commit({f"app/m{n}.py": "x = 1\n" for n in range(110)})
    assert attempt(*steps, source_only=source_only, max_attempts=1).status == "max_attempts"


@pytest.mark.parametrize("is_committed", [True, False])
def test_a_file_that_never_compiled_is_not_blamed(repo, attempt, is_committed):
    repo.commit({"template.py": ""})
    (repo.commit if is_committed else repo.write)({"template.py": "def {{ name }}():\n"})
    assert attempt(bash("echo '    pass' >> template.py")).status == "success"


@pytest.mark.parametrize("source_only", [True, False])
def test_source_that_git_takes_for_binary_must_compile_too(repo, attempt, source_only):
    repo.commit({".gitattributes": "*.py -diff\n"})
    assert not attempt(BREAK, STOP, source_only=source_only).ok


def test_a_deletion_is_a_patch(attempt):
    assert attempt(bash("rm calc.py"), source_only=True).changed == ["calc.py"]


def test_earlier_changes_are_not_this_runs_work(repo, attempt):
    repo.commit({"other.py": "a = 1\n", ".gitignore": "*.bin\n"})
    repo.write({"other.py": "broken(", "tests/mine.py": "", "calc.py": "mine", "mine.bin": "\0"})
    os.utime(repo.path / "mine.bin", (1, 1))
    result = attempt(FIX, source_only=True)
    assert result.status == "success" and "other.py" not in result.changed
    assert "calc.py" in result.changed and "tests/mine.py" not in result.changed
    assert (repo.path / "tests/mine.py").exists() and (repo.path / "mine.bin").exists()


def test_an_edit_to_an_untracked_file_is_a_patch(repo, attempt):
    repo.write({"draft.py": ""})
    assert attempt(bash("echo 'X = 1' > draft.py"), source_only=True).changed == ["draft.py"]


def test_nothing_is_removed_without_the_flag(attempt):
    assert len(attempt(LITTER).changed) == 3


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
    ],
    ids=["worktree", "shallow", "split index"],
)
@pytest.mark.parametrize("source_only", [True, False])
def test_other_kinds_of_repository_work(server, repo, tmp_path, attempt, making, source_only):
    repo.commit({"more.py": ""})
    subprocess.run(["bash", "-c", making, "name"], cwd=repo.path, check=True)
    workspace = tmp_path / "name"
    look = bash("git status && git stash && cat calc.py")
    result = attempt(FIX, look, workspace=workspace, source_only=source_only)
    assert result.changed == ["calc.py"] and (BUGGY in server.told(2)) == source_only


def test_a_workspace_may_have_any_name(repo, tmp_path, attempt):
    workspace = repo.path.rename(tmp_path / 'it\'s "my" $(café) \\ folder')
    assert attempt(FIX, bash("git stash"), workspace=workspace, source_only=True).changed == [
        "calc.py"
    ]


@pytest.mark.parametrize("source_only", [True, False])
@pytest.mark.parametrize("folder", ["plain", "repo/ignored"])
def test_outside_git_a_finished_run_is_ok(repo, tmp_path, attempt, folder, source_only):
    repo.commit({".gitignore": "ignored/\n"})
    write_files(tmp_path / folder, {"calc.py": ""})
    result = attempt(FIX, workspace=tmp_path / folder, source_only=source_only)
    assert (result.status, result.ok) == ("success", True)
    assert (tmp_path / folder / "calc.py").read_text() == FIXED


@pytest.mark.parametrize("ending", [[], [STOP]])
@pytest.mark.parametrize("folder", ["plain", "repo"])
@pytest.mark.parametrize("source_only", [True, False])
def test_code_that_does_not_compile_is_never_ok(tmp_path, attempt, folder, ending, source_only):
    write_files(tmp_path / folder, {"calc.py": BUGGY})
    result = attempt(
        edit("a - b", "(a"), *ending, workspace=tmp_path / folder, source_only=source_only
    )
    assert (result.ok, result.changed) == (False, ["calc.py"])


@pytest.mark.parametrize("source_only", [True, False])
def test_an_ignored_file_that_the_editor_changes_is_a_change(repo, attempt, source_only):
    repo.commit({".gitignore": ".env*\n"})
    repo.write({".env": "PORT=80\n", ".env.same": "A=1\n"})
    steps = [edit("80", "81", ".env"), write(".env.new"), write(".env.same", "A=1\n")]
    result = attempt(*steps, write("$TMPDIR/scratch"), source_only=source_only)
    assert (result.ok, result.changed) == (True, [".env", ".env.new"])


def test_a_machine_without_git_is_like_a_folder_outside_it(repo, tmp_path, attempt, monkeypatch):
    (tmp_path / "bin").mkdir()
    for program in ("bash", "env", "rm"):
        (tmp_path / "bin" / program).symlink_to(shutil.which(program))
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    assert attempt(FIX, source_only=True).ok and repo.read("calc.py") == FIXED


@pytest.mark.skipif(os.getuid() != 0, reason="only root can give a folder away")
def test_a_repository_that_belongs_to_another_user_works(server, repo, attempt):
    subprocess.run(["chown", "-R", "12345", repo.path], check=True)
    result = attempt(FIX, bash("git stash && cat calc.py"), source_only=True)
    assert result.changed == ["calc.py"] and BUGGY in server.told(2)


def test_an_empty_repository_works(tmp_path, attempt):
    subprocess.run(["git", "init", "-q", tmp_path / "empty"], check=True)
    assert attempt(FIX, workspace=tmp_path / "empty").changed == ["calc.py"]


def test_the_agents_own_folders_are_no_change_even_inside_the_workspace(repo, attempt, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(repo.path))
    steps = [FIX, bash("echo > $TMPDIR/try.py"), write("$TMPDIR/other.py")]
    result = attempt(*steps)
    shutil.rmtree(os.path.dirname(result.undo.split()[-1]))  # It lies outside this test's folder.
    assert result.changed == ["calc.py"]


def test_a_new_file_that_stays_broken_after_an_edit_is_still_blamed(attempt):
    assert not attempt(bash("echo 'def f(' > new.py"), edit("f(", "g(", "new.py")).ok


def test_an_empty_subfolder_is_a_workspace(repo, attempt):
    (repo.path / "fresh").mkdir()
    assert attempt(FIX, workspace=repo.path / "fresh").changed == ["calc.py"]


NOTEBOOK = '{"cells": [{"source": ["print(total)"]}]}\n'


@pytest.mark.parametrize(
    ("old", "step", "is_ok"),
    [
        (NOTEBOOK, edit("total", '"sum:", total', "a.ipynb"), False),
        (NOTEBOOK, bash(": > a.ipynb"), False),
        (NOTEBOOK, write("new.ipynb", "{"), False),
        (NOTEBOOK, edit("total", r"\"sum:\", total", "a.ipynb"), True),
        (NOTEBOOK, bash("mv a.ipynb b.ipynb"), True),
        ("{{ template }}", edit("template", "other", "a.ipynb"), True),
    ],
)
@pytest.mark.parametrize("rule", ["", "*.ipynb"], ids=["tracked", "ignored"])
def test_a_notebook_must_stay_json(server, repo, attempt, old, step, is_ok, rule):
    repo.commit({"a.ipynb": old, ".gitignore": rule})
    assert attempt(step).ok == is_ok and ("JSON" in server.told(1)) != is_ok
