"""A student can take a piece of agent.py as the workshop's page says, and run its program."""

import re
import shutil
import subprocess
import sys

import pytest
from scripted import Raw, Say, call, edit
from support import FIXED, ROOT, run

SOURCE, PAGE = (ROOT / "agent.py").read_text(), (ROOT / "examples/README.md").read_text()
HEAD, *TITLES_AND_TEXTS = re.split(r"(?m)^# ==== (.*?) =+\n", SOURCE)
SECTIONS = dict(zip(TITLES_AND_TEXTS[::2], TITLES_AND_TEXTS[1::2], strict=True))
PIECE = re.search(r"(?m)^piece\(\) .*", PAGE)[0]


@pytest.fixture
def take(repo, monkeypatch):
    """Makes piece.py with the page's command for this heading, and gives the program under it."""
    monkeypatch.delenv("PYTHONPATH")

    def take(heading):
        part = PAGE.partition(f"\n### {heading}\n")[2].partition("\n#")[0]
        row = re.search(rf"\(#{heading.lower().replace(' ', '-')}\).*", PAGE)
        command = re.search(r"`(piece .*?)`", row[0] if row else part)[1]
        shutil.copy(ROOT / "agent.py", repo.path)
        subprocess.run(f"{PIECE}; {command}; rm agent.py", shell=True, cwd=repo.path, check=True)
        program = re.search(r"(?s)```python\n(.*?)```", part)[1]
        assert len([line for line in program.splitlines() if line]) <= 10
        return f"from piece import *\n{program}"

    return take


def output_of(program, folder):
    (folder / "mine.py").write_text(program)
    return run(folder / "mine.py", cwd=folder, check=True).stdout


@pytest.mark.parametrize("name", ["Trimer", "Trim", "Trimmers", "trimmer"])
def test_an_unknown_section_is_named_and_nothing_is_written(tmp_path, name):
    shutil.copy(ROOT / "agent.py", tmp_path)
    command = f"{PIECE}; piece Tools {name}"
    done = subprocess.run(command, shell=True, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1 and name in done.stderr and not (tmp_path / "piece.py").exists()


def test_the_trimmer(repo, take):
    assert re.findall(r"\d+", output_of(take("The trimmer"), repo.path)) == ["19", "7"]


def test_the_client(server, repo, take):
    server.play(Raw(503), Say("Looking. ", [("weather", {"city": "Tver"})], reasoning="Hm"))
    assert output_of(take("The client"), repo.path) == "Looking. weather {'city': 'Tver'}\n"


def test_the_tools(repo, take):
    assert output_of(take("The tools"), repo.path) == "['file_path', 'content']\n('42', 0)\n"


@pytest.mark.parametrize("is_cut_off", [False, True])
def test_the_loop_is_a_general_agent(server, repo, take, is_cut_off):
    program = take("The loop")
    if is_cut_off:
        (repo.path / "piece.py").write_text(SOURCE.partition("# ==== Git")[0])
    cut = Say(reasoning="First, I", finish="length")
    server.play(cut, call("run", command="ls *.py"), edit("-", "+"), Raw(413), "Three.")
    *calls, answer = output_of(program, repo.path).splitlines()
    assert answer == "Three." and repo.read("calc.py") == FIXED
    assert [line.split()[0] for line in calls] == ["run", "edit"] and "ls *.py" in calls[0]
    assert "First, I" in server.told(1) and "piece.py" in server.told(2)


@pytest.mark.parametrize("fault", ["413", "drop"])
def test_the_trimmer_and_the_client_under_the_bare_loop(repo, take, monkeypatch, fault):
    bare = (ROOT / "examples/bare_loop.py").read_text()
    think = bare[bare.index("def think") : bare.index("def act")]
    repo.write({"my_loop.py": bare.replace(think, take("Under the bare loop"))})
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    assert run("examples/break_it.py", fault, repo.path / "my_loop.py").returncode == 0


def test_an_everyday_agent_remains_without_the_contest(server, repo, tmp_path):
    source = HEAD + "".join(text for title, text in SECTIONS.items() if title != "Contest")
    assert source.count("ContestJob") == 1
    (tmp_path / "everyday.py").write_text(source)
    server.play(Say(calls=[("write", {"file_path": "calc.py", "content": FIXED})]))
    command = [sys.executable, tmp_path / "everyday.py", "--task", "Fix it", "--yes"]
    subprocess.run(command, cwd=repo.path, check=True)
    assert repo.read("calc.py") == FIXED
