"""The throw-away git that the model's commands get in the contest."""

import os

import pytest
from scripted import bash
from support import BUGGY, FIX, FIXED, STOP, contents_of

SHOW = "python -c 'import calc; print(\"sum\", calc.add(2, 3))'"
MINE = {"notes.txt": "mine\n", "other.py": "# edited\n", "staged.py": "# staged\n"}


@pytest.fixture(autouse=True)
def busy_repository(repo):
    """There is a later commit and uncommitted work, and no test may harm them."""
    repo.commit({"other.py": "later = 1\n", "sub/file": ""})
    repo.git("tag", "-am", "Release", "v1")
    repo.git("checkout", "-qb", "later")
    repo.commit({"calc.py": "upstream"}, "upstream")
    repo.git("tag", "v2")
    repo.git("checkout", "-q", "-")
    repo.write(MINE)
    repo.git("add", "staged.py")
    os.utime(repo.path / "calc.py", (1, 1))  # plain git would now rewrite the index

    before = contents_of(repo.path / ".git")
    yield
    assert contents_of(repo.path / ".git") == before
    assert {name: repo.read(name) for name in MINE} == MINE


@pytest.mark.parametrize(
    ("away", "back"),
    [
        ("git stash", "git stash pop"),
        ("git stash push -um note -- calc.py", "git stash apply -q; git stash drop"),
        ("cd sub; env git stash --include-untracked; cd ..", "git -C sub stash pop"),
        ("git diff >$TMPDIR/p; git checkout -- calc.py", "git apply $TMPDIR/p"),
        ("git diff >$TMPDIR/p; git restore --source HEAD .", "git apply $TMPDIR/p"),
        ("git diff >$TMPDIR/p; git checkout HEAD .", "git apply $TMPDIR/p"),
        ("git diff >$TMPDIR/p; echo calc.py | xargs git restore", "git apply <$TMPDIR/p"),
        ("git diff >$TMPDIR/p; git reset --hard HEAD", "git apply $TMPDIR/p"),
        ("git diff | tee $TMPDIR/p | git apply -R", "git apply $TMPDIR/p"),
    ],
)
def test_a_before_and_after_comparison_tells_the_truth(server, attempt, away, back):
    result = attempt(FIX, bash(f"{SHOW}; {away}; {SHOW}; {back}; {SHOW}"))
    sums = [line for line in server.told(2).splitlines() if line.startswith("sum")]
    assert sums == ["sum 5", "sum -1", "sum 5"] and result.changed == ["calc.py"]


def test_a_stash_lasts_one_command_and_the_model_is_told(server, attempt):
    attempt(FIX, bash("git stash -q && false && git stash pop"), bash(f"{SHOW}; git stash list"))
    assert "stash" in server.told(2) and "sum 5" in server.told(3) and "stash" not in server.told(3)


def test_a_stash_never_replaces_a_later_change(repo, attempt):
    both = bash("echo fixed > sub/file; echo '# wrong' > calc.py")
    attempt(both, bash(f"git stash; printf '{FIXED}' > calc.py"), STOP)
    assert (repo.read("calc.py"), repo.read("sub/file")) == (FIXED, "fixed\n")


def test_a_run_that_is_cut_in_mid_comparison_gets_its_stash_back(repo, attempt):
    attempt(bash(f"printf '{FIXED}' > calc.py; git stash; kill $PPID; sleep 9"))
    assert repo.read("calc.py") == FIXED


def test_an_undo_that_fails_names_the_forms_that_work(server, attempt):
    attempt(bash("git checkout HEAD~1 -- other.py"), FIX)
    assert "checkout -- FILE" in server.told(1)


@pytest.mark.parametrize(
    "command",
    [
        "git commit -am fix",
        "env git add -A",
        "echo 'git clean -fdx' >$TMPDIR/s; sh $TMPDIR/s",
        "git reset --hard HEAD~1",
        "git restore --source=HEAD~1 other.py",
        "git checkout later",
        "git checkout HEAD~1",
        "git checkout v2 -- calc.py",
        "git switch later",
        "git worktree add $TMPDIR/new later",
        "git config user.name X",
        "git -c alias.stash-all='stash -u' stash-all",
        "git log later",
        "git --git-dir .git log later",
        'cd / && git --no-pager -c a.b=c -C "$OLDPWD" show v2:calc.py',
        "git show $(cat .git/refs/heads/later)",
        "git diff HEAD..$(cut -c-7 .git/refs/heads/later)",
    ],
)
def test_git_neither_writes_nor_looks_ahead(server, repo, attempt, command):
    attempt(bash(command), FIX, bash("git checkout ."), bash("echo >> sub/file"))
    assert "exit status" in server.told(1) and "upstream" not in server.told(1)
    assert repo.read("calc.py") == BUGGY


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("git --no-pager diff HEAD --stat", "1 file changed"),
        ("git status --short", "M calc.py"),
        ("git log --all --oneline; git reflog; git branch -a; git tag", "Add files"),
        ("git log -S later --oneline", "Add files"),
        ("git grep -n later v1", "later = 1"),
        ("git describe --dirty", "v1-"),
        ("git show HEAD:calc.py", "a - b"),
        ("git blame calc.py", "a + b"),
        ("git --version", "git version"),
        ("git init $TMPDIR/new", "Initialized"),
        ("git archive HEAD | tar -xC $TMPDIR && cat $TMPDIR/calc.py", "a - b"),
        ("cd $TMPDIR && git init -q && touch f && git add f && git status -s", "A  f"),
    ],
)
def test_git_reads_the_past_here_and_is_plain_elsewhere(server, attempt, command, expected):
    attempt(FIX, bash(command))
    assert expected in server.told(2) and "exit status" not in server.told(2)
    assert "upstream" not in server.told(2) and "v2" not in server.told(2).split()


def test_a_stash_that_was_applied_is_only_a_leftover(repo, attempt):
    attempt(bash("echo > calc.py"), bash("git stash; git stash apply"), FIX, STOP)
    assert repo.read("calc.py") == FIXED


def test_nothing_stays_staged(server, attempt):
    attempt(FIX, bash("git diff >$TMPDIR/p; git checkout .; git apply -3 $TMPDIR/p; git diff"))
    assert "+    return a + b" in server.told(2)


def test_the_throwaway_git_outlives_a_sweep_of_the_temporary_folder(tmp_path, repo, attempt):
    result = attempt(FIX, bash(f"rm -rf {tmp_path}/tmp/*"), bash("git stash"))
    assert result.changed == ["calc.py"] and repo.read("calc.py") == FIXED


def test_old_code_can_be_checked_out_elsewhere(server, repo, attempt):
    attempt(FIX, bash("git --work-tree=$TMPDIR checkout HEAD -- . && cat $TMPDIR/calc.py calc.py"))
    assert BUGGY + FIXED in server.told(2)
