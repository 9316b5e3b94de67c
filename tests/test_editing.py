import os
import resource

import pytest
from scripted import bash, call, edit, write
from support import BUGGY, FIXED, run, saving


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
        (edit("a  - b", "x"), "return a - b"),
        (edit("0123456789", "x"), "0123456789"),
        (edit("", "x"), "old_string"),
        (edit("-", "-"), "new_string"),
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
    before, after = (
        b"\xef\xbb\xbfcaf\xe9\r\n\x00\x0c\xe2\x80\xa8\n",
        b"\r\xff" + ending * 3 + b"\tno end",
    )
    (repo.path / "odd").write_bytes(before + b"OLD" + ending + b"\tOLD" + after)
    attempt(edit(f"OLD{typed}\tOLD", f"ne{typed}w", "odd"))
    assert (repo.path / "odd").read_bytes() == before + b"ne" + ending + b"w" + after


MEAN = "def mean(xs):\n    count = len(xs) + 1\n    return sum(xs) / count\n"


@pytest.mark.parametrize(
    "old",
    [
        "        count = len(xs) + 1\n        return sum(xs) / count",
        "\tcount = len(xs) + 1\n\treturn sum(xs) / count",
        "   122\t    count = len(xs) + 1\n   123\t    return sum(xs) / count",
        "def mean(xs):\n    count = len(xs) - 2\n    return sum(xs) / count",
        "mean(xs):\ncount = len(xs) + 1",
        "count=len(xs)+1",
    ],
)
def test_text_that_is_nearly_right_gets_the_real_line_and_no_edit(server, repo, attempt, old):
    others = "".join(f"def f{n}(xs):\n    return sum(xs) / count\n\n" for n in range(40))
    repo.commit({"stats.py": others + MEAN + others})
    assert attempt(edit(old, "x", "stats.py")).changed == []
    assert "'    count = len(xs) + 1'" in server.told(1) and "122" in server.told(1)


def test_a_look_alike_is_spelled_out(server, repo, attempt):
    repo.commit({"limits.md": "# Limits\n\nAt most 10\u00a0MB.\n"})
    assert attempt(edit("10 MB", "20 MB", "limits.md")).changed == []
    assert r"10\xa0MB" in server.told(1)


@pytest.mark.parametrize(("usual", "odd"), [(b"\n", b"\r\n"), (b"\r\n", b"\n")])
@pytest.mark.parametrize("old", ["one", "two\nthree"])
def test_one_odd_line_end_does_not_spread(repo, attempt, usual, odd, old):
    (repo.path / "mixed").write_bytes(b"one" + odd + usual.join([b"two", b"three", b"four", b""]))
    attempt(edit(old, "new\nlines", "mixed"))
    assert b"new" + usual + b"lines" in (repo.path / "mixed").read_bytes()


@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("ending", ["\n", "\r\n"])
@pytest.mark.parametrize("typed", ["a\nc\n", "\ufeffa\r\nc\r\n"])
def test_write_keeps_the_line_ends_and_the_byte_order_mark(repo, attempt, mark, ending, typed):
    (repo.path / "app.ini").write_bytes(f"{mark}a{ending}b{ending}".encode())
    attempt(write("app.ini", typed if mark else typed.lstrip("\ufeff")))
    assert (repo.path / "app.ini").read_bytes() == f"{mark}a{ending}c{ending}".encode()


@pytest.mark.parametrize("encoding", ["latin-1", "utf-16"])
def test_write_spares_a_file_that_the_model_cannot_have_read(server, repo, attempt, encoding):
    (repo.path / "menu.txt").write_text("café = 1\n", encoding)
    assert attempt(write("menu.txt", "caf\ufffd = 2\n")).changed == []
    assert "utf-8" in server.told(1).lower()


def test_a_write_that_drops_most_of_a_users_file_is_refused(repo, attempt):
    repo.commit({"stats.py": MEAN * 20})
    assert attempt(write("stats.py", MEAN), write("stats.py", MEAN)).changed == []


@pytest.mark.parametrize(
    ("path", "old", "new"), [("a.py", 20, 1), ("calc.py", 20, 15), ("$TMPDIR/a.py", 20, 1)]
)
def test_other_rewrites_go_through(server, attempt, path, old, new):
    attempt(write(path, MEAN * old), write(path, MEAN * new), bash(f"grep -c def {path}"))
    assert server.told(3).startswith(f"{new}\n")


@pytest.mark.parametrize(
    ("encoding", "old", "new"), [("gbk", "已付款", "取消"), ("latin-1", "café", "thé")]
)
def test_an_edit_never_mixes_two_encodings(server, repo, attempt, encoding, old, new):
    file = repo.path / "words.txt"
    file.write_text(f"{old}\nother\n", encoding)
    attempt(edit("other", new, "words.txt"), edit("other", "plain", "words.txt"))
    assert "UTF-8" in server.told(1) and file.read_text(encoding) == f"{old}\nplain\n"
    file.write_text(f"{old}\nother\n")
    attempt(edit("other", new, "words.txt"))
    assert file.read_text() == f"{old}\n{new}\n"


@pytest.mark.parametrize(("usual", "odd"), [(b"\n", b"\r\n"), (b"\r\n", b"\n")])
@pytest.mark.parametrize("old", ["one\ntwo\nthree", "\ntwo\r\nthree"])
def test_a_line_end_matches_either_kind(repo, attempt, usual, odd, old):
    rest = usual * 3 + b"end"
    (repo.path / "mixed").write_bytes(b"one" + odd + b"two" + usual + b"three" + rest)
    attempt(edit(old, "new", "mixed"))
    assert (repo.path / "mixed").read_bytes().removeprefix(b"one") == b"new" + rest


def test_a_clipped_text_is_not_written_back(repo, attempt):
    repo.commit({"stock.md": "".join(f"row {n}\n" for n in range(2500))})
    write_back = [bash("cat stock.md"), lambda it: write("stock.md", it["messages"][-1]["content"])]
    assert attempt(*write_back).changed == []


MINE = {"calc.py": f"{BUGGY}# mine\n"}


@pytest.mark.parametrize(
    ("steps", "is_written"),
    [
        ([], False),
        ([bash("wc *.py lib/calc.py")], False),
        ([edit("a - b", "b - a")], False),
        ([bash("cat calc.py")], True),
        ([write("calc.py", "# refused once")], True),
    ],
)
def test_write_spares_a_save_that_the_model_has_not_read(repo, attempt, steps, is_written):
    first, *rest = [*steps, write("calc.py", FIXED)]
    attempt(bash("cat calc.py"), saving(repo, MINE, first), *rest)
    assert ("# mine" not in repo.read("calc.py")) == is_written


def test_write_spares_a_save_during_a_call(repo, attempt, script):
    attempt(bash("cat calc.py"), script("echo '# mine' >> calc.py"), write("calc.py", FIXED))
    assert repo.read("calc.py") == MINE["calc.py"]


def test_write_makes_a_file_anew_that_a_command_has_removed(repo, attempt):
    repo.commit({"pkg/a.py": "old = 1"})
    attempt(bash("rm -r pkg"), write("pkg/a.py", "new = 1"))
    assert repo.read("pkg/a.py") == "new = 1"


def test_write_spares_a_save_before_the_first_call(repo, attempt):
    attempt(saving(repo, MINE, write("calc.py", FIXED)), task="calc.py is wrong")
    assert repo.read("calc.py") == MINE["calc.py"]


def test_a_save_of_the_same_bytes_does_not_stop_write(repo, attempt):
    attempt(bash("cat calc.py"), saving(repo, {"calc.py": BUGGY}, write("calc.py", FIXED)))
    assert repo.read("calc.py") == FIXED
