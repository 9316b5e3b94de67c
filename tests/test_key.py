"""Not even a part of the API key reaches the model."""

import json
from contextlib import closing

import pytest
from scripted import KEY, bash, call, edit

from agent import Agent, Client, Shell, Tool

LONG_KEY = "sk-" + "".join(f"Q{n}z" for n in range(60))


def parts_of(key, server):
    sent = json.dumps(server.requests)
    return [key[n : n + 8] for n in range(len(key) - 7) if key[n : n + 8] in sent]


def test_the_key_never_enters_the_history_and_its_mask_reaches_no_tool(server, client):
    def load():
        return f"key={KEY}"

    def store(lines: list[str]):
        stored.extend(lines)

    def write_back(request):
        return call("store", lines=[server.told(1)])

    stored = []
    server.play(call("load"), write_back, call("store", lines=["[API key]"]))
    Agent(client, [Tool.of(load), Tool.of(store)]).run("go")
    assert KEY not in json.dumps(server.requests) and stored == ["[API key]"]


@pytest.mark.parametrize("name", ["give", "fail", "run"])
def test_a_students_tool_is_masked_before_it_is_cut(server, repo, name):
    """Only the client knows this key, and every cut falls inside it."""

    def give(command: str):
        return LONG_KEY * 3000

    def fail(command: str):
        raise ValueError(give(command))

    repo.write({"keys": give("")})
    server.play(call(name, command="cat keys"))
    with closing(Shell(repo.path)) as shell:
        tools = [Tool.of(give), Tool.of(fail), Tool.of(shell.run)]
        Agent(Client(server.url, "scripted", LONG_KEY), tools).run("go")
    assert len(server.told(1)) > 10_000 and not parts_of(LONG_KEY, server)


@pytest.mark.parametrize(
    "step",
    [edit("token = ''", "", "conf"), bash("cp conf broken.py; echo '(' >> calc.py")],
    ids=["the nearest line", "a syntax error"],
)
def test_a_quoted_line_is_masked_before_it_is_cut(server, repo, attempt, step):
    repo.write({"conf": f"token = '{LONG_KEY * 9}"})
    attempt(step, client=Client(server.url, "scripted", LONG_KEY))
    assert "token" in server.told(1) and not parts_of(LONG_KEY, server)


@pytest.mark.parametrize(
    ("key", "is_hidden"), [("QwErTyUiOpAsDfGhJkLz", True), ("lmstudio", False)]
)
def test_twenty_letters_are_a_key_and_a_word_is_not(server, repo, attempt, key, is_hidden):
    repo.write({".env": key})
    attempt(bash("cat .env"), client=Client(server.url, "scripted", key))
    assert (key not in server.told(1)) == is_hidden
