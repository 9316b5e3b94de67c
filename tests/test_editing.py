import os
import resource

import pytest
from scripted import bash, call
from support import BUGGY, FIXED, run


def edit(old, new, path="calc.py", **more):
    return call("edit", file_path=path, old_string=old, new_string=new, **more)


def write(path, content="x"):
    return call("write", file_path=path, content=content)


def test_write_then_edit_then_replace_all(server, repo, attempt):
    path = "pkg/deep/new.txt"
    steps = [
        edit("b = 1", "c = 1", str(repo.path / path)),
        edit("1", r"\2", path, replace_all=True),
    ]
    attempt(write(path, "a = 1\nb = 1\n"), *steps)
    assert repo.read(path) == "a = \\2\nc = \\2\n" and "lines [2]" in server.told(2)


@pytest.mark.parametrize(
    ("step", "complaint"),
    [
        (edit("a", "x"), "lines [1, 1, 2]"),
        (edit("   ", "x"), "lines [2, 2]"),
        (edit("a  - b", "x"), "not in calc.py"),
        (edit("", "x"), "text from the file"),
        (edit("-", "-"), "must differ"),
        (edit("-", "+", "clac.py"), "No such file"),
        (edit("-", "+", "."), "Is a directory"),
        (call("edit", file_path="calc.py", old_string="-"), "new_string"),
        (write("calc.py/x"), "calc.py"),
    ],
)
def test_a_bad_edit_says_why_and_changes_nothing(server, repo, attempt, step, complaint):
    attempt(step)
    assert "Error" in server.told(1) and complaint in server.told(1)
    assert repo.git("status", "--short") == ""


@pytest.mark.parametrize("path", ["../home/x", "~/x", ".git/x", "a/../.GIT/x", "link/x", "$NO/x"])
def test_writes_stay_in_the_workspace(server, repo, attempt, path):
    (repo.path / "link").symlink_to(repo.path.parent / "home")
    assert attempt(write(path)).changed == [] and "PermissionError" in server.told(1)
    assert not any((repo.path.parent / "home").iterdir())


@pytest.mark.parametrize("folder", ["$TMPDIR", "${TMPDIR}"])
def test_the_scratch_folder_is_writable(server, attempt, folder):
    assert attempt(write(f"{folder}/a.py", "scratch"), bash("cat $TMPDIR/a.py")).changed == []
    assert server.told(2).startswith("scratch")


@pytest.mark.parametrize("step", [edit("-", "+", "link.py"), write("link.py", FIXED)])
def test_a_file_keeps_its_owner_mode_and_links(repo, tmp_path, attempt, step):
    file, owner = repo.path / "calc.py", os.getuid() or 1234
    os.chown(file, owner, -1)
    file.chmod(0o751)
    os.link(file, tmp_path / "twin")
    (repo.path / "link.py").symlink_to("calc.py")
    attempt(step)
    assert (file.stat().st_uid, file.stat().st_mode & 0o777) == (owner, 0o751)
    assert (repo.path / "link.py").is_symlink() and (tmp_path / "twin").read_text() == FIXED


@pytest.mark.parametrize("step", [edit("def", "#" * 50_000), write("calc.py", "#" * 50_000)])
def test_a_write_that_fails_halfway_loses_nothing(server, repo, step):
    def fill_the_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))

    server.play(step)
    run("agent.py", "--task", "x", cwd=repo.path, preexec_fn=fill_the_disk)
    assert "too large" in server.told(1) and repo.read("calc.py") == BUGGY


@pytest.mark.parametrize("typed", ["\n", "\r\n"])
@pytest.mark.parametrize("ending", [b"\n", b"\r\n"])
def test_no_other_byte_changes(repo, attempt, ending, typed):
    before, after = b"\xef\xbb\xbfcaf\xe9\r\n\x00\x0c\xe2\x80\xa8\n", b"\r\xff\n\tno end"
    (repo.path / "odd").write_bytes(before + b"OLD" + ending + b"\tOLD" + after)
    attempt(edit(f"OLD{typed}\tOLD", f"né{typed}w", "odd"))
    assert (repo.path / "odd").read_bytes() == before + "né".encode() + ending + b"w" + after
