"""Machines other than a plain Linux, as far as they can be imitated without root."""

import os
import shutil
import sys
import unicodedata
from pathlib import Path

import pytest
from scripted import bash, edit
from support import BUGGY, FIX, contents_of, undo, write_files

# A Mac


@pytest.fixture
def folding_disk(repo, monkeypatch):
    """In this process, a file in the workspace is found however its name is spelt."""

    def folded(name):
        return unicodedata.normalize("NFD", name).casefold()

    def stored(path):
        if isinstance(path, int) or os.path.dirname(path) != str(repo.path):
            return path
        files = {folded(str(repo.path / name)): name for name in os.listdir(repo.path)}
        return f"{repo.path}/{files.get(folded(str(path)), os.path.basename(path))}"

    def folding(function):
        return lambda path, *more, **options: function(stored(path), *more, **options)

    for place, name in [(os, "lstat"), (os, "stat"), (os, "access")]:
        monkeypatch.setattr(place, name, folding(getattr(place, name)))
    for name in ("open", "touch"):
        method = getattr(Path, name)
        on_path = folding(lambda path, *it, method=method, **how: method(Path(path), *it, **how))
        monkeypatch.setattr(Path, name, on_path)


@pytest.mark.parametrize(
    ("stored", "typed"), [("README.md", "readme.md"), ("re\u0301sume\u0301", "r\u00e9sum\u00e9")]
)
def test_a_file_under_two_spellings_has_one_original(repo, attempt, folding_disk, stored, typed):
    repo.write({stored: "one two"})
    result = attempt(edit("one", "1", stored), edit("two", "2", typed))
    assert result.changed == [stored] and repo.read(stored) == "1 2"
    assert undo(result).returncode == 0 and repo.read(stored) == "one two"


def test_a_rename_that_changes_only_the_case_is_undone(repo, attempt, folding_disk):
    result = attempt(bash("mv calc.py x; mv x Calc.py"), edit("-", "+", "Calc.py"))
    assert result.changed == ["Calc.py", "calc.py"] and undo(result).returncode == 0
    assert [file.read_text() for file in repo.path.glob("*.py")] == [BUGGY]


@pytest.mark.parametrize("is_committed", [False, True])
def test_the_finders_file_is_no_fix(repo, attempt, is_committed):
    if is_committed:
        repo.commit({".DS_Store": "\0old"})
    result = attempt(bash("echo new > .DS_Store"))
    assert (result.changed, result.ok) == ([], False)


def test_what_apples_git_leaves_is_no_scratch_file(tmp_path, attempt, monkeypatch):
    wrapper = f'#!/bin/sh\ntouch "$TMPDIR/xcrun_db"; exec {shutil.which("git")} "$@"'
    write_files(tmp_path / "bin", {"git": wrapper})
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=":")
    assert attempt(FIX, bash("git diff")).ok
    assert list((tmp_path / "tmp").rglob("xcrun_db")) == [tmp_path / "tmp/xcrun_db"]


def test_the_user_hears_that_a_mac_has_no_memory_limit(notices, attempt, monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    attempt()
    assert any("memory" in notice.split() for notice in notices)


# The temporary folder


@pytest.fixture
def noexec(monkeypatch):
    """No script of ours becomes a program, and bash passes over it as on such a mount."""
    monkeypatch.setattr(Path, "chmod", lambda path, mode: None)


def test_git_only_reads_where_no_program_may_run(server, repo, tmp_path, notices, attempt, noexec):
    repo.write({"calc.py": "# mine\n"})
    before = contents_of(repo.path)
    attempt(bash("git reset --hard; bash -c 'git stash'; git diff"))
    assert contents_of(repo.path) == before and "+# mine" in server.told(1)
    assert any("TMPDIR" in notice for notice in notices)


def test_the_contest_has_its_own_git_where_no_program_may_run(server, repo, attempt, noexec):
    before = contents_of(repo.path / ".git")
    assert attempt(FIX, bash("git stash && cat calc.py; git stash pop"), source_only=True).ok
    assert BUGGY in server.told(2) and contents_of(repo.path / ".git") == before


def test_a_sed_over_the_workspace_spares_the_backup(repo, attempt, monkeypatch):
    repo.write({"tmp/keep": ""})
    monkeypatch.setenv("TMPDIR", str(repo.path / "tmp"))
    result = attempt(bash("grep -rl 'a - b' . | xargs sed -i 's/a - b/a + b/'"))
    assert result.changed == ["calc.py"] and undo(result).returncode == 0
    assert repo.read("calc.py") == BUGGY
    shutil.rmtree(Path(result.undo.split()[-1]).parent)  # It lies outside this test's folder.


def test_the_user_hears_if_no_temporary_folder_is_outside(repo, notices, attempt, monkeypatch):
    access = os.access
    monkeypatch.setenv("TMPDIR", str(repo.path))
    monkeypatch.setattr(os, "access", lambda it, *how: Path(it).name != "tmp" and access(it, *how))
    assert attempt(FIX).changed == ["calc.py"] and any("backup" in notice for notice in notices)
