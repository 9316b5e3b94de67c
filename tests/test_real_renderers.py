"""Our requests, as seen by code that we did not write: DeepSeek's renderer and a real Ollama."""

import base64
import itertools
import json
import os
import random
import re

import httpx
import pytest
from deepseek_recipe import (
    ChatCompletionRequest,
    ConversionOptions,
    DeepseekV4Encoding,
    DeepseekV41Encoding,
)
from scripted import Raw, Say, bash, call, edit
from support import ROOT

OLLAMA, OLLAMA_MODEL = os.getenv("REAL_OLLAMA"), os.getenv("REAL_OLLAMA_MODEL")
NOISE = random.Random(0).randbytes(6000)
LONG_RESULTS = {
    "code": (ROOT / "agent.py").read_text()[:15_000],
    "figures": "\n".join(f"{n},{n * 7919 % 1009}.{n % 10}" for n in range(1200)),
    "hashes": NOISE.hex("\n", 20),
    "base64": base64.encodebytes(NOISE).decode(),
    "russian": "Съешь же ещё этих мягких французских булок, да выпей чаю.\n" * 200,
}


def deepseeks_prompt(request, encoding=DeepseekV41Encoding):
    converted = ChatCompletionRequest(request).convert(ConversionOptions())
    return encoding().render_conversation(converted.conversation).prompt


@pytest.mark.parametrize("field", ["reasoning", "reasoning_content"])
def test_deepseek_accepts_a_whole_run_and_its_prefix_never_changes(server, client, attempt, field):
    client.model = "DeepSeek-V4.1-Flash"
    steps = [
        Say("I will look.", bash("ls").calls + bash("cat calc.py").calls, "thought-one"),
        Say(reasoning="thought-two, and", finish="length"),
        Say(calls=[("bash", '{"command": "ec')], reasoning=""),
        Say("Now I will edit.", reasoning="thought-three"),
        Say(calls=edit("a - b", "a + b").calls + bash("ec").calls, reasoning="", finish="length"),
        Say("Fixed.\nDONE", reasoning="Sure."),
    ]
    for step in steps:
        step.reasoning_field = field
    assert attempt(*steps, source_only=True).status == "success"

    prompts = [deepseeks_prompt(request) for request in server.requests]
    assert len(prompts) == len(steps)
    assert all(f"thought-{n}" in prompts[-1] for n in ("one", "two", "three"))
    for old, new in itertools.pairwise(prompts):
        assert new.startswith(old)


HELLO = [{"role": "user", "content": "Hello"}]
CALLS = [
    ("bash", {"command": "cat <<'E' > \"a b\"\n  1 < 2 &amp; </think>\\n\nE\n", "timeout": 5}),
    ("edit", {"old_string": "5", "new_string": "", "replace_all": True, "lines": [1.5, "é"]}),
    ("today", {}),
]
TOOLS = [{"name": name} for name, _ in CALLS]


def deepseeks_markup(encoding=DeepseekV41Encoding):
    """What the model itself writes for CALLS."""
    functions = [{"name": name, "arguments": json.dumps(arguments)} for name, arguments in CALLS]
    calls = [{"id": each["name"], "type": "function", "function": each} for each in functions]
    reply = {"role": "assistant", "content": "I will look.", "tool_calls": calls}
    results = [{"role": "tool", "tool_call_id": name, "content": ""} for name, _ in CALLS]
    request = {"model": "DeepSeek-V4.1-Flash", "messages": [*HELLO, reply, *results]}
    prompt = deepseeks_prompt(request, encoding)
    return prompt[prompt.index("I will look.") : prompt.index("<｜end▁of▁sentence｜>")]


@pytest.mark.parametrize("bar", ["｜", "｜｜"])
@pytest.mark.parametrize("encoding", [DeepseekV41Encoding, DeepseekV4Encoding])
def test_calls_that_leak_as_deepseeks_markup_are_read_back(server, client, encoding, bar):
    server.play(deepseeks_markup(encoding).replace("｜", bar))
    reply = client.complete(HELLO, TOOLS)
    assert [(call.name, call.arguments) for call in reply.calls] == CALLS
    assert reply.text == "I will look." and "DSML" not in str(reply.message)


@pytest.mark.parametrize("lost", ["<", "</", "</?"])
def test_leaked_calls_need_no_wrapper(server, client, lost):
    server.play(re.sub(f"{lost}｜DSML｜ calls>", "", deepseeks_markup()))
    reply = client.complete(HELLO, TOOLS)
    assert [(call.name, call.arguments) for call in reply.calls] == CALLS
    assert reply.text == "I will look." and not reply.is_broken


def test_leaked_calls_may_each_have_a_wrapper(server, client):
    end = "</｜DSML｜ invoke>\n"
    server.play(deepseeks_markup().replace(end, f"{end}</｜DSML｜ calls>\n<｜DSML｜ calls>\n", 2))
    assert [(call.name, call.arguments) for call in client.complete(HELLO, TOOLS).calls] == CALLS


@pytest.mark.parametrize(
    "tags",
    [
        "</｜DSML｜ parameter>",
        "</｜DSML｜parameter",
        "</｜｜DSML｜｜ parameter>\n</｜DSML｜ invoke>\n",
    ],
)
def test_closing_tags_come_off_the_end_of_an_argument(server, client, tags):
    quoted = f"TAGS = {tags!r}\n"
    server.play(call("edit", old_string=quoted, new_string=f"hello\n{tags}", lines=3))
    (received,) = client.complete(HELLO, TOOLS).calls
    assert received.arguments == {"old_string": quoted, "new_string": "hello\n", "lines": 3}


@pytest.mark.parametrize(
    "text",
    [
        f"```\n{deepseeks_markup()}\n```",
        f"{deepseeks_markup()}\nThat is how it looks.",
        deepseeks_markup().replace("</｜DSML｜ parameter>", "", 1),
        deepseeks_markup().replace("</｜DSML｜ invoke>", "", 1),
        deepseeks_markup()[:-20],
        "</｜DSML｜ invoke>" + deepseeks_markup(),
    ],
    ids=["fenced", "explained", "open parameter", "open call", "cut", "after a lost call"],
)
def test_markup_that_is_quoted_or_not_whole_runs_nothing(server, client, text):
    server.play(text)
    assert client.complete(HELLO, TOOLS).calls == []


@pytest.mark.skipif(not OLLAMA, reason="set REAL_OLLAMA and REAL_OLLAMA_MODEL; see README.md")
@pytest.mark.parametrize("lines", [40, 1000])
@pytest.mark.parametrize("kind", LONG_RESULTS)
def test_a_real_ollama_still_sees_the_task_after_long_results(
    server, client, repo, attempt, kind, lines
):
    """The replies are scripted, but the context, its look-up and the prompts are Ollama's own."""
    ollama = httpx.Client(base_url=OLLAMA, timeout=120, trust_env=False)

    def render(request):
        request = request | {"stream": False, "_debug_render_only": True, "reasoning_effort": None}
        return ollama.post("/v1/chat/completions", json=request).raise_for_status().json()

    def prompt_for(request):
        return render(request)["_debug_info"]["rendered_template"]

    client.model = OLLAMA_MODEL
    hello = {"model": OLLAMA_MODEL, "messages": [{"role": "user", "content": "Hello"}]}
    server.fingerprint = render(hello)["system_fingerprint"]
    server.routes["/api/ps"] = lambda request: Raw(body=ollama.get("/api/ps").json())
    repo.commit({"long.txt": LONG_RESULTS[kind]})
    attempt(*(bash(f"head -n {lines + n} long.txt") for n in range(10)), task="Ticket QX-77")

    assert [n for n, sent in enumerate(server.requests) if "QX-77" not in prompt_for(sent)] == []
    # As a control, the same results do push the task out when nothing trims them.
    untrimmed = (
        server.requests[0]["messages"] + [{"role": "user", "content": LONG_RESULTS[kind]}] * 3
    )
    assert "QX-77" not in prompt_for(server.requests[0] | {"messages": untrimmed})
