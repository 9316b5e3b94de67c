"""A student can paste a section into a new file, with the head and what its opening names."""

import re
import subprocess
import sys

import pytest
from scripted import Raw, Say
from support import FIXED, ROOT

HEAD, *TITLES_AND_TEXTS = re.split(r"(?m)^# ==== (.*?) =+\n", (ROOT / "agent.py").read_text())
SECTIONS = dict(zip(TITLES_AND_TEXTS[::2], TITLES_AND_TEXTS[1::2], strict=True))


@pytest.fixture
def paste(repo, tmp_path):
    """Runs a program of the head, these sections and a student's lines, and gives its output."""

    def paste(titles, lines):
        program = tmp_path / "pasted.py"
        program.write_text(HEAD + "".join(SECTIONS[title] for title in titles) + lines)
        return subprocess.check_output([sys.executable, program], cwd=repo.path, text=True)

    return paste


def test_the_loop(server, paste):
    cut = Say(reasoning="First, I", finish="length")
    server.play(cut, Say(calls=[("shout", {"text": "hi"})], reasoning="Hm"), "It is HI.")
    lines = """
import agent

def shout(text: str) -> str:
    return text.upper()

print(Agent(agent.Client.from_env(), [agent.Tool.of(shout)]).run("Shout hi").answer)
"""
    assert paste(["Loop", "Trimmer"], lines) == "It is HI.\n"
    assert "First, I" in server.told(1) and server.told(2) == "HI"


def test_the_tools(paste):
    lines = """
with closing(Shell()) as shell:
    edit = Tool.of(Editor(shell).edit)
    edit.call({"file_path": "calc.py", "old_string": "-", "new_string": "+", "replace_all": None})
    print(shell.run("cat calc.py")[0])
"""
    assert paste(["Tools"], lines) == FIXED


def test_the_client_with_replies(server, paste):
    server.play(Raw(503), Say("Yes", [("look", {"at": 1})], reasoning="Hm"), Raw(413))
    lines = """
client, hello = Client.from_env(), {"role": "user", "content": "Hello"}
reply = client.complete([hello])
print(reply.reasoning, reply.text, reply.calls[0].arguments)
with suppress(TooLarge):
    client.complete([hello])
"""
    assert paste(["Client", "Replies"], lines) == "Hm Yes {'at': 1}\n"


def test_an_everyday_agent_remains_without_the_contest(server, repo, tmp_path):
    source = HEAD + "".join(text for title, text in SECTIONS.items() if title != "Contest")
    assert source.count("ContestJob") == 1
    (tmp_path / "everyday.py").write_text(source)
    server.play(Say(calls=[("write", {"file_path": "calc.py", "content": FIXED})]))
    command = [sys.executable, tmp_path / "everyday.py", "--task", "Fix it", "--yes"]
    subprocess.run(command, cwd=repo.path, check=True)
    assert repo.read("calc.py") == FIXED
