"""Where git has no true copy of a file, the one that is taken when a call names it."""

import shutil
import subprocess

import pytest
from scripted import bash, edit, write
from support import BREAK, BUGGY, FIX, STOP, contents_of, undo

SECRETS = [".env", "conf/.env", "conf/my notes.txt", "conf/[id].txt"]
NOTEBOOK = "x = 1\nout: three hours of work\n"
UNNAMED_SED = bash("find . -maxdepth 1 -type f | xargs sed -i 's/x = 1/x = 2/'")


@pytest.fixture(params=["ignored", "outside git"])
def unwatched(request, repo):
    """A workspace in which git has none of the files that a test adds."""
    repo.write({".git/info/exclude": "*\n"})
    if request.param == "outside git":
        shutil.rmtree(repo.path / ".git")
    return repo


@pytest.fixture
def filtering(repo):
    """Git keeps a notebook without its results, as with nbstripout."""
    repo.git("config", "filter.strip.clean", "sed /^out:/d")
    repo.commit({".gitattributes": "*.nb filter=strip\n", "study.nb": NOTEBOOK})
    return repo


@pytest.mark.parametrize(
    "command",
    [
        "cp calc.py .env",
        "echo x>.env",
        "dd if=calc.py of=.env",
        "cp conf/.env .",
        "mv .env{,.bak}",
        "rm $PWD/.env",
        "rm ~/../repo/.env",
        "echo x > link",
        "rm link",
        "chmod 777 .env",
        r"rm conf/my\ notes.txt",
        "rm 'conf/[id].txt'",
        "sed -i s/mine/lost/ conf/*.txt",
        "cd conf && rm .env",
        "cd .. && cd repo/conf && sed -i s/mine/lost/ *",
        "rm -rf conf",
        "rm -rf build \\\n  conf",
        "rm -f build # don't\nrm -r conf # isn't",
        'for d in build conf; do rm -rf "$d"; done',
        "find conf -type f -delete",
        "sed -i s/mine/lost/ $(grep -rl mine conf)",
        """python -c "import shutil; shutil.rmtree('conf')" """,
        "mkdir -p $TMPDIR/conf; echo x > $TMPDIR/conf/.env; cp -r $TMPDIR/conf .",
        "rm -f {.env,.env.local}",
        "mv conf old",
        "cp .env conf/",
        """python -c "open('conf/my notes.txt', 'w')" """,
        "python - <<'E'\n# It's a script.\nopen(\".env\", 'w')\nE\nrm conf/*.txt",
    ],
)
def test_whatever_a_command_names_comes_back(unwatched, attempt, command):
    unwatched.write({name: f"mine in {name}\n" for name in SECRETS})
    (unwatched.path / "link").symlink_to(".env")
    before = contents_of(unwatched.path)
    result = attempt(bash(command))
    assert set(result.changed) & {*SECRETS, "link"} and undo(result).returncode == 0
    assert before.items() <= contents_of(unwatched.path).items()


def test_the_first_copy_counts_even_if_the_run_stops_inside_a_command(unwatched, attempt):
    unwatched.write({"a.txt": "1 1\n", "b.txt": "mine\n"})
    last = bash(f"rm b.txt; {STOP.calls[0][1]['command']}")
    result = attempt(bash("sed -i s/1/2/ a.txt"), edit("1", "3", "a.txt"), last)
    assert result.changed == ["a.txt", "b.txt"] and undo(result).returncode == 0
    assert (unwatched.read("a.txt"), unwatched.read("b.txt")) == ("1 1\n", "mine\n")


@pytest.mark.parametrize("look", [bash("wc -c app.db *"), edit("not there", "x", "app.db")])
def test_what_the_users_own_program_writes_is_no_change(unwatched, attempt, look):
    unwatched.write({"app.db": "one"})
    result = attempt(look, lambda request: unwatched.write({"app.db": "one two"}) or FIX)
    assert result.changed == ["calc.py"] and undo(result).returncode == 0
    assert unwatched.read("app.db") == "one two"


def test_a_file_that_the_user_saves_during_the_run_comes_back_as_saved(unwatched, attempt):
    result = attempt(FIX, lambda request: unwatched.write({".env": "saved"}) or bash(": > .env"))
    assert undo(result).returncode == 0 and unwatched.read(".env") == "saved"


@pytest.mark.parametrize(
    ("making", "removing"),
    [
        ("echo 1 > sub/test.log", "rm sub/test.log"),
        ("sh build.sh", "rm -r build sub/report"),
        ("python -m py_compile calc.py", "rm -r __pycache__"),
    ],
)
def test_what_the_run_has_made_and_removed_is_no_change(unwatched, attempt, making, removing):
    unwatched.write({"sub/a": "", "build.sh": "mkdir build; touch build/a.o sub/report"})
    unwatched.write({"__pycache__/old.pyc": ""})
    assert attempt(bash(making), FIX, bash(removing)).changed == ["calc.py"]


def test_a_named_new_file_is_a_change_and_stays(unwatched, attempt):
    result = attempt(FIX, bash("echo 1 > .env"), write(".env", "2"))
    assert result.changed == [".env", "calc.py"] and ".env" in undo(result).stdout
    assert unwatched.read(".env") == "2"


def test_a_copy_from_halfway_is_never_passed_off_as_the_original(unwatched, attempt):
    unwatched.write({"a.txt": "x = 1\ny = 1\n"})
    done = undo(attempt(UNNAMED_SED, edit("y = 1", "y = 2", "a.txt")))
    assert done.returncode == 1 and "a.txt" in done.stderr


def test_past_the_limit_on_copies_the_user_is_told(unwatched, notices, attempt):
    unwatched.write({f"m{n}.txt": "old\n" for n in range(1100)})
    done = undo(attempt(bash("sed -i 's/old/new/; s/-/+/' *.txt calc.py")))
    lost = [file.name for file in unwatched.path.glob("*.txt") if file.read_text() != "old\n"]
    assert len(lost) == 101 and unwatched.read("calc.py") == BUGGY
    assert done.returncode == 1 and all(name in done.stderr for name in lost)
    assert any("undo" in notice and min(lost) in notice for notice in notices)


def test_a_file_too_large_to_copy_is_named_only_if_it_changes(unwatched, attempt):
    with open(unwatched.path / "big.db", "wb") as file:
        file.truncate(200_000_000)
    assert undo(attempt(FIX, bash("ls big.db"))).returncode == 0
    done = undo(attempt(bash("rm big.db")))
    assert done.returncode == 1 and "big.db" in done.stderr


def test_copies_of_unchanged_files_are_thrown_away(server, unwatched, tmp_path, attempt):
    unwatched.write({"key.txt": "only-here"})
    attempt(bash("wc key.txt"), bash(f"grep -rl only-here {tmp_path}/tmp | wc -l"))
    assert server.told(2).split()[0] == "0"


@pytest.mark.parametrize("command", ["sed -i s/1/2/ *.nb", "sed -i /out/d study.nb", "rm study.nb"])
def test_a_named_notebook_comes_back_with_its_results(filtering, attempt, command):
    result = attempt(bash(command))
    assert result.changed == ["study.nb"] and undo(result).returncode == 0
    assert filtering.read("study.nb") == NOTEBOOK


@pytest.mark.parametrize(
    ("command", "left"),
    [
        ("sed -i s/1/2/", NOTEBOOK.replace("1", "2")),
        ("sed -i /out/d", "x = 1\n"),
        ("rm", "x = 1\n"),
    ],
)
def test_gits_stripped_version_is_named_and_overwrites_nothing(filtering, attempt, command, left):
    done = undo(attempt(bash(f"git ls-files | grep nb | xargs {command}")))
    assert done.returncode == 1 and "study.nb" in done.stderr
    assert filtering.read("study.nb") == left


@pytest.mark.parametrize("script", ["s/a/b/", r"s/\r//; s/$/\r/", r"s/\r//"])
@pytest.mark.parametrize(("rule", "text"), [("text=auto", "a\r\nc\r\n"), ("eol=crlf", "a\nc\n")])
def test_line_ends_come_back_even_if_no_call_named_the_file(repo, attempt, rule, text, script):
    repo.commit({".gitattributes": f"*.bat {rule}\n", "run.bat": text})
    result = attempt(FIX, bash(f"git ls-files | grep bat | xargs sed -i '{script}'"))
    assert undo(result).returncode == 0 and (repo.path / "run.bat").read_bytes() == text.encode()


def test_gits_version_beats_a_copy_from_halfway(repo, attempt):
    repo.commit({"a.txt": "x = 1\ny = 1\n"})
    assert undo(attempt(UNNAMED_SED, edit("y = 1", "y = 2", "a.txt"))).returncode == 0
    assert repo.read("a.txt") == "x = 1\ny = 1\n"
    assert attempt(UNNAMED_SED, edit("x = 2", "x = 1", "a.txt")).changed == []


def test_gits_version_beats_a_copy_after_a_job_in_the_background(repo, attempt):
    def job_ends(request):
        subprocess.run(["sed", "-i", "s/-/*/", repo.path / "calc.py"], check=True)
        return edit("*", "+")

    assert undo(attempt(job_ends)).returncode == 0 and repo.read("calc.py") == BUGGY


@pytest.mark.parametrize(
    "look", ["rm -f x; ls data .", "python - <<E\ndata = []\nfor x in data * 2:\n  x\nE"]
)
def test_what_a_program_writes_in_a_folder_that_is_only_read_is_no_change(unwatched, attempt, look):
    unwatched.write({"data/app.db": "one", "app.sh": "echo two >> data/app.db"})
    assert attempt(FIX, bash(f"{look}\nsh app.sh")).changed == ["calc.py"]


def test_installed_packages_use_up_neither_the_copies_nor_the_checks(unwatched, attempt):
    packages = [f"{top}/lib/m{n}.py" for top in (".venv", "node_modules") for n in range(1001)]
    unwatched.write(dict.fromkeys([*packages, ".venv/pyvenv.cfg", "out/a.csv"], ""))
    result = attempt(bash("rm -r .venv node_modules out"), BREAK)
    assert (result.ok, result.changed) == (False, ["calc.py", "out/a.csv"])
    assert undo(result).returncode == 0 and (unwatched.path / "out/a.csv").exists()
