"""Which files an everyday run watches and copies, whose change each is, and what is set aside."""

import itertools
import os
import resource
import shutil
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing, contextmanager

import pytest
from scripted import bash, edit, write
from support import (
    BREAK,
    BUGGY,
    FIX,
    STOP,
    contents_of,
    eventually,
    kept,
    moved_out,
    run,
    saving,
    tree_of,
    undo,
)

SECRETS = [".env", "conf/.env", "conf/my notes.txt", "conf/[id].txt"]
NOTEBOOK = "x = 1\nout: three hours of work\n"


@pytest.fixture(params=["ignored", "outside git"])
def unlisted(request, repo):
    """A workspace in which git lists none of the files that a test adds."""
    repo.write({".git/info/exclude": "*\n"})
    if request.param == "outside git":
        shutil.rmtree(repo.path / ".git")
    return repo


def line_with(notices, name):
    (line,) = (notice for notice in notices if name in notice)
    return line


# What goes back


@pytest.mark.parametrize(
    "command",
    [
        "cp calc.py .env",
        "echo x>.env",
        "dd if=calc.py of=.env",
        "cp conf/.env .",
        "mv .env{,.bak}",
        "ln -sf calc.py link",
        "chmod 777 .env",
        r"echo > conf/my\ notes.txt",
        "echo > 'conf/[id].txt'",
        "sed -i s/mine/lost/ conf/*.txt",
        """python -c "open('conf/my notes.txt', 'w')" """,
        "rm -rf conf",
        "find conf -type f -delete",
        "mv conf old",
    ],
)
def test_what_a_command_names_or_deletes_comes_back(unlisted, attempt, command):
    unlisted.write({name: f"mine in {name}\n\0" for name in SECRETS})
    (unlisted.path / "link").symlink_to(".env")
    before = contents_of(unlisted.path)
    result = attempt(bash(command))
    assert set(result.changed) & {*SECRETS, "link"} and undo(result).returncode == 0
    assert before.items() <= contents_of(unlisted.path).items()


@pytest.mark.parametrize("is_in_git", [True, False])
def test_text_that_no_call_names_comes_back(repo, attempt, script, is_in_git):
    repo.write({f"src/m{n}.txt": "old\n" for n in range(1100)})
    if not is_in_git:
        shutil.rmtree(repo.path / ".git")
    before = tree_of(repo.path)
    result = attempt(script("sed -i 's/old/new/; s/-/*/' src/* calc.py"), edit("*", "+"))
    assert len(result.changed) == 1101 and undo(result).returncode == 0
    assert tree_of(repo.path) == before


@pytest.mark.parametrize("command", ["sed -i s/1/2/", "sed -i /out/d", r"sed -i 's/$/\r/'", "rm"])
def test_gits_filters_and_line_ends_play_no_part(repo, attempt, script, command):
    repo.git("config", "filter.strip.clean", "sed /^out:/d")
    repo.commit({".gitattributes": "*.nb filter=strip text=auto\n", "study.nb": NOTEBOOK})
    result = attempt(script(f"{command} study.nb"))
    assert result.changed == ["study.nb"] and undo(result).returncode == 0
    assert (repo.path / "study.nb").read_bytes() == NOTEBOOK.encode()


def test_a_tracked_binary_file_comes_back(repo, attempt, script):
    repo.commit({"logo": "\0old"})
    assert undo(attempt(script("echo >> logo"))).returncode == 0 and repo.read("logo") == "\0old"


def test_the_original_counts_even_if_the_run_stops_inside_a_command(unlisted, attempt):
    unlisted.write({"a.txt": "1 1\n", "b.txt": "mine\n"})
    last = bash(f"rm b.txt; {STOP.calls[0][1]['command']}")
    result = attempt(bash("sed -i s/1/2/ a.txt"), edit("1", "3", "a.txt"), last)
    assert result.changed == ["a.txt", "b.txt"] and undo(result).returncode == 0
    assert (unlisted.read("a.txt"), unlisted.read("b.txt")) == ("1 1\n", "mine\n")


def test_a_change_that_keeps_the_size_and_the_time_is_seen(repo, attempt):
    same_time = bash("cp -p calc.py $TMPDIR/a; sed -i s/-/+/ calc.py; touch -r $TMPDIR/a calc.py")
    assert undo(attempt(same_time)).returncode == 0 and repo.read("calc.py") == BUGGY


def test_what_the_check_changes_comes_back(repo, attempt):
    result = attempt(check="sed -i s/-/+/ calc.py")
    assert undo(result).returncode == 0 and repo.read("calc.py") == BUGGY


@pytest.mark.parametrize(
    ("making", "removing"),
    [
        ("echo 1 > sub/test.log", "rm sub/test.log"),
        ("sh build.sh", "rm -r build sub/report"),
        ("python -m py_compile calc.py", "rm -r __pycache__"),
        ("echo 1 > sub/a", ": > sub/a"),
    ],
)
def test_what_the_run_has_taken_back_itself_is_no_change(unlisted, attempt, making, removing):
    unlisted.write({"sub/a": "", "build.sh": "mkdir build; touch build/a.o sub/report"})
    unlisted.write({"__pycache__/old.pyc": ""})
    assert attempt(bash(making), FIX, bash(removing)).changed == ["calc.py"]


def test_a_named_new_file_is_a_change_and_moves_out(unlisted, attempt):
    result = attempt(FIX, bash("echo 1 > .env"), write(".env", "2"))
    assert result.changed == [".env", "calc.py"] and ".env" in undo(result).stdout
    assert moved_out(unlisted.path)[".env"] == b"2" and not (unlisted.path / ".env").exists()


# What is set aside


@pytest.mark.parametrize(("name", "old"), [(".env", "mine"), ("app.db", "\0rows"), ("app.db", "")])
def test_an_ignored_or_binary_file_that_no_call_names_is_set_aside(
    repo, notices, attempt, script, name, old
):
    repo.commit({".gitignore": ".env\n"})
    repo.write({name: old})
    result = attempt(bash(f"wc {name}"), script(rf"printf '\0new' > {name}"), bash("wc *"))
    assert (result.changed, result.undo, result.ok) == ([], "", False)
    assert kept(notices, "aside") == {name: old.encode()} and repo.read(name) == "\0new"
    assert name in notices[-1] and not any("none" in notice for notice in notices)


def test_a_build_crowds_out_neither_the_fix_nor_its_syntax_error(repo, notices, attempt, script):
    repo.commit({".gitignore": "build/\n"})
    repo.write({f"build/m{n}.py": "x = 1\n" for n in range(120)})
    result = attempt(script("sed -i s/1/2/ build/*; touch build/a_new.o"), BREAK, STOP)
    assert (result.changed, result.ok) == (["calc.py"], False)
    assert len({line_with(notices, name) for name in ("build/m0.py", "build/a_new.o")}) == 2
    assert not any("calc.py" in notice and "build/" in notice for notice in notices)
    done = undo(result)
    assert done.returncode == 0 and "build/m0.py" in done.stdout
    assert (repo.read("calc.py"), repo.read("build/m0.py")) == (BUGGY, "x = 2\n")


@pytest.mark.parametrize("command", ["rm -r build", "sed -i s/1/2/ build/*.py"])
def test_built_files_in_the_patch_do_not_use_up_the_checks(repo, attempt, command):
    repo.commit({".gitignore": "build/\n"})
    repo.write({f"build/m{n}.py": "x = 1\n" for n in range(120)})
    assert not attempt(bash(command), BREAK, STOP).ok


# Whose change it is


def test_what_the_user_saves_between_calls_is_no_change(repo, attempt):
    repo.commit({"notes.md": "1"})
    mine = {"notes.md": "1 2", "idea.md": "new"}
    result = attempt(FIX, saving(repo, mine, bash("true")), saving(repo, {"last.md": ""}, "DONE"))
    assert result.changed == ["calc.py"] and undo(result).returncode == 0
    assert {name: repo.read(name) for name in mine} == mine


@pytest.mark.parametrize("first", ["true", "touch .env"])
def test_the_users_newest_save_is_the_original(unlisted, attempt, first):
    unlisted.write({".env": "older"})
    result = attempt(bash(first), saving(unlisted, {".env": "saved"}, bash(": > .env")))
    assert undo(result).returncode == 0 and unlisted.read(".env") == "saved"


def test_a_file_that_both_have_changed_is_named_and_left(repo, notices, attempt):
    done = undo(attempt(FIX, saving(repo, {"calc.py": "# mine"}, bash("true"))))
    assert done.returncode == 1 and "calc.py" in done.stderr and repo.read("calc.py") == "# mine"
    assert kept(notices, "before") == {"calc.py": BUGGY.encode()} and not kept(notices, "yours")


def test_a_save_between_two_changes_of_the_run_is_kept_too(repo, notices, attempt, script):
    repo.write({"data": "\0old"})
    attempt(script("echo >> data"), saving(repo, {"data": "mine"}, script("rm data")))
    assert kept(notices, "before") == {"data": b"\0old"}
    assert kept(notices, "yours") == {"data": b"mine"}


def test_a_change_that_the_user_has_taken_back_is_none(repo, attempt):
    assert attempt(FIX, saving(repo, {"calc.py": BUGGY}, "DONE")).changed == []


def test_what_a_job_changes_between_calls_is_named_and_kept(repo, tmp_path, notices, attempt):
    def let_the_job_work(request):
        (tmp_path / "go").touch()
        assert eventually(lambda: repo.read("calc.py") == "# job\n")
        return "DONE"

    job = f"until [ -e {tmp_path}/go ]; do sleep .01; done; echo '# job' > calc.py"
    result = attempt(bash(f"({job}) &> /dev/null &"), let_the_job_work)
    assert result.changed == ["calc.py"] and undo(result).returncode == 1
    assert kept(notices, "before") == {"calc.py": BUGGY.encode()}


def test_a_file_that_appears_while_a_job_runs_stays_and_is_named(repo, attempt):
    done = undo(attempt(bash("sleep 60 &> /dev/null &"), saving(repo, {"made.py": ""}, FIX)))
    assert done.returncode == 0 and "made.py" in done.stdout and repo.read("made.py") == ""


@pytest.mark.parametrize("command", ["touch out/new{1..40}", "rm out/*"])
def test_a_stop_while_changes_are_noted_muddles_nothing(repo, attempt, monkeypatch, command):
    def stop_at_the_twentieth(name):
        if str(name).startswith("out/") and next(count) == 20:
            shutil.rmtree(repo.path / "out")  # A job's files may go when the job is killed.
            signal.raise_signal(signal.SIGTERM)
        return basename(name)

    def last_call(request):
        monkeypatch.setattr(os.path, "basename", stop_at_the_twentieth)
        return bash(command)

    count, basename = itertools.count(), os.path.basename
    result = attempt(FIX, bash("mkdir out; touch out/{1..40}"), last_call)
    assert (result.status, result.changed) == ("interrupted", ["calc.py"])
    assert undo(result).returncode == 0 and repo.read("calc.py") == BUGGY


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells us that it has ended")
def test_a_job_that_has_ended_is_none_even_if_nobody_has_reaped_it(repo, attempt):
    parent = "import os, time; child = os.fork() or os._exit(0); os.setsid()"
    parent += "; os.waitid(os.P_PID, child, os.WEXITED | os.WNOWAIT); print(); time.sleep(3)"
    leave_a_zombie = bash(f"read < <(python -c '{parent}')")
    assert attempt(leave_a_zombie, saving(repo, {"calc.py": "# mine"}, "DONE")).changed == []


def test_a_built_file_that_the_user_deletes_is_no_fix(repo, attempt, script):
    repo.write({"out.bin": "\0"})
    clean = (repo.path / "out.bin").unlink
    assert attempt(script("echo >> out.bin"), lambda request: clean() or "DONE").changed == []


# SQLite


APP = """import sqlite3, sys
database = sqlite3.connect("app.db", isolation_level=None)
database.execute("pragma journal_mode=wal")
database.execute("create table if not exists orders (item)")
database.executemany("insert into orders values (?)", [["tea"]] * int(sys.argv[1]))
print(flush=True)
sys.stdin.read()
database.close()"""


@contextmanager
def running_app(repo, rows):
    """It holds the database open, with its newest rows only in the -wal."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(["python", "-c", APP, str(rows)], cwd=repo.path, **pipes) as app:
        assert app.stdout.readline()
        yield


def run_app(repo, rows):
    subprocess.run(["python", "-c", APP, str(rows)], cwd=repo.path, input=b"", check=True)


def rows_in(folder):
    with closing(sqlite3.connect(folder / "app.db")) as database:
        assert database.execute("pragma integrity_check").fetchone() == ("ok",)
        return database.execute("select count(*) from orders").fetchone()[0]


def sql(statements):
    return (
        f"""python -c "import sqlite3; sqlite3.connect('app.db').executescript('{statements}')" """
    )


@pytest.mark.parametrize("then", ["", "; pragma wal_checkpoint"])
def test_a_database_whose_log_would_stay_is_set_aside_whole(repo, tmp_path, attempt, then):
    with running_app(repo, rows=3):
        repo.git("add", "app.db")
        result = attempt(FIX, bash(sql(f"delete from orders{then}")))
        assert result.changed == ["calc.py"] and undo(result).returncode == 0
        assert rows_in(repo.path) == 0
    assert rows_in(*(tmp_path / "tmp").glob("undo-*/aside")) == 3


def test_the_new_log_of_an_old_database_is_no_fix(repo, attempt, script):
    run_app(repo, rows=3)
    assert attempt(script("touch app.db-wal app.db-shm")).changed == []


def test_a_deleted_database_comes_back_with_its_log(repo, attempt):
    with running_app(repo, rows=3):
        result = attempt(bash("rm app.db*"))
    assert undo(result).returncode == 0 and rows_in(repo.path) == 3


def test_an_old_log_is_not_put_beside_a_newer_database(repo, attempt):
    with running_app(repo, rows=3):
        result = attempt(bash("rm app.db*"))
    run_app(repo, rows=7)
    assert undo(result).returncode == 1 and rows_in(repo.path) == 7
    assert undo(result, "--force").returncode == 0 and rows_in(repo.path) == 3
    assert rows_in(*repo.path.glob(".undone/*-*")) == 7


def test_an_old_database_is_not_put_beside_a_newer_log(repo, attempt):
    run_app(repo, rows=3)
    result = attempt(bash(sql("delete from orders")))
    with running_app(repo, rows=7):
        assert result.changed == ["app.db"] and undo(result).returncode == 1
    assert rows_in(repo.path) == 7


def test_force_moves_a_database_out_together_with_its_newer_log(repo, attempt):
    run_app(repo, rows=3)
    result = attempt(bash(sql("delete from orders")))
    with running_app(repo, rows=7):
        assert undo(result, "--force").returncode == 0
        assert (rows_in(repo.path), rows_in(*repo.path.glob(".undone/*-*"))) == (3, 7)


def test_force_spares_a_database_that_was_set_aside(repo, attempt, script):
    run_app(repo, rows=3)
    result = attempt(FIX, script(sql("insert into orders values (1)")))
    repo.write({"calc.py": "# mine"})
    done = undo(result, "--force")
    assert (done.returncode, repo.read("calc.py"), rows_in(repo.path)) == (0, BUGGY, 4)
    assert "aside/app.db" in done.stdout


def test_a_databases_empty_log_is_not_taken_for_a_moved_empty_file(repo, attempt, script):
    repo.commit({"__init__.py": ""})
    run_app(repo, rows=3)
    assert undo(attempt(script("rm __init__.py; touch app.db-wal"))).returncode == 0
    assert (repo.path / "app.db-wal").exists()


@pytest.fixture
def during_copies(monkeypatch):
    """Plays an app that acts just after a file has been read for its copy."""

    def during_copies(action):
        copy = shutil.copyfile
        monkeypatch.setattr(
            shutil, "copyfile", lambda *it, **how: (copy(*it, **how), action(it[0]))
        )

    return during_copies


@pytest.mark.parametrize(("writes", "aside"), [(2, {"app.db": b"\0++"}), (99, {})])
def test_a_copy_that_met_a_write_does_not_count(
    repo, notices, attempt, script, during_copies, writes, aside
):
    def write_on(file):
        if str(file).endswith("app.db") and repo.read("app.db").count("+") < writes:
            repo.write({"app.db": repo.read("app.db") + "+"})

    repo.write({"app.db": "\0"})
    during_copies(write_on)
    attempt(script("echo >> app.db"))
    assert kept(notices, "aside") == aside and line_with(notices, "app.db")


def test_a_second_try_does_not_write_through_the_copy_of_a_link(repo, attempt, during_copies):
    def save_over_the_link(file):
        if str(file).endswith("link") and (repo.path / "link").is_symlink():
            (repo.path / "link").unlink()
            repo.write({"link": "saved"})

    repo.write({"notes": "mine"})
    (repo.path / "link").symlink_to(repo.path / "notes")
    during_copies(save_over_the_link)
    attempt(FIX)
    assert repo.read("notes") == "mine"


def test_a_file_that_goes_before_its_copy_is_not_deleted_by_the_run(repo, attempt, during_copies):
    repo.write({"first": "", "passing.tmp": "an app's"})
    during_copies(lambda file: (repo.path / "passing.tmp").unlink(missing_ok=True))
    assert attempt(FIX).changed == ["calc.py"]


# What is watched and copied


@pytest.mark.parametrize("sign", ["pyvenv.cfg", "conda-meta/history", "CACHEDIR.TAG"])
def test_packages_and_caches_are_watched_only_for_git_and_the_editor(repo, attempt, sign):
    repo.commit({"env/tracked": "old"})
    names = [f"env/{sign}", "env/lib/a.py", "env/lib/b.py", "web/node_modules/a.js"]
    repo.write(dict.fromkeys(names, "old"))
    result = attempt(edit("old", "new", "env/lib/b.py"), bash("rm -r env web"))
    assert result.changed == ["env/lib/b.py", "env/tracked"] and undo(result).returncode == 0
    assert repo.read("env/lib/b.py") == "old"


@pytest.mark.parametrize("per_folder", [100, 20_100])
def test_a_heap_of_data_is_named_and_hides_nothing_else(repo, notices, attempt, script, per_folder):
    repo.commit({".gitignore": "data/\n.env\n"})
    repo.write({f"data/{n // per_folder}/{n}": "" for n in range(20_100)})
    repo.write({"web/api/.env": "1", "web/a/b/idea": "2", "web/a/b/.env": "3"})
    result = attempt(script("rm -r web; touch new.txt"))
    assert result.changed == ["new.txt", "web/a/b/.env", "web/a/b/idea", "web/api/.env"]
    assert line_with(notices, "data/") and undo(result).returncode == 0
    assert repo.read("web/api/.env") == "1"


def test_gits_files_take_none_of_the_room(repo, attempt, script):
    repo.commit({".gitignore": ".env\n"})
    repo.write({f"src/{n}": "" for n in range(20_100)} | {"src/.env": "mine"})
    assert attempt(edit("-", "+"), script("rm src/.env")).changed == ["calc.py", "src/.env"]


@pytest.fixture
def small_disk(monkeypatch):
    """The first group of files has room for about 100 kB, and each later one for less."""
    usage = shutil.disk_usage("/")._replace(free=440_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: usage)


def test_each_group_has_its_own_room_and_the_rest_is_named(
    repo, notices, attempt, script, small_disk
):
    repo.commit({".gitignore": "data/\n", "work": ""} | {f"lib/{n}": "1" for n in range(20)})
    repo.write({"work": "x" * 85_000, "data/small": "1", "data/large": "x" * 95_000})
    result = attempt(script("rm -r work data"))
    refused, forced = undo(result), undo(result, "--force")
    assert refused.returncode == 1 and "data/large" in refused.stderr
    assert forced.returncode == 0 and "data/large" in forced.stdout
    assert (len(repo.read("work")), repo.read("data/small")) == (85_000, "1")
    assert any("data/large" in notice and "data/small" not in notice for notice in notices)


@pytest.mark.parametrize("step", [bash("rm large"), bash("rm lar*"), edit("old", "new", "large")])
def test_a_file_that_was_left_out_is_copied_when_a_call_names_it(repo, attempt, small_disk, step):
    repo.write({"small": "x" * 30_000, "large": "old" + "x" * 75_000})
    assert undo(attempt(step)).returncode == 0 and repo.read("large").startswith("old")


def test_all_copies_together_leave_half_of_the_disk(repo, tmp_path, attempt, small_disk):
    def measure(request):
        sizes.append(sum(map(len, contents_of(tmp_path / "tmp").values())))
        return "DONE"

    sizes = []
    repo.write({f"data/{n}.csv": "x" * 20_000 for n in range(40)})
    attempt(*(bash(f"head -{n} data/*.csv | wc") for n in range(10)), measure)
    assert 100_000 < sizes[0] < 230_000  # The margin is for the git script.


def test_a_later_copy_is_never_passed_off_as_the_original(repo, attempt, script, small_disk):
    repo.write({"small": "1", "large": "x" * 95_000})
    done = undo(attempt(script("echo 1 > large"), edit("1", "2", "large")))
    assert done.returncode == 1 and "large" in done.stderr


def test_a_failed_copy_stops_no_command_and_costs_only_its_own_file(server, repo):
    def fill_the_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))

    repo.write({"large": "x" * 90_000})
    server.play(FIX, bash("rm large"))
    done = run("agent.py", "--task", "Go", cwd=repo.path, preexec_fn=fill_the_disk)
    forced = f"{done.stderr.splitlines()[-1]} --force"
    undone = subprocess.run(forced, shell=True, capture_output=True)
    assert (done.returncode, undone.returncode) == (0, 0) and b"large" in undone.stdout
    assert repo.read("calc.py") == BUGGY and not (repo.path / "large").exists()


@pytest.mark.parametrize(("steps", "source_only"), [([], False), ([FIX, write("a.py")], True)])
def test_nothing_is_copied_without_a_call_or_in_the_contest(
    repo, tmp_path, attempt, steps, source_only
):
    def look(request):
        seen.extend(contents_of(tmp_path / "tmp").values())
        return "DONE"

    seen = []
    repo.commit({"notes": "only here"})
    attempt(*steps, "So.", look, source_only=source_only)
    assert seen and b"only here" not in seen


def test_the_copies_are_private_and_go_when_the_run_ends(repo, tmp_path, attempt):
    def look(request):
        folders = (tmp_path / "tmp").iterdir()
        modes.extend(it.stat().st_mode for it in folders if b"secret" in contents_of(it).values())
        return FIX

    modes = []
    repo.write({".env": "secret"})
    attempt(bash("true"), look)
    assert [mode & 0o077 for mode in modes] == [0]
    assert b"secret" not in contents_of(tmp_path / "tmp").values()
