import itertools
import json
import random
import time

import pytest
from scripted import Raw, Say, call

from agent import Agent, AgentError, Tool

TASK = {"role": "user", "content": "The task"}


def dump(size: int, label: str) -> str:
    return f"{label} " + "x" * size


def reading(turns, size=3000):
    return [call("dump", size=size, label=f"turn-{n}") for n in range(turns)]


def turn(*sizes):
    calls = [{"id": str(n), "function": {"arguments": "{}"}} for n in range(len(sizes))]
    results = [
        {"role": "tool", "tool_call_id": str(n), "content": "я" * size}
        for n, size in enumerate(sizes)
    ]
    return [{"role": "assistant", "content": "ok", "tool_calls": calls}, *results]


def takes_turns(messages):
    speakers = [m["role"] for m in messages if m["role"] != "tool" and not m.get("tool_calls")]
    return speakers == ["user", "assistant"] * (len(speakers) // 2) + ["user"] * (len(speakers) % 2)


@pytest.fixture
def agent(client):
    return Agent(client, [Tool.of(dump)])


def test_the_history_only_grows_and_the_roles_take_turns(server, agent):
    half_call = Say(calls=[*reading(1)[0].calls, ("dump", '{"si')], finish="length")
    server.play(*reading(2), Say(reasoning=""), Say(reasoning="So", finish="length"), half_call)
    agent.run("The task")
    histories = [request["messages"] for request in server.requests]
    assert all(map(takes_turns, histories))
    for old, new in itertools.pairwise(histories):
        assert [m["content"] for m in new[: len(old)]] == [m["content"] for m in old]


def test_a_413_keeps_the_task_the_question_and_the_newest_result(server, agent):
    server.max_body = 40_000
    server.play("First answer", *reading(60))
    agent.run("The task")
    assert agent.run("The question").ok and len(server.refused_sizes) < 10
    for n, request in enumerate(server.requests[2:]):
        assert request["messages"][0] == TASK and "The question" in json.dumps(request)
        assert request["messages"][-1]["content"].startswith(dump(3000, f"turn-{n}"))
        assert takes_turns(request["messages"])


@pytest.mark.parametrize(
    "refusal",
    [
        Raw(400, {"error": "prompt is too long"}),
        Raw(400, {"error": {"message": "No.", "code": "context_length_exceeded"}}),
        Raw(500, {"error": "no user query found in messages"}),
        Raw(400, {"error": "litellm.ContextWindowExceededError"}),
        Raw(429, {"error": "Request too large on tokens per min: Limit 30000"}),
        Raw(502, "upstream: prompt too long"),
        Raw(200, {"error": "request body too large"}),
    ],
)
def test_an_overflow_is_believed_the_second_time(server, agent, refusal):
    server.play(*reading(8), refusal, refusal)
    assert agent.run("The task").ok
    sizes = [len(request["messages"]) for request in server.requests[8:]]
    assert sizes == [17, 17, 5] and "max_tokens" in server.requests[-1]


def behind(gate, *steps):
    """Play the steps to the requests that the gate lets through."""
    script = iter(steps)
    return itertools.repeat(lambda request: gate(request) or next(script, "Done."))


def test_a_filter_costs_only_the_result_that_it_objects_to(server, agent):
    def gate(request):
        return "flagged x" in json.dumps(request) and Raw(400, "Risky content")

    server.play(then=behind(gate, *reading(6), call("dump", size=9, label="flagged")))
    assert agent.run("The task").ok
    assert json.dumps(server.requests[-1]).count("x" * 3000) == 6


@pytest.mark.parametrize("words", ["input and `max_tokens` exceed it", "reasoning_content is long"])
def test_an_overflow_in_unknown_words_costs_old_turns_but_no_accepted_field(server, agent, words):
    thinking = [Say(calls=step.calls, reasoning="Hm") for step in reading(8)]
    server.play(then=behind(lambda sent: len(sent["messages"]) > 15 and Raw(400, words), *thinking))
    assert agent.run("The task").ok and len(server.requests[-1]["messages"]) == 5
    for request in server.requests[8:]:
        assert request.keys() == server.requests[0].keys()
        assert {"reasoning", "reasoning_content"} <= request["messages"][1].keys()


def test_after_a_reply_an_outage_of_400_does_not_end_the_run(server, agent, monkeypatch, after):
    monkeypatch.setattr(time, "sleep", lambda seconds: None)
    server.play(*reading(2), *[after(0.3, Raw(400, "Hiccup"))] * 40, "Finished")
    assert agent.run("The task").answer == "Finished"


def test_a_stray_413_sets_no_limit(server, agent):
    server.play(*reading(2, size=10), Raw(413), *reading(3, size=9000))
    agent.run("The task")
    assert json.dumps(server.requests[-1]).count("x" * 9000) == 3


@pytest.mark.parametrize("status", [429, 500, 503])
def test_an_outage_costs_no_history(server, agent, status):
    server.play(*reading(8), *[Raw(status, "too many tokens")] * 3)
    agent.run("The task")
    assert len(server.requests[-1]["messages"]) == 17


def test_the_body_never_passes_four_mebibytes(server, agent):
    server.play(*reading(8, size=16_000))
    agent.messages += [TASK, *turn(*[16_000] * 129)]
    assert agent.run("Go on").ok and not server.refused_sizes
    assert len(json.dumps(server.requests[-1], ensure_ascii=False)) < 2**21


def test_every_retry_is_smaller_until_nothing_can_go(server, agent):
    server.max_body = 10
    agent.messages += [TASK, *turn(4000), *turn(4000, 4000)]
    with pytest.raises(AgentError, match="413"):
        agent.run("Go on")
    assert 1 < len(server.refused_sizes) < 15
    assert server.refused_sizes == sorted(set(server.refused_sizes), reverse=True)


@pytest.mark.parametrize(("tokens", "warnings"), [(4096, 1), (65536, 0)])
def test_ollama_gets_no_more_than_it_holds(server, agent, notices, tokens, warnings):
    server.be_ollama(tokens)
    server.play(*[Say(calls=step.calls, reasoning="Hm") for step in reading(4, size=15_000)])
    assert agent.run("The task").ok
    for n, request in enumerate(server.requests[1:]):
        assert len(json.dumps(request)) <= 3 * tokens and request["messages"][0] == TASK
        assert request["messages"][-1]["content"].startswith(f"turn-{n}")
        assert "reasoning_content" not in json.dumps(request)
    assert ("x" * 15_000 in json.dumps(server.requests[-1])) == (warnings == 0)
    assert sum("OLLAMA_CONTEXT_LENGTH" in notice for notice in notices) == warnings


@pytest.mark.parametrize(
    "page", [Raw(401), Raw(body="<html>"), Raw(body={"models": []}), Raw(body={"models": [7]})]
)
def test_ollamas_cloud_has_no_limit(server, agent, notices, page):
    server.be_ollama(4096)
    server.routes["/api/ps"] = lambda request: page
    server.play(*reading(4, size=15_000))
    assert agent.run("The task").ok and len(server.requests[-1]["messages"]) == 9 and not notices


def test_a_task_that_ollama_cannot_hold_ends_the_run(server, agent):
    server.be_ollama(4096)
    server.play(*reading(3))
    with pytest.raises(AgentError, match="task"):
        agent.run("word " * 4000)
    assert len(server.requests) == 1


def test_a_first_request_that_is_too_large_names_the_task_and_the_cap(server, agent):
    server.play(then=itertools.repeat(Raw(400, "The maximum context length is 4096")))
    with pytest.raises(AgentError, match="task.*max_tokens"):
        agent.run("The task")


@pytest.mark.parametrize(
    "text", [random.Random(0).randbytes(4000).hex(), "1,2345\n" * 1000], ids=["hex", "csv"]
)
def test_dense_results_get_less_room_on_ollama(server, client, text):
    def read():
        return text

    server.be_ollama(4096)
    server.play(call("read"))
    Agent(client, [Tool.of(read)]).run("The task")
    assert 1000 < len(server.told(1)) < 4500


def test_a_thought_that_fills_the_context_does_not_cost_its_result(server, agent):
    thought = " ".join(f"Case {n} gives {n**3}." for n in range(900))
    server.be_ollama(4096)
    server.play(Say(calls=reading(1, size=9)[0].calls, reasoning=thought))
    assert agent.run("The task").ok and server.told(1).startswith("turn-0")


def test_the_only_turn_outlasts_its_arguments(server, agent):
    server.be_ollama(4096)
    server.play(call("dump", size=1, label="Added. " + "a long line " * 500))
    assert agent.run("word " * 1800).ok and server.told(1).startswith("Added.")


def test_the_question_outlasts_the_loops_own_notes(server, agent):
    agent.review = lambda answer: "Look again." if answer == "Guess" else ""
    server.play("First answer", *reading(2), "Guess", *reading(4), Raw(413), Raw(413))
    agent.run("The task")
    assert agent.run("The question").ok
    sent = server.requests[-1]["messages"]
    assert [m["content"] for m in sent if m["role"] == "user"] == ["The task", "The question"]


def test_a_turn_that_the_server_refuses_in_any_size_goes_and_the_model_is_told(
    server, agent, monkeypatch, after
):
    def gate(request):
        return "bad name" in json.dumps(request) and after(1, Raw(400, "No"))(request)

    monkeypatch.setattr(time, "sleep", lambda seconds: None)
    server.play(then=behind(gate, call("bad name")))
    assert agent.run("The task").ok and server.told(-1).startswith("The task\n[")
