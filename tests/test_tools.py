import os
import shutil
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from support import BUGGY, eventually, has_ended, write_files

from agent import Editor, Shell

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="a limit of the Linux kernel")


@pytest.fixture
def shell(repo):
    with closing(Shell(repo.path, memory_limit=400)) as shell:
        yield shell


def test_each_command_gets_a_fresh_shell(shell):
    assert shell.run("cd /; X=1; echo out; echo err >&2; exit 3") == (
        "out\nerr\n[exit status 3]",
        3,
    )
    assert shell.run('echo "$PWD [$X] $#"; cat') == (f"{shell.workspace} [] 0", 0)


def test_the_agents_own_settings_stay_out(repo, monkeypatch):
    for name in ("OPENAI_API_KEY", "PYTHONPATH", "PYTHONHOME"):
        monkeypatch.setenv(name, "private")
    with closing(Shell(repo.path)) as shell:
        assert "=private" not in shell.run("env")[0]
        assert shell.run("locale charmap")[0] == "UTF-8"


@pytest.mark.parametrize("way", ["CONDA_EXE", "PATH", "home", "venv"])
def test_the_projects_environment_is_active(repo, tmp_path, monkeypatch, way):
    repo.write({".venv/bin/python": "#!/bin/sh\necho venv"})
    root = tmp_path / ("home/miniforge3" if way == "home" else "conda")
    if way != "venv":
        files = {"bin/conda": "#!/bin/sh", "envs/testbed/bin/python": "#!/bin/sh\necho conda"}
        write_files(root, files)
    if way == "CONDA_EXE":
        monkeypatch.setenv("CONDA_EXE", f"{root}/bin/conda")
    if way == "PATH":
        monkeypatch.setenv("PATH", f"{root}/bin", prepend=":")
    with closing(Shell(repo.path)) as shell:
        assert shell.run("python")[0] == ("venv" if way == "venv" else "conda")


def test_a_background_child_outlives_its_command_but_not_the_shell(shell):
    started = time.monotonic()
    pid, _ = shell.run("sleep 60 & echo $!")
    assert time.monotonic() - started < 5 and not has_ended(pid)
    shell.run('mkdir "$TMPDIR/locked" && touch "$TMPDIR/locked/file"')
    shell.close()
    assert eventually(lambda: has_ended(pid)) and not shell.scratch.exists()


@pytest.mark.parametrize("waiting", ["wait", "exec >&- 2>&-; wait", "yes"])
def test_a_time_out_kills_the_session_and_keeps_the_output(shell, waiting):
    output, status = shell.run(f"set -m; sleep 60 & echo $!; {waiting}", timeout=1)
    assert status != 0 and output.endswith("[killed: timed out after 1 s]")
    assert eventually(lambda: has_ended(output.split()[0]))


def test_a_command_that_timed_out_does_not_go_on(shell, monkeypatch):
    kill = os.kill
    monkeypatch.setattr(os, "kill", lambda *arguments: (kill(*arguments), time.sleep(0.05)))
    for _ in range(8):  # the order in which processes are found varies with their ids
        assert shell.run("sleep 60; touch went-on", timeout=0.1)[1] == -9
    assert not (shell.workspace / "went-on").exists()


def test_long_output_keeps_its_head_and_tail(shell):
    output, _ = shell.run(r"printf 'first\xff\n'; seq 300000; echo last")
    assert output.startswith("first\ufffd\n1\n") and output.endswith("300000\nlast")
    assert 16_000 <= len(output) < 16_200 and "left out" in output


@linux_only
def test_memory_is_capped_below_the_limit(shell):
    assert "MemoryError" in shell.run("python -c 'bytearray(350 * 2**20)'")[0]
    assert (
        shell.run("python -c 'bytearray(200 * 2**20)'; cat /proc/self/oom_score_adj")[0] == "1000"
    )


@pytest.mark.parametrize(
    "command",
    [
        "git stash",
        "git commit -am fix",
        "git add -A",
        "git checkout .",
        "git restore calc.py",
        "git reset --hard",
        "git clean -fd",
        "git branch new",
        "git config user.name X",
        "git --no-pager -c a.b=c stash",
        'cd / && git -C "$OLDPWD" stash',
        "mkdir sub && cd sub && git stash",
        "git diff | git apply -R",
        "set -eu; git stash",
        "git log --oneline --all",
        "git log --branches=l*",
        "git log later",
        "git diff HEAD..later",
        "git show later:calc.py",
        "git reflog",
    ],
)
def test_git_refuses_to_write_or_look_ahead(repo, shell, command):
    repo.git("checkout", "-qb", "later")
    repo.commit({"calc.py": "upstream"}, "upstream")
    repo.git("checkout", "-q", "-")
    repo.write({"calc.py": "mine\n", "notes.txt": "mine"})
    before = repo.git("status", "--short"), repo.git("show-ref")
    output, status = shell.run(command)
    assert status == 1 and "read-only" in output and "upstream" not in output
    assert (repo.git("status", "--short"), repo.git("show-ref")) == before


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("git --no-pager diff HEAD", "+mine"),
        ("git status --short", "M calc.py"),
        ("git log -3 --oneline -- calc.py", "Add files"),
        ("git show HEAD:calc.py", "a - b"),
        ("git blame calc.py", "mine"),
        ("git grep -n mine", "calc.py:1"),
        ("git --version", "git version"),
        ("set -eu; git diff calc.py", "+mine"),
        ("git init $TMPDIR/new", "Initialized"),
        ("git archive HEAD | tar -xC $TMPDIR && cat $TMPDIR/calc.py", "a - b"),
        ("cd $TMPDIR && git init -q && touch f && git add f && git status -s", "A  f"),
    ],
)
def test_git_reads_here_and_is_plain_elsewhere(repo, shell, command, expected):
    repo.write({"calc.py": "mine\n"})
    output, status = shell.run(command)
    assert status == 0 and expected in output


@pytest.fixture
def edit(shell):
    return Editor(shell.workspace, shell.scratch).str_replace_editor


def test_create_insert_replace_and_view(repo, edit):
    edit("create", "pkg/new.py", file_text="a\fb\nc")
    edit("insert", "pkg/new.py", insert_line=2, new_str="d")
    edit("insert", str(repo.path / "pkg/new.py"), insert_line=0, new_str="top")
    assert "3\tC" in edit("str_replace", "pkg/new.py", old_str="c", new_str="C")
    assert repo.read("pkg/new.py") == "top\na\fb\nC\nd"
    assert edit("view", "pkg/new.py", view_range=[3, 99]) == "3\tC\n4\td"
    assert edit("view", "pkg") == "new.py"
    assert "Overwrote" in edit("create", "pkg/new.py", file_text="")


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ({"command": "str_replace", "old_str": "a"}, r"lines \[1, 1, 2\]"),
        ({"command": "str_replace", "old_str": "   "}, r"lines \[2, 2\]"),
        ({"command": "str_replace", "old_str": "a  - b"}, "not found"),
        ({"command": "str_replace", "new_str": "x"}, "old_str"),
        ({"command": "insert", "insert_line": 3, "new_str": "x"}, "0 to 2"),
        ({"command": "insert", "new_str": "x"}, "insert_line"),
        ({"command": "create"}, "file_text"),
        ({"command": "str_replace", "old_str": "-", "file_text": "+"}, "only create"),
        ({"command": "view", "view_range": [9, 10]}, "1 to 2"),
        ({"command": "view", "view_range": [1]}, "view_range"),
        ({"command": "create", "file_text": "\ud800"}, "encode"),
    ],
)
def test_a_bad_edit_says_why_and_changes_nothing(repo, edit, arguments, complaint):
    with pytest.raises(ValueError, match=complaint):
        edit(path="calc.py", **arguments)
    assert repo.read("calc.py") == BUGGY


@pytest.mark.parametrize("path", ["../home/x", ".git/config", "sub/../.GIT/x", "link/x"])
def test_writes_stay_in_the_workspace(repo, edit, path):
    (repo.path / "link").symlink_to(repo.path.parent / "home")
    with pytest.raises(PermissionError):
        edit("create", path, file_text="x")
    assert not any((repo.path.parent / "home").iterdir())


def test_the_scratch_folder_is_writable(shell, edit):
    edit("create", "$TMPDIR/repro.py", file_text="x")
    assert (shell.scratch / "repro.py").read_text() == "x"


def test_huge_and_special_files_are_refused(repo, edit):
    (repo.path / "huge").write_bytes(b"x" * 9 * 2**20)
    os.mkfifo(repo.path / "pipe")
    for name in ("huge", "pipe"):
        with pytest.raises(ValueError, match="use bash"):
            edit("view", name)


def test_an_edit_keeps_the_mode_and_follows_a_link(repo, edit):
    (repo.path / "calc.py").chmod(0o751)
    (repo.path / "link.py").symlink_to("calc.py")
    edit("str_replace", "link.py", old_str="-", new_str="+")
    assert (repo.path / "calc.py").stat().st_mode & 0o777 == 0o751
    assert (repo.path / "link.py").is_symlink() and "a + b" in repo.read("calc.py")


def test_a_failed_write_loses_nothing(repo, edit, monkeypatch):
    def disk_full(*arguments):
        raise OSError("No space left on device")

    monkeypatch.setattr(shutil, "copymode", disk_full)
    with pytest.raises(OSError, match="No space"):
        edit("str_replace", "calc.py", old_str="-", new_str="+")
    assert repo.git("status", "--short") == ""


def edited(data, command, **arguments):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name).resolve()
        (folder / "file").write_bytes(data)
        Editor(folder, folder).str_replace_editor(command, "file", **arguments)
        return (folder / "file").read_bytes()


def test_new_text_takes_the_files_encoding_and_goes_after_a_bom():
    assert edited(b"caf\xe9", "str_replace", old_str="café", new_str="thé") == b"th\xe9"
    bom = b"\xef\xbb\xbf"
    assert edited(bom + b"b\r\n", "insert", insert_line=0, new_str="a") == bom + b"a\r\nb\r\n"


@given(
    bom=st.sampled_from([b"", b"\xef\xbb\xbf"]),
    before=st.binary(),
    after=st.binary(),
    ending=st.sampled_from([b"\n", b"\r\n"]),
    typed_ending=st.sampled_from(["\n", "\r\n"]),
)
def test_no_other_byte_changes(bom, before, after, ending, typed_ending):
    assume(b"OLD" not in before + after)
    data = bom + before + b"OLD" + ending + b"\tOLD" + after
    old, new = f"OLD{typed_ending}\tOLD", f"new{typed_ending}\\1"
    result = edited(data, "str_replace", old_str=old, new_str=new)
    assert result == bom + before + b"new" + ending + b"\\1" + after
