import email.utils
import itertools
import json
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scripted import KEY, Raw, Say, event, sse, stream_of
from support import closed_port

from agent import AgentError, Client, Draft, TooLarge

HELLO = [{"role": "user", "content": "Hello"}]


def test_the_request_follows_the_rules_over_one_connection(server, client):
    for _ in range(3):
        client.complete(HELLO)
    assert server.requests[0] == {
        "model": "scripted",
        "messages": HELLO,
        "stream": True,
        "temperature": 0.2,
        "max_tokens": 4096,
        "reasoning_effort": "high",
        "stream_options": {"include_usage": True},
    }
    assert server.authorization == f"Bearer {KEY}" and len(server.peers) == 1
    assert (client.usage["turns"], client.usage["tokens_cached"]) == (3, 21)


@pytest.mark.parametrize("name", ["reasoning", "reasoning_content"])
def test_reasoning_keeps_the_name_it_came_under_even_when_absent(server, client, name):
    server.play(Say("A", reasoning="why", reasoning_field=name), "B")
    assert client.complete(HELLO).message == {"role": "assistant", "content": "A", name: "why"}
    assert client.complete(HELLO).message == {"role": "assistant", "content": "B", name: ""}


texts = st.text(st.sampled_from('aя🙂"\\\n\r\u2028\u0085: {}'))


@given(texts, texts, st.lists(texts, max_size=3), st.booleans(), st.data())
def test_any_chunking_gives_the_same_reply(text, reasoning, commands, crlf, data):
    calls = [("bash", json.dumps({"command": c}, ensure_ascii=False)) for c in commands]
    stream = b": keep-alive\n\n" + b"".join(
        stream_of(Say(text, calls, reasoning), itertools.count())
    )
    stream = stream.replace(b"\n", b"\r\n") if crlf else stream
    cuts = sorted(data.draw(st.lists(st.integers(0, len(stream)))))
    draft = Draft(lambda kind, data: None)
    draft.read([stream[a:b] for a, b in itertools.pairwise([0, *cuts, len(stream)])], stall=60)
    reply = draft.to_reply(4096)
    assert (reply.message["content"], reply.reasoning, reply.cut) == (text, reasoning, False)
    assert [call.arguments["command"] for call in reply.calls] == commands


def whole_call(command, **fields):
    function = {"name": "bash", "arguments": json.dumps({"command": command})}
    return event({"tool_calls": [{"index": 0, "function": function, **fields}]})


@pytest.mark.parametrize("ids", [("a", "b"), ("a", "a"), (None, None)])
def test_whole_calls_under_one_index_stay_apart(server, client, ids):
    body = whole_call("ls", id=ids[0]) + whole_call("pwd", id=ids[1]) + event(finish="tool_calls")
    server.play(Raw(body=body))
    calls = client.complete(HELLO).calls
    assert [call.arguments["command"] for call in calls] == ["ls", "pwd"]
    assert len({call.id for call in calls}) == 2 and calls[0].id == (ids[0] or calls[0].id)


def test_a_call_that_ollama_dropped_at_the_cap_counts_as_cut(server, client):
    usage = sse({"choices": [], "usage": {"completion_tokens": 4096}})
    server.play(Raw(body=whole_call("ls") + event(finish="tool_calls") + usage))
    reply = client.complete(HELLO)
    assert reply.cut and len(reply.calls) == 1


def test_an_unstreamed_reply_is_accepted(server, client):
    calls = [{"id": c, "function": {"name": "bash", "arguments": {"command": c}}} for c in "ab"]
    body = {"choices": [{"message": {"content": None, "tool_calls": calls}}]}
    server.play(Raw(body="\n\n" + json.dumps(body, indent=2)))
    reply = client.complete(HELLO)
    assert [call.arguments for call in reply.calls] == [{"command": "a"}, {"command": "b"}]


@pytest.mark.parametrize(
    ("sent", "read"),
    [('{"a": "x\ny"}', {"a": "x\ny"}), ('"{\\"a\\": 1}"', {"a": 1}), ("[1]", {}), ("", {})],
)
def test_arguments_enter_the_history_as_a_json_object(server, client, sent, read):
    server.play(Say(calls=[("bash", sent)]))
    (stored,) = client.complete(HELLO).message["tool_calls"]
    assert json.loads(stored["function"]["arguments"]) == read


def dsml(tag):
    return (
        f'Looking.<{tag}calls><{tag}invoke name="view">'
        f'<{tag}parameter name="path" string="true">[1]\n</{tag}parameter>'
        f'<{tag}parameter name="range" string="false">[1]</{tag}parameter>'
        f"</{tag}invoke></{tag}calls>"
    )


@pytest.mark.parametrize("tag", ["｜DSML｜", "｜DSML｜ ", "｜｜DSML｜｜ "])
def test_a_call_written_as_text_is_a_call(server, client, tag):
    server.play(dsml(tag))
    reply = client.complete(HELLO)
    assert [(c.name, c.arguments) for c in reply.calls] == [
        ("view", {"path": "[1]\n", "range": [1]})
    ]
    assert reply.message["content"] == "Looking."


@pytest.mark.parametrize("length", [22, 60, 150])
def test_an_unfinished_written_call_is_cut(server, client, length):
    server.play(dsml("｜DSML｜")[:length])
    reply = client.complete(HELLO)
    assert reply.cut and not reply.calls and "DSML" not in json.dumps(reply.message)


@pytest.mark.parametrize("text", ["<think>hm</think>Yes", "hm</think>Yes", "Yes<think>hm"])
def test_think_tags_stay_out_of_the_history(server, client, text):
    server.play(Say(text, reasoning="so</think> "))
    message = client.complete(HELLO).message
    assert message == {"role": "assistant", "content": "Yes", "reasoning": "so hm"}


def test_a_lone_surrogate_does_not_reach_the_server(server, client):
    client.complete([{"role": "user", "content": "a\ud83db"}])
    assert server.told(0) == "a?b"


@pytest.mark.parametrize(
    ("words", "gone", "instead"),
    [
        ('"m" does not support thinking', "reasoning_effort", None),
        ("Unsupported value: 'temperature'", "temperature", None),
        ("Unknown field stream_options", "stream_options", None),
        ("'max_tokens' is unsupported. Use 'max_completion_tokens'.", "max_tokens", 4096),
    ],
)
def test_a_refused_option_is_dropped_for_good(server, client, words, gone, instead):
    server.play(Raw(400, {"error": {"message": words}}))
    client.complete(HELLO)
    client.complete(HELLO)
    assert [gone in request for request in server.requests] == [True, False, False]
    assert server.requests[-1].get("max_completion_tokens") == instead


@pytest.mark.parametrize(
    ("status", "words", "fix"),
    [
        (401, f"bad key {KEY}", r"bad key \[API key\].*OPENAI_API_KEY"),
        (404, "model 'scripted' not found", "not found.*ollama pull scripted"),
        (400, "x does not support tools", "a model that can call tools"),
        (404, "404 page not found", "OPENAI_BASE_URL.*/v1"),
        (301, "Moved", "OPENAI_BASE_URL"),
    ],
)
def test_a_set_up_mistake_ends_the_run_at_once_with_its_fix(server, client, status, words, fix):
    server.play(Raw(status, {"error": words}))
    with pytest.raises(AgentError, match=fix):
        client.complete(HELLO)
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    "fault",
    [
        Raw(408),
        Raw(503, "out of memory; try a smaller context size"),
        Raw(body=sse({"usage": {"prompt_tokens": "many"}})),
        Raw(429, {"error": "tokens per minute exceed your context window allowance"}),
        Raw(502, "<html>Bad gateway</html>", {"Retry-After": "nonsense"}),
        Raw(200, "<html>Welcome</html>"),
        Raw(200, {"error": "overloaded"}),
        Raw(body=b"data: {broken\n\n"),
        Raw(body=b"data: [1]\n\n"),
        Raw(body=whole_call("ls") + b"error: overloaded\n\n"),
        Raw(body=whole_call("ls") + sse({"error": {"message": "overloaded"}})),
        Raw(body=whole_call("ls") + event() + b"data: [DONE]\n\n"),
        Say("half", finish=None),
        Say("half", finish="insufficient_system_resource"),
    ],
)
def test_a_passing_fault_is_retried_and_nothing_of_it_is_kept(server, client, fault):
    server.play(fault, "Whole")
    reply = client.complete(HELLO)
    assert (reply.text, reply.calls) == ("Whole", [])


@pytest.mark.parametrize("status", [400, 401, 404])
def test_after_a_good_reply_any_refusal_is_retried(server, client, status):
    server.play("A", Raw(status), "B")
    assert [client.complete(HELLO).text for _ in "AB"] == ["A", "B"]


@pytest.mark.parametrize(("asked", "waited"), [("2", 2), ("86400", 5), ("date", 5), ("-9", 0.25)])
def test_retry_after_is_kept_within_bounds(server, client, monkeypatch, asked, waited):
    waits = []
    monkeypatch.setattr(time, "sleep", waits.append)
    asked = email.utils.formatdate(time.time() + 99, usegmt=True) if asked == "date" else asked
    server.play(Raw(429, headers={"Retry-After": asked}))
    client.complete(HELLO)
    assert waits == [waited]


@pytest.mark.parametrize("hang", [b"", b": keep-alive\n\n", event({"content": ""})])
def test_a_stall_is_retried_with_twice_the_time(server, hang):
    server.play(Say("half", hang=hang), Say("Slow", delay=1.3))
    assert Client.from_env(patience=8).complete(HELLO).text == "Slow"


def test_a_server_that_stays_down_is_given_up(server):
    server.play(then=itertools.repeat(Raw(503, "busy")))
    with pytest.raises(AgentError, match="busy. Gave up"):
        Client.from_env(patience=1).complete(HELLO)


def test_an_unreachable_server_gets_its_hint_at_once_and_a_tenth_of_the_time():
    events, started = [], time.monotonic()
    url = f"http://127.0.0.1:{closed_port()}/v1"
    client = Client(url, "m", patience=10, on_event=lambda kind, data: events.append(data))
    with pytest.raises(AgentError, match="ollama serve"):
        client.complete(HELLO)
    assert "ollama serve" in events[0] and 1 <= time.monotonic() - started < 4


@pytest.mark.parametrize(
    "refusal",
    [
        Raw(413, "<html></html>"),
        Raw(400, {"error": "prompt is too long"}),
        Raw(400, {"error": {"message": "max_tokens is over the maximum context length"}}),
        Raw(400, {"error": {"message": "Too long.", "code": "context_length_exceeded"}}),
        Raw(400, {"error": {"message": "Too long.", "type": "exceed_context_size_error"}}),
        Raw(400, "request body too large"),
        Raw(400, "input length and max_tokens exceed context limit"),
        Raw(body=sse({"error": "prompt too long"})),
    ],
)
def test_an_overflow_is_reported_and_not_retried(server, client, refusal):
    server.play(refusal)
    with pytest.raises(TooLarge):
        client.complete(HELLO)
    assert len(server.requests) == 1


def test_an_overflow_in_a_server_error_is_believed_the_second_time(server, client):
    server.play(then=itertools.repeat(Raw(502, "upstream: prompt too long")))
    with pytest.raises(TooLarge):
        client.complete(HELLO)
    assert len(server.requests) == 2


@pytest.mark.parametrize("times", [1, 2])
def test_an_option_that_has_worked_is_dropped_only_if_refused_twice(server, client, times):
    server.play("A", *[Raw(400, "could not handle temperature=0.2")] * times)
    client.complete(HELLO)
    client.complete(HELLO)
    assert ("temperature" in server.requests[-1]) == (times == 1)


def test_a_url_that_keeps_serving_a_web_page_is_a_set_up_mistake(server, client):
    server.play(then=itertools.repeat(Raw(body="<!doctype html>")))
    with pytest.raises(AgentError, match="web page.*OPENAI_BASE_URL"):
        client.complete(HELLO)
    assert len(server.requests) == 2


def test_a_blank_reply_is_followed_by_a_pause(server, monkeypatch):
    waits = []
    monkeypatch.setattr(time, "sleep", waits.append)
    server.play("")
    assert Client.from_env().complete(HELLO).text == "" and waits == [3]


def test_a_call_that_was_only_thought_about_is_not_run(server, client):
    server.play(f"<think>{dsml('｜DSML｜')} No, better not.</think>Done")
    reply = client.complete(HELLO)
    assert (reply.text, reply.calls, reply.cut) == ("Done", [], False)
