"""The git that commands get in everyday use: it shows the user's repository, and only reads."""

import os
from contextlib import closing

import pytest
from scripted import bash
from support import FIX, contents_of

from agent import Shell, protect_git


@pytest.fixture
def busy(repo):
    """A repository with a branch ahead, a stash, a submodule and uncommitted work in each."""
    repo.git("clone", "-q", ".", "../lib")
    repo.git("-c", "protocol.file.allow=always", "submodule", "-q", "add", "../lib", "lib")
    repo.commit({"sub/file": "old\n"})
    repo.git("config", "user.name", "Test")
    repo.git("tag", "v1")
    repo.git("checkout", "-qb", "ahead")
    repo.commit({"more.py": "on_the_branch = 1\n"})
    repo.git("checkout", "-q", "-")
    repo.write({"sub/file": "put aside\n"})
    repo.git("stash", "-q")
    repo.write({"sub/file": "uncommitted\n", "lib/calc.py": "# mine\n", "notes.txt": "mine\n"})
    repo.git("worktree", "add", "-q", "../side", "ahead")
    os.utime(repo.path / "calc.py", (1, 1))  # Plain git would now rewrite the index.
    return repo


@pytest.fixture
def run(busy):
    """Runs a command with the protected git, and sees that no byte of the repository changes."""
    before = contents_of(busy.path)
    with closing(Shell(busy.path)) as shell:
        protect_git(shell)
        yield shell.run
    assert contents_of(busy.path) == before


READING = {
    "git diff": "+uncommitted",
    "git --no-pager diff HEAD...ahead": "on_the_branch",
    "git status --short": "?? notes.txt",
    "git -C lib diff": "# mine",
    "cd sub && git blame file": "uncommitted",
    "git describe --tags --dirty": "v1-dirty",
    "git branch -vv": "ahead",
    "git branch --contains v1": "ahead",
    "git tag -l 'v*'": "v1",
    "git branch --no-color --no-merged": "ahead",
    "git symbolic-ref --short HEAD; git submodule": "lib",
    "git tag --sort=-creatordate": "v1",
    "git stash show -p": "put aside",
    "git config user.name": "Test",
    "git config --local --get user.name": "Test",
    "git remote -v; git reflog -n 9": "ahead",
    "git worktree list": "side",
    "git ls-files; git rev-parse HEAD": "calc.py",
    "git --version": "git version",
    "git clone -q . $TMPDIR/copy && git -C $TMPDIR/copy checkout ahead": "Switched",
    "git init -q $TMPDIR/new && cd $TMPDIR/new && touch f && git add f && git status -s": "A  f",
}
WRITING = [
    "git checkout -- .",
    "git restore sub/file",
    "git reset --hard",
    "git clean -fdx",
    "git stash",
    "git stash drop",
    "git commit -am x",
    "echo notes.txt | xargs git add",
    "git diff | git apply -R",
    "git branch new",
    "git branch -v new",
    "git branch -D ahead",
    "git tag --sort=refname v2",
    "git tag -d v1",
    "git config user.name X",
    "git config --unset user.name",
    "git config --remove-section submodule.lib",
    "git remote add origin x",
    "git reflog expire --expire=all --all",
    "git submodule deinit -f lib",
    "git gc",
    "git init",
    "git init -b main",
    "git -C sub init",
    "git init ./sub",
    "bash -lc 'git stash'",
    "git symbolic-ref HEAD refs/heads/ahead",
    "git -c alias.tidy='reset --hard' tidy",
    "cd lib && git checkout .",
    "git -C ../side branch new",
    'cd / && git -C "$OLDPWD" stash',
    "cd / && git --git-dir=$OLDPWD/.git --work-tree $OLDPWD checkout .",
]


def test_reading_shows_the_users_own_work(run):
    for command, expected in READING.items():
        output, status = run(command)
        assert status == 0 and expected in output, (command, output)


def test_writing_is_refused(run):
    assert [command for command in WRITING if run(command)[1] == 0] == []


@pytest.mark.parametrize("command", ["git mv calc.py b.py", "git rm calc.py"])
def test_the_refusal_of_a_move_or_deletion_names_the_plain_commands(run, command):
    output, status = run(command)
    assert status == 1 and {"mv", "rm"} <= set(output.replace(".", "").split())


def test_the_protection_outlives_a_sweep_of_the_temporary_folder(run, tmp_path):
    assert run(f"rm -rf $TMPDIR {tmp_path}/tmp/*; git stash")[1] == 1


def test_a_repository_below_a_plain_folder_is_protected(busy):
    with closing(Shell(busy.path.parent)) as shell:
        protect_git(shell)
        assert shell.run("git -C repo stash")[1] == 1 and shell.run("git -C repo log")[1] == 0


def test_a_plain_shell_has_plain_git(repo):
    with closing(Shell(repo.path)) as shell:
        assert shell.run("git tag mine") == ("", 0) and repo.git("tag") == "mine\n"


@pytest.mark.parametrize("source_only", [True, False])
def test_an_index_that_a_commit_hook_passes_on_is_left_alone(
    busy, attempt, monkeypatch, source_only
):
    before = contents_of(busy.path / ".git")
    monkeypatch.setenv("GIT_INDEX_FILE", str(busy.path / ".git/index"))
    elsewhere = bash("cd $TMPDIR && git init -q && touch f && git add f")
    assert attempt(FIX, elsewhere, source_only=source_only).changed == ["calc.py"]
    assert contents_of(busy.path / ".git") == before


def test_the_repository_above_a_submodule_is_protected(busy):
    with closing(Shell(busy.path / "lib")) as shell:
        protect_git(shell)
        assert shell.run("cd .. && git checkout .")[1] == 1
    assert busy.read("sub/file") == "uncommitted\n"


@pytest.mark.parametrize(
    "making",
    ["git init -q .tox/r && cd .tox/r", "git -C .tox/r init -q --template=; cd .tox/r"]
    + ["cd .tox/r && git init -qb main", "git clone -q . .tox/r && cd .tox/r"],
)
def test_a_repository_that_a_test_makes_in_the_workspace_has_plain_git(repo, making):
    with closing(Shell(repo.path)) as shell:
        protect_git(shell)
        command = f"sleep .1; mkdir -p .tox/r; {making} && touch f && git add f && git status -s"
        assert shell.run(command) == ("A  f", 0)


def test_a_bulk_sed_unlocks_no_repository(repo):
    repo.git("clone", "-q", ".", "nested")
    repo.write({"calc.py": "# mine\n", "nested/calc.py": "# mine\n"})
    with closing(Shell(repo.path)) as shell:
        protect_git(shell)
        shell.run("sleep .1; find . -type f -exec sed -i s/old_name/new_name/ {} +")
        shell.run("git checkout .; git -C nested checkout .")
    assert repo.read("calc.py") == repo.read("nested/calc.py") == "# mine\n"


def test_the_users_own_bash_env_is_still_read(repo, monkeypatch):
    repo.write({"my env": "GREETING=hello"})
    monkeypatch.setenv("BASH_ENV", str(repo.path / "my env"))
    with closing(Shell(repo.path)) as shell:
        protect_git(shell)
        assert shell.run("echo $GREETING") == ("hello", 0)
