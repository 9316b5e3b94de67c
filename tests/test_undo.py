"""In everyday use the agent changes no file itself, and its undo takes the whole patch back."""

import errno
import os
import random
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from scripted import Raw, bash, edit, write
from support import (
    BUGGY,
    FIX,
    FIXED,
    ROOT,
    STOP,
    contents_of,
    kept,
    moved_out,
    run,
    saving,
    tree_of,
    undo,
)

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
    # These move things, and make folders and links.
    "mkdir -p src && mv pkg data src/",
    "mkdir -p deep/er && mv {a} deep/er/",
    "mkdir calc && mv calc.py calc/__init__.py && echo >> calc/__init__.py",
    "mv {a} moved && mkdir {a} && mv moved {a}/first",
    "mv pkg lib && ln -s lib pkg",
    "rm -r data; echo > data",
    "mkdir -p made/empty; rmdir empty",
    "ln -f {a} {b}",
    "ln -s {a} shortcut",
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
    (repo.path / "empty").mkdir(mode=0o750)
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
        if self.type_into(name, f"# my own, typed during the run: {self.chance.random()}\n"):
            saves = self.originals if is_untouched else self.on_top
            saves[name] = state_of(self.repo.path)[name]

    def type_into(self, name, text):
        """The user saves nothing where the run has put a folder, or has taken one away."""
        file = self.repo.path / name
        if file.is_dir() or file.parent.is_symlink() or not file.parent.is_dir():
            return False
        file.unlink(missing_ok=True)
        return bool(file.write_text(text))


@pytest.mark.parametrize("seed", range(int(os.getenv("UNDO_SEEDS", "40"))))
@pytest.mark.parametrize("is_in_git", [True, False])
def test_no_run_loses_a_users_work(repo, notices, attempt, seed, is_in_git):
    chance = random.Random(f"{seed} {is_in_git}")
    fill_with_a_users_work(repo, chance)
    if not is_in_git:
        shutil.rmtree(repo.path / ".git")
    user = User(repo, chance)
    folders = {name: state for name, state in tree_of(repo.path).items() if state[0] is None}
    steps = [random_step(chance) for _ in range(chance.randint(1, 8))]
    print(*(step.calls for step in steps), sep="\n")  # Pytest shows them after a failure.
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

    if not result.undo:
        assert not result.changed
        return

    # The user edits on, perhaps in a file that the run has changed.
    chosen = chance.sample(sorted(name for name in NAMES if name in user.originals), seed % 3)
    mine = {name for name in chosen if user.type_into(name, f"{name}, typed after the run\n")}
    before_undo = tree_of(repo.path)
    first = folders | user.originals | {name: before_undo[name] for name in mine - changed}

    # Either the undo changes nothing, or all is as at first but for what it names.
    done = undo(result)
    if done.returncode:
        assert done.returncode == 1 and tree_of(repo.path) == before_undo
        # A new hard link has its file's old time, so it stays, and may be in an old file's way.
        assert mine or user.on_top or "ln -f" in str(steps), done.stderr
        assert not (repo.path / ".undone").exists()
        done = undo(result, "--force")
    last = tree_of(repo.path)
    differing = {name for name in first | last if first.get(name) != last.get(name)}
    named = "\n".join(line for line in done.stdout.splitlines() if line.startswith("Left"))
    assert done.returncode == 0, done.stderr
    for name in differing:
        is_folder = name in last and last[name][0] is None
        assert (f"{name}/" if is_folder else repr(name)) in named or repr(name) in named
    assert differing & set(result.changed) & user.originals.keys() <= mine | user.on_top.keys()

    # Nothing that the user has typed is gone, and a second undo has nothing to do.
    for name in mine | user.on_top.keys() & before_undo.keys():
        if before_undo[name][0] is not None and (name in mine or left[name] == user.on_top[name]):
            assert before_undo[name][0] in contents_of(repo.path).values()
    undo(result)
    assert tree_of(repo.path) == last


def test_the_undos_folder_is_private_and_shows_the_whole_change(repo, notices, attempt):
    result = attempt(FIX, bash("echo 'x = 1' > new.py"))
    folder = Path(shlex.split(result.undo)[-1]).parent
    assert contents_of(folder / "before") == {"calc.py": BUGGY.encode()}
    assert contents_of(folder / "after") == {"calc.py": FIXED.encode(), "new.py": b"x = 1\n"}
    assert folder.stat().st_mode & 0o077 == 0 and result.undo in notices[-1]


JOBS = {
    "package": "mkdir calc && mv calc.py calc/__init__.py && echo 'x = 1' >> calc/__init__.py",
    "only new files": "mkdir -p docs/deep && echo a > docs/deep/a.md",
    "move to src": "mkdir src && mv app src/ && python -m compileall -q src; touch src/.DS_Store",
    "moved and made executable": "mkdir bin && mv app/main.py bin/run && chmod +x bin/run",
    "file becomes a folder": "mv notes n && mkdir notes && mv n notes/first",
    "folder becomes a file": "rm -r app; echo > app",
    "folder becomes a link": "mv app new; ln -s new app; echo 2 > new/main.py",
    "empty folder goes": "rmdir app/logs",
    "folder is made anew": "rm -r app; mkdir app",
    "hard link": "ln -f notes app/main.py",
}


@pytest.mark.parametrize("is_in_git", [True, False])
@pytest.mark.parametrize("command", JOBS.values(), ids=JOBS)
def test_a_job_is_undone_whole(repo, attempt, command, is_in_git):
    repo.commit({".gitignore": ".env\n", "app/main.py": "x = 1\n", "app/logo": "\0", "notes": "1"})
    repo.write({"app/.env": "mine", "notes": "1 and mine"})
    (repo.path / "app/logs").mkdir()
    (repo.path / "app").chmod(0o700)
    status = repo.git("status", "--short")
    if not is_in_git:
        shutil.rmtree(repo.path / ".git")
    before = tree_of(repo.path)
    result = attempt(bash(command))
    first, second = undo(result), undo(result)
    assert (first.returncode, second.returncode) == (0, 0) and tree_of(repo.path) == before
    assert second.stdout.splitlines() == first.stdout.splitlines()[-1:]
    assert not is_in_git or repo.git("status", "--short") == status


def test_a_new_file_is_named_and_kept_in_the_workspace(repo, attempt):
    done = undo(attempt(write("docs/new.md", "the model's"), write(".gitignore", "!*")))
    assert moved_out(repo.path) == {"docs/new.md": b"the model's", ".gitignore": b"!*"}
    assert "docs/new.md" in done.stdout and not repo.git("status", "--short")


@pytest.mark.parametrize("touched", ["calc.py", "new.py", "gone.py"])
def test_an_obstacle_stops_the_whole_undo_and_force_keeps_the_users_version(repo, attempt, touched):
    repo.commit({"use.py": "add(2, 3)\n", "gone.py": ""})
    before = tree_of(repo.path)
    result = attempt(bash("sed -i s/add/plus/ calc.py use.py; echo > new.py; rm gone.py"))
    repo.write({touched: "# mine\n"})
    later = tree_of(repo.path)
    done = undo(result)
    assert done.returncode == 1 and tree_of(repo.path) == later
    assert touched in done.stderr and "use.py" not in done.stderr and "--force" in done.stderr
    assert undo(result, "--force").returncode == 0 and tree_of(repo.path) == before
    assert moved_out(repo.path)[touched] == b"# mine\n"


def test_force_also_keeps_a_save_that_the_run_has_overwritten(repo, attempt):
    result = attempt(FIX, saving(repo, {"calc.py": "# mine"}, bash("echo > calc.py")))
    assert [undo(result, flag).returncode for flag in ("", "--force")] == [1, 0]
    assert repo.read("calc.py") == BUGGY and b"# mine" in moved_out(repo.path).values()


def test_a_users_file_in_an_old_files_place_is_an_obstacle(repo, attempt):
    result = attempt(bash("rm calc.py; mkdir calc.py; echo > calc.py/new"))
    repo.write({"calc.py/mine": "mine"})
    assert undo(result).returncode == 1 and repo.read("calc.py/mine") == "mine"
    assert undo(result, "--force").returncode == 0 and repo.read("calc.py") == BUGGY
    assert moved_out(repo.path) == {"calc.py/mine": b"mine", "calc.py/new": b"\n"}


@pytest.mark.parametrize(("flag", "status"), [("--help", 0), ("--dry", 2), ("--f", 2), ("x", 2)])
def test_help_and_unknown_flags_undo_nothing(repo, attempt, flag, status):
    assert undo(attempt(FIX), flag).returncode == status and repo.read("calc.py") == FIXED


@pytest.mark.parametrize("is_during_the_run", [True, False])
def test_a_save_of_the_same_bytes_is_no_obstacle(repo, attempt, is_during_the_run):
    same = {"calc.py": FIXED}
    result = attempt(FIX, saving(repo, same if is_during_the_run else {}, bash("ls")))
    repo.write(same)
    assert undo(result).returncode == 0 and repo.read("calc.py") == BUGGY


@pytest.mark.parametrize("is_during_the_run", [True, False])
@pytest.mark.parametrize(
    ("name", "is_old", "is_named"),
    [("dev.log", True, True), ("junit.xml", True, False), ("junit.xml", False, True)]
    + [("results.txt", False, False)],
)
def test_output_that_is_written_again_stays_and_is_no_obstacle(
    repo, attempt, script, name, is_old, is_named, is_during_the_run
):
    repo.write({name: "old"} if is_old else {})
    writing = (bash if is_named else script)(f"echo call > {name}")
    result = attempt(writing, saving(repo, {name: "later"} if is_during_the_run else {}, FIX))
    repo.write({name: "later"})
    done = undo(result)
    assert (done.returncode, repo.read("calc.py")) == (0, BUGGY)
    assert repo.read(name) == "later" and name in done.stdout


@pytest.mark.parametrize("is_during_the_run", [True, False])
@pytest.mark.parametrize("name", ["draft.py", "migration.py"])
def test_source_that_no_call_named_is_not_taken_for_output(
    repo, attempt, script, name, is_during_the_run
):
    repo.write({"draft.py": "add(2, 3)\n"})
    mine, job = {name: "# mine\n"}, script("sed -i s/add/plus/ *.py; echo > migration.py")
    result = attempt(job, saving(repo, mine if is_during_the_run else {}, "DONE"))
    repo.write(mine)
    assert undo(result).returncode == 1


@pytest.mark.parametrize("way", ["saved during a call", "moved in", "binary", "only the model's"])
def test_what_an_old_version_replaces_is_kept_if_it_may_be_the_users(
    repo, tmp_path, attempt, script, way
):
    (tmp_path / "download").write_text("mine = 1")
    os.utime(tmp_path / "download", (1, 1))
    steps = {
        "saved during a call": script("echo '# mine' >> calc.py"),
        "moved in": bash("mv ../download calc.py"),
        "binary": bash(r"printf '\0mine' >> calc.py"),
        "only the model's": bash("echo >> calc.py"),
    }
    assert undo(attempt(FIX, steps[way])).returncode == 0 and repo.read("calc.py") == BUGGY
    is_kept = b"mine" in moved_out(repo.path).get("calc.py", b"")
    assert is_kept == (repo.path / ".undone").exists() == (way != "only the model's")


def test_a_program_that_is_running_goes_back(repo, attempt):
    repo.commit({"sleep": "#!/bin/sh\n"})
    result = attempt(FIX, bash(f"cp {shutil.which('sleep')} sleep"))
    with subprocess.Popen([repo.path / "sleep", "60"]) as running:
        done = undo(result)
        running.kill()
    assert (done.returncode, repo.read("sleep")) == (0, "#!/bin/sh\n")


@pytest.mark.parametrize("making", [r"printf '\0' > new/file", "mv ../download new/file"])
def test_a_new_file_that_may_be_the_users_stays_and_is_named(
    repo, tmp_path, attempt, script, making
):
    (tmp_path / "download").write_text("mine")
    os.utime(tmp_path / "download", (1, 1))
    whole, partial = undo(attempt(FIX)), undo(attempt(FIX, script(f"mkdir new; {making}")))
    assert (partial.returncode, repo.read("calc.py")) == (0, BUGGY)
    assert (repo.path / "new/file").exists() and "new/file" in partial.stdout
    assert whole.stdout.splitlines()[-1] != partial.stdout.splitlines()[-1]


def test_a_set_aside_file_is_named_with_its_old_version_until_that_is_back(repo, attempt, script):
    repo.write({"data": "\0old"})
    result = attempt(FIX, script("echo >> data"))
    old_version = Path(shlex.split(result.undo)[-1]).parent / "aside/data"
    assert str(old_version) in undo(result).stdout
    shutil.copy(old_version, repo.path)
    assert "data" not in undo(result).stdout


def test_a_moved_repository_is_not_parted_from_its_files(repo, attempt):
    repo.write({"web/app.js": "x"})
    repo.git("init", "-q", "web")
    result = attempt(FIX, bash("mv web frontend"))
    done = undo(result)
    assert done.returncode == 1 and "frontend" in done.stderr and repo.read("calc.py") == FIXED
    (repo.path / "frontend").rename(repo.path / "web")
    assert undo(result).returncode == 0 and repo.read("calc.py") == BUGGY


def test_what_the_user_builds_in_a_new_folder_is_no_obstacle(repo, attempt):
    repo.commit({"app/main.py": "x = 1\n"})
    result = attempt(bash("mkdir src; mv app src/"))
    repo.write({"src/app.egg-info/PKG-INFO": ""})
    done = undo(result)
    assert done.returncode == 0 and "'src'" in done.stdout and repo.read("app/main.py") == "x = 1\n"


def test_a_lost_folder_that_was_not_watched_is_named(repo, attempt):
    repo.write({"node_modules/a.js": "x"})
    done = undo(attempt(FIX, bash("rm -r node_modules; mkdir .venv; touch .venv/pyvenv.cfg")))
    assert done.returncode == 0 and "node_modules" in done.stdout and ".venv" in done.stdout


def undo_as_owner(result):
    """Root may write anywhere, so it gives that right up."""
    if os.getuid() == 0 and not shutil.which("setpriv"):
        pytest.skip("root cannot give up its rights here")
    limits = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override"]
    command = (limits if os.getuid() == 0 else []) + shlex.split(result.undo)
    return subprocess.run(command, capture_output=True, text=True)


def test_a_read_only_file_goes_back(repo, attempt):
    (repo.path / "calc.py").chmod(0o444)
    before = tree_of(repo.path)
    assert undo_as_owner(attempt(bash("sed -i s/-/+/ calc.py"))).returncode == 0
    assert tree_of(repo.path) == before


def test_a_folder_that_may_not_be_written_is_an_obstacle(repo, attempt):
    done = undo_as_owner(attempt(FIX, bash("mkdir out; echo > out/new; chmod a-w out")))
    assert done.returncode == 1 and "out/new" in done.stderr and repo.read("calc.py") == FIXED


def test_a_long_undo_shows_its_progress_and_ctrl_c_does_not_cut_it(repo, attempt):
    repo.write({f"src/{n}": "old\n" for n in range(2500)})
    before = tree_of(repo.path)
    result = attempt(bash("sed -i s/old/new/ src/*"))
    pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    with subprocess.Popen(shlex.split(result.undo), **pipes) as process:
        assert any(b"back" in line for line in process.stderr)
        process.send_signal(signal.SIGINT)
        process.communicate()
    assert tree_of(repo.path) == before


def test_a_huge_file_goes_back_and_stays_back(repo, attempt):
    with open(repo.path / "huge", "wb") as file:
        file.truncate(101_000_000)
    result = attempt(bash("echo more >> huge"))
    assert [undo(result).returncode for _ in range(2)] == [0, 0]
    assert (repo.path / "huge").stat().st_size == 101_000_000


def test_the_undo_needs_no_copy_of_the_new_versions(repo, attempt):
    result = attempt(FIX, write("new.py"))
    shutil.rmtree(Path(shlex.split(result.undo)[-1]).with_name("after"))
    assert undo(result).returncode == 0 and not repo.git("status", "--short")


def test_an_old_version_that_was_cleaned_away_is_an_obstacle(repo, attempt):
    repo.commit({"notes": "mine"})
    result = attempt(FIX, bash("rm notes"))
    Path(shlex.split(result.undo)[-1]).with_name("before").joinpath("notes").unlink()
    assert undo(result).returncode == 1 and repo.read("calc.py") == FIXED


@pytest.mark.parametrize("is_pasted", [False, True])
def test_the_undo_works_after_the_model_has_edited_the_agent_itself(server, repo, is_pasted):
    source = (ROOT / "agent.py").read_text()
    if is_pasted:
        source = source.partition("# ==== Contest")[0].replace("# ==== ", "# ")
        source += "import sys; print(solve('Go').undo, file=sys.stderr)"
    repo.commit({"mine.py": source})
    server.play(bash("echo 'x = 1' > mine.py"))
    done = run(repo.path / "mine.py", "--task", "Go", cwd=repo.path)
    script = shlex.split(done.stderr.splitlines()[-1])[-1]
    subprocess.run([sys.executable, "-IS", script], check=True)  # This Python has no httpx.
    assert repo.read("mine.py") == source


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
    before = tree_of(repo.path)
    assert undo(attempt(FIX)).returncode == 0 and tree_of(repo.path) == before


def test_a_script_that_a_command_made_is_not_the_users(repo, attempt):
    draft = [bash("echo 'x = 1' > repro.py"), edit("1", "2", "repro.py")]
    result = attempt(*draft, bash("rm repro.py"))
    assert (result.ok, result.changed, result.undo) == (False, [], "")
    assert undo(attempt(*draft, FIX)).returncode == 0
    assert moved_out(repo.path)["repro.py"] == b"x = 2\n"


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


@pytest.mark.parametrize(("old", "mine"), [(0o755, 0o700), (0o700, 0o755)])
def test_a_folder_that_the_user_has_made_again_stays_private(repo, attempt, old, mine):
    repo.write({"keys/deploy": "mine"})
    folder = repo.path / "keys"
    folder.chmod(old)
    result = attempt(bash("rm -r keys"))
    folder.mkdir()
    folder.chmod(mine)
    assert undo(result).returncode == 0 and folder.stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize("command", ["ln -f a b", "echo >> b"])
def test_the_undo_writes_through_no_hard_link_but_the_files_own(repo, tmp_path, attempt, command):
    repo.write({"a": "A", "b": "B"})
    os.link(repo.path / "b", tmp_path / "twin")
    assert undo(attempt(bash(command))).returncode == 0
    assert (repo.read("a"), repo.read("b"), (tmp_path / "twin").read_text()) == ("A", "B", "B")


def test_a_large_new_file_is_named_but_not_copied(attempt):
    result = attempt(FIX, bash("head -c 3000000 /dev/zero > dump.bin"))
    folder = Path(shlex.split(result.undo)[-1]).parent
    assert list(contents_of(folder / "after")) == ["calc.py"] and "dump.bin" in undo(result).stdout
