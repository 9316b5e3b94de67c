import os
import re
import sys
import tempfile
import time

import pytest
from hypothesis import settings
from scripted import KEY, Server, bash
from support import ROOT, Repository, closed_port

from agent import Client, solve

settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def own_environment(monkeypatch, tmp_path):
    """No test may reach the developer's endpoint, search key, home folder or git settings."""
    for name in list(os.environ):
        if re.search(r"^(OPENAI_|TAVILY_|OLLAMA_|CONDA|GIT_)|_PROXY$", name.upper()):
            monkeypatch.delenv(name)
    (tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    (tmp_path / "tmp").mkdir()  # A run leaves its undo there.
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    monkeypatch.setattr(tempfile, "tempdir", None)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    for name in ("OLLAMA_HOST", "WIKIPEDIA_API_URL", "TAVILY_API_URL"):
        monkeypatch.setenv(name, f"http://127.0.0.1:{closed_port()}")
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable) + ":" + os.environ["PATH"])


@pytest.fixture
def server(monkeypatch, own_environment):
    server = Server()
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("OPENAI_MODEL", "scripted")
    yield server
    server.close()
    assert not server.faults


@pytest.fixture
def notices():
    return []


@pytest.fixture
def client(server, notices):
    def on_event(kind, data):
        if kind == "notice":
            notices.append(data)

    client = Client.from_env(patience=20, on_event=on_event)
    yield client
    client.http.close()


@pytest.fixture
def repo(tmp_path):
    return Repository(tmp_path / "repo")


@pytest.fixture
def attempt(server, repo, client):
    """Plays the steps to `solve` in the repository, and gives its result."""

    def attempt(*steps, then=(), task="add() subtracts {braces}", **options):
        server.play(*steps, then=then)
        return solve(task, **{"workspace": repo.path, "client": client} | options)

    return attempt


@pytest.fixture
def script(tmp_path):
    """A call that names no file, as `make` does."""

    def script(text):
        file = tmp_path / f"script-{len(list(tmp_path.iterdir()))}"
        file.write_text(text)
        return bash(f"bash {file}")

    return script


@pytest.fixture
def after(monkeypatch):
    """`after(seconds, step)` is a step for which the model seems to need that long."""
    clock, skipped = time.monotonic, []
    monkeypatch.setattr(time, "monotonic", lambda: clock() + sum(skipped))
    return lambda seconds, step: lambda request: skipped.append(seconds) or step
