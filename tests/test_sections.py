"""A student can take a piece of agent.py as the workshop's page says, and run its program."""

import ast
import re
import shlex
import subprocess
import sys

import pytest
from scripted import Raw, Say, call, edit
from support import FIXED, ROOT, run

SOURCE, PAGE = (ROOT / "agent.py").read_text(), (ROOT / "examples/README.md").read_text()
HEAD, *TITLES_AND_TEXTS = re.split(r"(?m)^# ==== (.*?) =+\n", SOURCE)
SECTIONS = dict(zip(TITLES_AND_TEXTS[::2], TITLES_AND_TEXTS[1::2], strict=True))


def piece(*names):
    return run("examples/take_piece.py", *names, cwd="/")


@pytest.fixture
def take(repo, monkeypatch):
    """Makes piece.py with the page's command for this heading, and gives the program under it."""
    monkeypatch.delenv("PYTHONPATH")

    def take(heading):
        part = PAGE.partition(f"\n### {heading}\n")[2].partition("\n#")[0]
        row = re.search(rf"\(#{heading.lower().replace(' ', '-')}\).*", PAGE)
        names = re.search(r"`[^`]*take_piece\.py ([\w ]+)", row[0] if row else part)[1]
        repo.write({"piece.py": piece(*shlex.split(names)).stdout})
        program = re.search(r"(?s)```python\n(.*?)```", part)[1]
        assert len([line for line in program.splitlines() if line]) <= 10
        return f"from piece import *\n{program}"

    return take


def output_of(program, folder):
    (folder / "mine.py").write_text(program)
    return run(folder / "mine.py", cwd=folder, check=True).stdout


@pytest.mark.parametrize("name", ["Trimer", "Trim", "Trimmers", "trimmer"])
def test_an_unknown_section_is_refused_with_a_list_of_the_sections(name):
    done = piece("Tools", name)
    assert (done.returncode, done.stdout) == (2, "")
    assert all(word in done.stderr for word in [name, *SECTIONS])


@pytest.mark.parametrize("section", SECTIONS)
def test_a_piece_has_the_licence_and_nothing_of_the_head_that_it_does_not_use(section):
    text = piece(section).stdout
    head = ast.parse(text.partition("# ==== ")[0])
    names = [node.name for node in ast.walk(head) if isinstance(node, ast.alias | ast.FunctionDef)]
    used = {node.id for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Name)}
    assert set(names) - used == {"annotations"} and not ast.get_docstring(head)
    assert text.startswith(SOURCE.partition("\n")[0]) and text.endswith(
        SECTIONS[section].rstrip() + "\n"
    )


@pytest.mark.parametrize("section", ["Trimmer", "Replies", "Tools"])
def test_a_piece_without_a_client_needs_no_httpx(section):
    subprocess.run([sys.executable, "-IS", "-c", piece(section).stdout], check=True)


def test_a_section_that_a_piece_lacks_is_named():
    assert "Replies" in piece("Client").stderr and not piece("Client", "Replies").stderr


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
