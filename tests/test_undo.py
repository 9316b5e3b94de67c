"""In everyday use the agent changes no file itself, and its undo brings every old file back."""

import errno
import os
import random
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
from scripted import Raw, bash, edit, write
from support import BUGGY, FIX, FIXED, STOP, contents_of, kept, undo

PLAIN = ["calc.py", "pkg/a.py", "pkg/it's b.py", "staged.py", "notes.txt", "new/draft.py", "logo"]
UNTRUE_IN_GIT = ["my.db", "data/cache.db", "study.nb", "pkg/run.bat"]  # ignored, filtered or CRLF
NAMES = PLAIN + UNTRUE_IN_GIT
COMMANDS = [
    "echo 'x = 2' >> {a}",
    "echo 'def (' > {a}",
    r"printf '\0\377\r\n' > {a}",
    "printf 'no end ' > {a}",
    ": > {a}",
    "rm -f {a}",
    "mv {a} {b}",
    "mv {a} moved",
    "cp {a} {b}",
    "ln -sf calc.py link; rm -f {a}; ln -s nowhere {a}",
    "chmod +x {a}",
    "(cat {a}; echo more) > edited.tmp && mv edited.tmp {a}",
    "rm -rf pkg",
    "rm -r data",
    "sed -i 's/own/old/; /^out/d' {a}",
    "sed -i 's/\\r//' *.nb */*.bat *.db",
    "cd data && echo row >> cache.db",
    # These name no file.
    "find . -type f -not -path './.git/*' -exec sed -i 's/own/old/' {{}} +",
    "grep -rlZ own --exclude-dir=.git . | xargs -0 -r truncate -s 3",
    'for file in */*; do echo 1 >> "$file"; done',
    "find . -type f -not -path './.git/*' -size +0 | sort | head -3 | xargs -d '\n' rm",
    "chmod -R g+w *",
    "touch *",
    "mkdir -p tests; echo > tests/test_new.py",
    "echo '*' > .gitignore",
    "rm .gitignore",
    "rm -rf $TMPDIR",
    "git stash -u",
    "git stash pop",
    "git checkout -- {a}",
    "git reset --hard",
    "git clean -fdx",
    "git add -A; git commit -m x",
    "git status; git diff",
]
ENDINGS = [["DONE"], [STOP], [Raw(413)] * 30]
SETTINGS = [
    ("core.splitIndex", "true"),
    ("core.safecrlf", "true"),
    ("diff.noprefix", "true"),
    ("apply.whitespace", "fix"),
    ("color.ui", "always"),
    ("status.showUntrackedFiles", "no"),
]


def fill_with_a_users_work(repo, chance):
    for setting in chance.sample(SETTINGS, 2):
        repo.git("config", *setting)
    repo.commit({".gitignore": "*.db\n", "pkg/a.py": "a = 1\n", "pkg/it's b.py": "b = 1 \r\n"})
    repo.write({"pkg/a.py": "# put aside\n"})
    repo.git("stash", "-q")
    repo.write({"staged.py": "# staged\n", "logo": "\0\1"})
    repo.git("add", "staged.py")
    repo.git("config", "filter.strip.clean", "sed /^out/d")
    repo.write({".git/info/attributes": "*.nb filter=strip\n*.bat text=auto\n"})
    for name in chance.sample(PLAIN, 4) + UNTRUE_IN_GIT:
        repo.write({name: f"# the user's own {name}\t\r\nout = 1\r\n# without an end"})
        (repo.path / name).chmod(chance.choice([0o600, 0o640, 0o755]))


def random_step(chance):
    a, b = chance.sample(NAMES, 2)
    command = chance.choice(COMMANDS).format(a=shlex.quote(a), b=shlex.quote(b))
    return chance.choice([write(a, "y = 1\n"), edit("own", "old", a), *[bash(command)] * 4])


def state_of(folder):
    """Each file's bytes, or where it leads, and its mode."""
    return {
        name: (data, (folder / name).lstat().st_mode) for name, data in contents_of(folder).items()
    }


class User:
    """Saves files between the calls, and remembers every version that must not be lost."""

    def __init__(self, repo, chance):
        self.repo, self.chance = repo, chance
        self.originals = state_of(repo.path)
        self.on_top = {}  # the newest saves of files that the run had changed
        self.last_seen = {}

    def before(self, step):
        def look_and_save(request):
            if self.chance.random() < 0.4:
                self.save(self.chance.choice([*NAMES, "idea.txt"]))
            self.last_seen = state_of(self.repo.path)
            return step

        return look_and_save

    def save(self, name):
        is_untouched = state_of(self.repo.path).get(name) == self.originals.get(name)
        (self.repo.path / name).unlink(missing_ok=True)
        self.repo.write({name: f"# my own, typed during the run: {self.chance.random()}\n"})
        (self.originals if is_untouched else self.on_top)[name] = state_of(self.repo.path)[name]


@pytest.mark.parametrize("seed", range(int(os.getenv("UNDO_SEEDS", "40"))))
@pytest.mark.parametrize("is_in_git", [True, False])
def test_no_run_loses_a_users_work(repo, notices, attempt, seed, is_in_git):
    chance = random.Random(f"{seed} {is_in_git}")
    fill_with_a_users_work(repo, chance)
    if not is_in_git:
        shutil.rmtree(repo.path / ".git")
    user = User(repo, chance)
    steps = [random_step(chance) for _ in range(chance.randint(1, 8))]
    result = attempt(*map(user.before, [*steps, bash("true")]), *chance.choice(ENDINGS))
    left = state_of(repo.path)
    assert left == user.last_seen

    # Each changed file is in the patch or set aside, and each of the user's versions is somewhere.
    changed = {name for name, state in user.originals.items() if left.get(name) != state}
    aside = changed - set(result.changed)
    assert aside <= left.keys() - ({"calc.py", "pkg/a.py", "staged.py"} if is_in_git else set())
    for name in changed:
        assert name in "".join(notices)
        assert (
            kept(notices, "aside" if name in aside else "before")[name] == user.originals[name][0]
        )
    for name, state in user.on_top.items():
        assert left.get(name) == state or kept(notices, "yours")[name] == state[0]

    # The user edits on, perhaps in a file that the run has changed.
    mine = chance.sample(sorted(name for name in NAMES if name in user.originals), seed % 3)
    for name in mine:
        (repo.path / name).unlink(missing_ok=True)
        repo.write({name: "typed after the run\n"})
    expected = state_of(repo.path)

    # The rest of the patch goes back. Every other file stays, .git and the new ones among them.
    skipped = (changed - aside) & {*mine, *user.on_top}
    expected |= {name: user.originals[name] for name in changed - aside - skipped}
    for _ in range(2):
        assert undo(result).returncode == (1 if skipped else 0)
        assert state_of(repo.path) == expected


def test_the_undos_folder_is_private_and_shows_the_whole_change(repo, notices, attempt):
    result = attempt(FIX, bash("echo 'x = 1' > new.py"))
    folder = Path(shlex.split(result.undo)[-1]).parent
    assert contents_of(folder / "before") == {"calc.py": BUGGY.encode()}
    assert contents_of(folder / "after") == {"calc.py": FIXED.encode(), "new.py": b"x = 1\n"}
    assert folder.stat().st_mode & 0o077 == 0 and result.undo in notices[-1]


def test_the_undo_names_what_it_skips(repo, attempt):
    result = attempt(FIX)
    repo.write({"calc.py": "# mine\n"})
    done = undo(result)
    assert done.returncode == 1 and "calc.py" in done.stderr


def test_the_undo_names_the_new_files_and_speaks_even_with_nothing_to_do(attempt):
    assert "new.py" in undo(attempt(FIX, bash("touch new.py"))).stdout
    result = attempt(bash("echo >> calc.py"))
    first, second = undo(result), undo(result)
    assert "calc.py" in first.stdout and "calc.py" not in second.stdout
    assert second.returncode == 0 and second.stdout


def test_the_end_sorts_the_files_and_shows_this_runs_change_alone(repo, notices, attempt):
    repo.commit({"gone.txt": "bye\n", "other.py": ""})
    repo.write({"other.py": "# uncommitted\n", "calc.py": f"# uncommitted\n{BUGGY}"})
    result = attempt(edit("-", "+"), bash("rm gone.txt; echo hello > made.txt"))
    lines = "\n".join(notices).lower().splitlines()
    for kind, name in [("changed", "calc.py"), ("new", "made.txt"), ("deleted", "gone.txt")]:
        assert any(line.startswith(kind) and line.endswith(f": {name}") for line in lines)
    shown = subprocess.getoutput(notices[-2].splitlines()[-1]).splitlines()
    changes = [line for line in shown if line[0] in "+-" and line[1] != line[0]]
    assert changes == ["-    return a - b", "+    return a + b", "-bye", "+hello"]
    assert notices[-1].splitlines()[-1] == result.undo


@pytest.mark.parametrize("place", ["outside git", "nested repository", "overlooked", "large"])
def test_what_the_editor_changes_comes_back_where_git_does_not_look(repo, attempt, place):
    name, text = "sub/conf.txt", "mine\n" + "x" * 3_000_000 * (place == "large")
    repo.write({name: text})
    if place == "outside git":
        shutil.rmtree(repo.path / ".git")
    if place == "nested repository":
        repo.git("init", "-q", "sub")
    if place == "overlooked":
        repo.commit({name: "shared\n"})
        repo.git("update-index", "--skip-worktree", name)
        repo.write({name: text})
    result = attempt(edit("mine", "gone", name))
    assert result.changed == [name] and undo(result).returncode == 0 and repo.read(name) == text


@pytest.mark.parametrize("ending", [[], [STOP]])
def test_a_file_that_was_moved_to_the_scratch_folder_is_kept_and_named(
    repo, tmp_path, notices, attempt, ending
):
    repo.commit({".gitignore": "*.db\n"})
    repo.write({"my.db": "rows"})
    attempt(bash("mv my.db $TMPDIR"), *ending)
    (kept,) = (tmp_path / "tmp").glob("*/my.db")
    assert kept.read_text() == "rows" and str(kept.parent) in "".join(notices)


@pytest.mark.parametrize("swap", ["ln -sf ../notes/a pkg/a", "rm -r pkg; ln -s notes pkg"])
def test_the_undo_writes_through_no_link(repo, attempt, swap):
    repo.write({"pkg/a": "old\n", "notes/a": "my only notes\n"})
    undo(attempt(bash(swap)))
    assert repo.read("notes/a") == "my only notes\n"


def test_there_is_no_undo_if_only_new_files_were_made(tmp_path, attempt):
    result = attempt(bash("echo > new.py"))
    assert (result.changed, result.undo) == (["new.py"], "")
    assert not any((tmp_path / "tmp").iterdir())


@pytest.mark.parametrize("swap", ["rm b; mkdir b; echo > b/new", "rm -r d; echo > d"])
def test_a_folder_in_a_files_place_does_not_block_the_rest(repo, attempt, swap):
    repo.write({"a": "a\n", "b": "b\n", "d/file": "d\n", "z": "z\n"})
    assert undo(attempt(bash(f"echo changed | tee a z; {swap}"))).returncode == 1
    assert (repo.read("a"), repo.read("z")) == ("a\n", "z\n")


def test_a_source_file_beside_a_large_untracked_folder_comes_back(repo, attempt):
    repo.write({f"venv/m{n}.py": "" for n in range(1100)} | {"app.py": "# mine\n"})
    result = attempt(bash("rm app.py"))
    assert result.changed == ["app.py"] and undo(result).returncode == 0
    assert repo.read("app.py") == "# mine\n"


def test_the_undo_of_a_subfolder_leaves_the_rest_of_the_repository(repo, attempt):
    repo.write({"sub/calc.py": "# mine\n"})
    result = attempt(FIX, bash("echo '# saved' > ../calc.py"), workspace=repo.path / "sub")
    assert undo(result).returncode == 0
    assert (repo.read("sub/calc.py"), repo.read("calc.py")) == ("# mine\n", "# saved\n")


def test_a_merge_in_progress_is_undone_to_its_conflict(repo, attempt):
    repo.git("checkout", "-qb", "theirs")
    repo.commit({"calc.py": "theirs\n"})
    repo.git("checkout", "-q", "-")
    repo.commit({"calc.py": "ours\n"})
    with pytest.raises(subprocess.CalledProcessError):
        repo.git("merge", "theirs")
    before = contents_of(repo.path)
    assert undo(attempt(FIX)).returncode == 0 and contents_of(repo.path) == before


def test_a_script_that_a_command_made_is_not_the_users(repo, attempt):
    draft = [bash("echo 'x = 1' > repro.py"), edit("1", "2", "repro.py")]
    result = attempt(*draft, bash("rm repro.py"))
    assert (result.ok, result.changed, result.undo) == (False, [], "")
    assert undo(attempt(*draft, FIX)).returncode == 0 and repo.read("repro.py") == "x = 2\n"


def test_an_ignored_file_comes_back_even_if_gitignore_was_rewritten(repo, attempt):
    repo.write({".gitignore": ".env\n", ".env": "PORT=80\n"})
    assert undo(attempt(write(".gitignore", ""), edit("80", "81", ".env"))).returncode == 0
    assert repo.read(".env") == "PORT=80\n"


def test_old_versions_and_scratch_files_are_kept_even_if_the_disk_is_full(
    repo, tmp_path, notices, attempt, monkeypatch
):
    def no_room(*arguments, **names):
        raise OSError(errno.ENOSPC, "No space left on device")

    def fill_the_disk(request):
        monkeypatch.setattr(Path, "mkdir", no_room)
        monkeypatch.setattr(Path, "write_text", no_room)
        return "DONE"

    repo.write({"my.db": "rows"})
    attempt(FIX, bash("mv my.db $TMPDIR"), fill_the_disk)
    assert [file.read_text() for file in (tmp_path / "tmp").rglob("my.db")] == ["rows"]
    assert BUGGY.encode() in kept(notices, "").values()


@pytest.mark.parametrize("target", ["new", "$PWD/new"])
def test_a_folder_that_has_become_a_link_costs_only_its_own_files(repo, attempt, target):
    repo.commit({"lib/a.txt": "1\n"})
    done = undo(attempt(FIX, bash(f"mv lib new; ln -s {target} lib; echo 2 > new/a.txt")))
    assert done.returncode == 1 and "lib/a.txt" in done.stderr
    assert (repo.read("calc.py"), repo.read("new/a.txt")) == (BUGGY, "2\n")


@pytest.mark.parametrize("name", ["x" * 255, "two\nlines", "-n", "$(touch x)"])
def test_a_file_may_have_any_name(repo, attempt, name):
    repo.write({name: "mine"})
    assert undo(attempt(bash("rm ./*"))).returncode == 0 and repo.read(name) == "mine"


def test_a_folder_comes_back_with_its_mode(repo, attempt):
    repo.write({"keys/a/deploy": "mine"})
    modes = {repo.path / "keys": 0o750, repo.path / "keys/a": 0o700}
    for folder, mode in modes.items():
        folder.chmod(mode)
    assert undo(attempt(bash("rm -r keys"))).returncode == 0
    assert {folder: folder.stat().st_mode & 0o777 for folder in modes} == modes


def test_a_large_new_file_is_named_but_not_copied(attempt):
    result = attempt(FIX, bash("head -c 3000000 /dev/zero > dump.bin"))
    folder = Path(shlex.split(result.undo)[-1]).parent
    assert list(contents_of(folder / "after")) == ["calc.py"] and "dump.bin" in undo(result).stdout
