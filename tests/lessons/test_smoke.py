import itertools
import json
import re
from pathlib import Path

import pytest
from scripted import Raw, Say, bash, call, event
from smoke import make_repository, passes_hidden_test
from smoke_run.local_ollama import local_address
from smoke_run.sample_bugs import BUGS, TYPO
from support import ROOT, closed_port

PING = Say(calls=[("ping", {"word": "hello"})])
CHECKS = [PING, Say(reasoning="Is it a prime?"), "bare", "full"]
REAL_FIX = call("edit", file_path="greeting.py", old_string="Helo", new_string="Hello")
SMALL_AGENT = ROOT / "examples/small_agent.py"


@pytest.fixture
def ollama(server, monkeypatch):
    """A local Ollama with its default context, and no OPENAI_* set. Gives its models."""
    for name in ("BASE_URL", "API_KEY", "MODEL"):
        monkeypatch.delenv(f"OPENAI_{name}")
    monkeypatch.setenv("OLLAMA_HOST", f":{server.server_port}")
    models = {"plain:latest": ["completion"], "able:latest": ["completion", "tools"]}

    def listing(request):
        return Raw(body={"models": [{"name": name, "context_length": 4096} for name in models]})

    def show(request):
        return Raw(body={"capabilities": models[json.loads(request.body)["model"]]})

    server.routes |= {"/api/tags": listing, "/api/ps": listing, "/api/show": show}
    server.fingerprint = "fp_ollama"
    return models


@pytest.mark.parametrize("flags", [[], ["--agent", SMALL_AGENT]], ids=["agent", "small_agent"])
def test_with_no_endpoint_it_plays_a_script_and_says_so(lesson, flags):
    done = lesson("smoke", "--all", *flags)
    first, *_, last = done.stdout.splitlines()
    assert first == last and "scripted: no model was tested" in first
    assert done.returncode == 0 and done.stdout.count("\nFIXED") == 4 and "works" not in done.stdout
    assert "ollama pull" in done.stdout and "tokens" not in done.stdout


@pytest.mark.parametrize("bug", BUGS, ids=lambda bug: bug.name)
def test_each_bug_is_real(tmp_path, bug):
    make_repository(tmp_path / "bug", bug)
    assert not passes_hidden_test(bug, tmp_path / "bug")


def test_a_good_endpoint_passes_the_checks_and_the_task(server, lesson, tmp_path):
    server.play(*CHECKS, REAL_FIX)
    done = lesson("smoke", "--option", "seed=7", "--option", 'user="7"')
    assert done.returncode == 0 and "warn" not in done.stdout and "export" not in done.stdout
    assert "ok   reasoning reaches" in done.stdout  # though it did not think before its call
    assert '+    return "Hello"' in done.stdout and "assert" not in json.dumps(server.requests)
    assert done.stdout.endswith("\nThe set-up works.\n")
    assert {(request["seed"], request["user"]) for request in server.requests} == {(7, "7")}
    assert not any((tmp_path / "tmp").iterdir())


@pytest.mark.parametrize(
    ("step", "cause", "advice"),
    [
        ("I would fix it.", "called no tool", "larger model"),
        (call("edit", file_path="greeting.py"), "calls were refused", "larger model"),
        (bash("cat greeting.py"), "left the source as it was", "larger model"),
        (Say(reasoning="Hm", finish="length"), "output cap", "--option reasoning_effort=none"),
        (Say("And so on", finish="length"), "output cap", "--option max_tokens="),
        (Say(hang=event({"reasoning": "Hm. "})), "thinking ate", "--option reasoning_effort=none"),
        (Say(reasoning="Hm", finish="length"), "output cap", "enable_thinking"),
        (Say(hang=event({"content": "So. "})), "too slow", "--time-limit 30"),
        (Say(hang=b""), "too slow", "--time-limit 30"),
        (Raw(503), "stopped answering", "its log"),
        (bash("echo 'def greeting(): return 1' > greeting.py"), "the fix is wrong", "larger model"),
        (bash("echo 'raise SystemExit(0)' > greeting.py"), "the fix is wrong", "larger model"),
    ],
)
def test_a_failed_run_gets_its_cause_and_is_kept(server, lesson, step, cause, advice):
    server.play(*CHECKS, then=itertools.repeat(step))
    is_endless = isinstance(step, Raw) or getattr(step, "hang", None) is not None
    done = lesson("smoke", "--time-limit", 10 if is_endless else 90)
    verdict, next_step, kept, figures, last = done.stdout.splitlines()[-5:]
    was_fair = advice == "larger model" and cause != "called no tool"
    assert (last == "The set-up works. This model is too weak for: typo.") == was_fair
    assert ("works" in last) == was_fair
    assert done.returncode == 1 and verdict.startswith("NOT FIXED") and cause in verdict
    assert advice in next_step and not re.search(r"\b0 (turns|tokens|out)", figures)
    assert '"event": "end"' in Path(kept.split(": ")[1]).read_text()


def test_a_cut_context_and_dropped_reasoning_are_reported(server, lesson):
    server.count_tokens = lambda request: 4096
    server.play(*CHECKS, bash("ls"), bash("pwd"), Raw(413))
    output = lesson("smoke").stdout
    assert "warn reasoning reaches" in output
    assert re.search("NOT FIXED: .*context.*\nTry: .*OLLAMA_CONTEXT_LENGTH", output)


def test_all_climbs_and_ends_with_how_far_the_model_got(server, lesson):
    def model(request):
        if request["messages"][-1]["role"] == "tool":
            return "Finished.\nDONE"
        is_typo = TYPO.issue in request["messages"][1]["content"]
        return REAL_FIX if is_typo else bash("for f in $(git ls-files '*.py'); do echo >>$f; done")

    server.play(*CHECKS, then=itertools.repeat(model))
    done = lesson("smoke", "--all")
    *rows, last = done.stdout.splitlines()[-5:]
    assert [row.split()[:2] for row in rows] == [
        [b.name, "not" if b != TYPO else "fixed"] for b in BUGS
    ]
    assert last == "The set-up works. This model is too weak for: median, settings, versions."
    assert done.returncode == 1


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        (Raw(401), "the source is as it was (typo; the agent's status: exit 1)"),
        (bash("echo >>greeting.py; git -c user.name=A -c user.email=a commit -am x"), "is wrong"),
    ],
)
def test_an_agent_without_a_trajectory_gets_a_verdict(server, lesson, tmp_path, step, cause):
    server.play(*CHECKS, step)
    done = lesson("smoke", "--agent", SMALL_AGENT, "--option", "seed=7")
    assert done.returncode == 1 and cause in done.stdout
    assert server.requests[-1]["seed"] == 7
    assert not any((tmp_path / "tmp").iterdir())


@pytest.mark.parametrize(
    ("file", "cause"),
    [("nowhere.py", "No such file"), (ROOT / "examples/bare_loop.py", "--task-file")],
)
def test_an_agent_that_cannot_be_started_is_named_before_any_request(server, lesson, file, cause):
    done = lesson("smoke", "--agent", file)
    assert done.returncode and cause in done.stderr and not server.requests


def test_the_checks_go_on_without_the_options_that_a_server_refuses(server, lesson):
    def picky(request):
        return Raw(400, "Bad request") if "temperature" in request else PING

    server.play(then=itertools.repeat(picky))
    assert "ok   calls tools" in lesson("smoke", "--time-limit", 60).stdout


def test_it_waits_visibly_for_a_model_that_is_loading(server, lesson):
    loading = [Raw(503, {"error": {"message": "Loading model"}})] * 4
    server.play(*loading, Say(calls=PING.calls, delay=1), *CHECKS[1:], REAL_FIX)
    done = lesson("smoke")
    assert done.returncode == 0 and "Waiting for the model" in done.stderr


@pytest.mark.parametrize(
    ("refusal", "fix"),
    [
        (Raw(404, "404 page not found"), "OPENAI_BASE_URL"),
        (Raw(200, "<p>Hello", {"Content-Type": "text/html"}), "OPENAI_BASE_URL"),
        (Raw(401, "no"), "OPENAI_API_KEY"),
        (Raw(404, "model not found"), "ollama pull scripted"),
        (Raw(429, "slow down", {"Retry-After": 9999}), "slow down"),
        (Raw(500, "too little memory"), "too little memory"),
        (Raw(400, "does not support tools"), "OPENAI_MODEL"),
    ],
)
def test_a_failed_check_names_its_fix_and_stops(server, lesson, refusal, fix):
    server.play(then=itertools.repeat(refusal))
    done = lesson("smoke")
    last = done.stdout.splitlines()[-1]
    assert done.returncode == 1 and last.startswith("FAIL") and fix in last


@pytest.mark.parametrize("with_url", [True, False])
def test_a_named_endpoint_never_falls_back(lesson, monkeypatch, with_url):
    monkeypatch.setenv("OPENAI_MODEL", "named")
    monkeypatch.setenv("OPENAI_BASE_URL", f"http://127.0.0.1:{closed_port()}/v1" * with_url)
    done = lesson("smoke")
    assert done.returncode == 1 and "ollama serve" in done.stdout and "scripted" not in done.stdout


@pytest.mark.parametrize("flags", [[], ["--agent", SMALL_AGENT]], ids=["agent", "small_agent"])
def test_a_local_ollama_is_found_and_a_model_with_tools_is_picked(server, ollama, lesson, flags):
    server.play(PING, "No thought", REAL_FIX)
    done = lesson("smoke", *flags)
    assert done.returncode == 0 and done.stderr.count("OLLAMA_CONTEXT_LENGTH") == 1
    assert f"\nexport OPENAI_BASE_URL={server.url} OPENAI_MODEL=able:latest " in done.stdout
    assert {request["model"] for request in server.requests} == {"able:latest"}


def test_an_ollama_without_such_a_model_says_what_to_pull(ollama, lesson):
    del ollama["able:latest"]
    done = lesson("smoke")
    assert done.returncode == 1 and "ollama pull" in done.stderr


@pytest.mark.parametrize(
    ("value", "address"),
    [
        ("", "http://127.0.0.1:11434"),
        (":11500", "http://127.0.0.1:11500"),
        (' "localhost" ', "http://localhost:11434"),
        ("'0.0.0.0:8'", "http://0.0.0.0:8"),
        ("::1", "http://[::1]:11434"),
        ("[::1]", "http://[::1]:11434"),
        ("[::1]:8", "http://[::1]:8"),
        ("box/ollama/", "http://box:11434/ollama"),
        ("https://box/", "https://box"),
    ],
)
def test_ollama_host_is_read_as_ollama_reads_it(monkeypatch, value, address):
    monkeypatch.setenv("OLLAMA_HOST", value)
    assert local_address() == address


def test_a_wrong_edit_is_not_blamed_on_a_history_that_was_shortened_later(server, lesson):
    server.play(*CHECKS, bash("rm greeting.py"), bash("ls"), Raw(413))
    assert "too weak" in lesson("smoke").stdout.splitlines()[-1]


@pytest.mark.parametrize("flags", [[], ["--agent", SMALL_AGENT]], ids=["agent", "small_agent"])
def test_an_agent_that_talks_on_after_its_fix_is_stopped(server, lesson, flags):
    server.play(*CHECKS, REAL_FIX, Say(hang=event({"content": "So. "})))
    done = lesson("smoke", *flags)
    assert done.returncode == 0 and "stopped" in done.stdout and "\nFIXED" in done.stdout


@pytest.mark.parametrize(
    ("flags", "steps"),
    [(["--all"], [REAL_FIX]), ([], [REAL_FIX, bash("sleep 1; sed -i s/ello/i/ greeting.py")])],
    ids=["a measurement", "a fix that was spoilt again"],
)
def test_other_runs_go_on_to_their_own_end(server, lesson, flags, steps):
    server.play(*CHECKS, *steps, Say("DONE", delay=17))
    assert "the agent's status: success" in lesson("smoke", *flags).stdout
