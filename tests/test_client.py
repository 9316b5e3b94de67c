import itertools
import json
import shutil
import ssl
import subprocess
import time

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scripted import KEY, Raw, Say, event, sse, stream_of
from support import closed_port

from agent import AgentError, Client, Tool

HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(autouse=True)
def waits(monkeypatch):
    """The client's pauses, which are noted and then take a hundredth of their time."""
    waits, sleep = [], time.sleep
    monkeypatch.setattr(time, "sleep", lambda wait: (waits.append(wait), sleep(wait / 100)))
    return waits


def view(path: str, range: list[int]):
    return repr((path, range))


def test_the_request_follows_the_rules(server, client):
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
    assert server.authorization == f"Bearer {KEY}"
    assert (client.usage["turns"], client.usage["tokens_cached"]) == (3, 21)


@pytest.mark.parametrize("name", ["reasoning", "reasoning_content"])
def test_reasoning_goes_back_under_both_names_even_when_absent(server, client, name):
    server.play(Say("A", reasoning="why", reasoning_field=name))
    message = client.complete(HELLO).message
    client.complete([*HELLO, message, *HELLO, {"role": "assistant", "content": "B"}, *HELLO])
    sent = server.requests[1]["messages"][1::2]
    assert [(m["reasoning"], m["reasoning_content"]) for m in sent] == [("why", "why"), ("", "")]


@pytest.mark.parametrize("name", ["reasoning", "reasoning_content"])
def test_a_server_that_refuses_both_names_gets_its_own(server, client, name):
    refusal = Raw(422, "duplicate field `reasoning_content`")
    server.play(Say("A", reasoning="why", reasoning_field=name), refusal, refusal)
    history = [*HELLO, client.complete(HELLO).message, *HELLO]
    for _ in range(2):
        client.complete(history)
        assert server.requests[-1]["messages"][1] == {
            "role": "assistant",
            "content": "A",
            name: "why",
        }


def test_signed_fields_go_back_unread(server, client):
    details = [event({"reasoning_details": [{"id": piece, "data": piece}]}) for piece in "ab"]
    signed_call = whole_call("ls", extra_content={"signature": "c"})
    server.play(Raw(body=b"".join([*details, signed_call, event(finish="tool_calls")])))
    message = client.complete(HELLO).message
    assert message["reasoning_details"] == [{"id": piece, "data": piece} for piece in "ab"]
    assert message["tool_calls"][0]["extra_content"] == {"signature": "c"}


def test_content_may_come_as_a_list_of_parts(server, client):
    parts = [{"type": "thinking", "thinking": []}, {"type": "text", "text": "Yes"}]
    server.play(Raw(body=event({"content": parts}) + event({"content": "!"}, "stop")))
    assert client.complete(HELLO).text == "Yes!"


def test_a_query_in_the_address_stays_behind_the_path(server):
    body = event({"content": "Yes"}, "stop")
    server.routes["/v1/chat/completions"] = lambda request: Raw(
        body=body * request.path.endswith("?v=1")
    )
    assert Client(f"{server.url}?v=1", "m", patience=1).complete(HELLO).text == "Yes"


def test_the_read_ends_at_done_though_the_stream_stays_open(server):
    ending = event(finish="stop") + b"data: [DONE]\n\n"
    server.play(Say("Whole", hang=b": still here\n\n", linger=ending))
    assert Client.from_env(patience=4).complete(HELLO).text == "Whole"


OFFLINE = Client("http://localhost", "m")
texts = st.text(st.sampled_from('aя🙂"\\\n\r\u2028\u0085: {}'))


@given(texts, texts, st.lists(texts, max_size=3, unique=True), st.booleans(), st.data())
def test_any_chunking_gives_the_same_reply(text, reasoning, commands, crlf, data):
    calls = [("bash", json.dumps({"command": c}, ensure_ascii=False)) for c in commands]
    stream = b": keep-alive\n\n" + b"".join(
        stream_of(Say(text, calls, reasoning), itertools.count())
    )
    stream = stream.replace(b"\n", b"\r\n") if crlf else stream
    cuts = sorted(data.draw(st.lists(st.integers(0, len(stream)))))
    chunks = [stream[a:b] for a, b in itertools.pairwise([0, *cuts, len(stream)])]
    transport = httpx.MockTransport(lambda request: httpx.Response(200, content=iter(chunks)))
    OFFLINE.http = httpx.Client(base_url="http://localhost", transport=transport)
    reply = OFFLINE.complete(HELLO)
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


@pytest.mark.parametrize(("finish", "tokens"), [("length", 9), ("tool_calls", 4096)])
def test_the_last_call_of_a_cut_reply_is_never_run(server, client, finish, tokens):
    usage = sse({"choices": [], "usage": {"completion_tokens": tokens}})
    server.play(Raw(body=whole_call("ls") + whole_call("rm -r b") + event(finish=finish) + usage))
    reply = client.complete(HELLO)
    assert reply.cut and [call.arguments for call in reply.calls] == [{"command": "ls"}]
    assert len(reply.message["tool_calls"]) == 1


def test_the_fragments_of_two_calls_may_be_interleaved(server, client):
    def fragment(index, call_id, **function):
        return event({"tool_calls": [{"index": index, "id": call_id, "function": function}]})

    heads = fragment(0, "a", name="f", arguments="") + fragment(1, "b", name="g", arguments='{"y"')
    tails = fragment(0, None, arguments='{"x": 1}') + fragment(1, "", name=None, arguments=": 2}")
    server.play(Raw(body=heads + tails + event(finish="tool_calls")))
    calls = [(call.id, call.name, call.arguments) for call in client.complete(HELLO).calls]
    assert calls == [("a", "f", {"x": 1}), ("b", "g", {"y": 2})]


def test_an_unstreamed_reply_is_accepted(server, client):
    calls = [{"id": c, "function": {"name": "bash", "arguments": {"command": c}}} for c in "ab"]
    body = {"choices": [{"message": {"content": None, "tool_calls": calls}}]}
    server.play(Raw(body="\n\n" + json.dumps(body, indent=2)))
    reply = client.complete(HELLO)
    assert [call.arguments for call in reply.calls] == [{"command": "a"}, {"command": "b"}]


@pytest.mark.parametrize(
    ("sent", "read"),
    [('{"a": "x\ny"}', {"a": "x\ny"}), ('"{\\"a\\": 1}"', {"a": 1}), ("", {})],
)
def test_arguments_enter_the_history_as_a_json_object(server, client, sent, read):
    server.play(Say(calls=[("bash", sent)]))
    (stored,) = client.complete(HELLO).message["tool_calls"]
    assert json.loads(stored["function"]["arguments"]) == read


@pytest.mark.parametrize(
    ("form", "name", "is_run"),
    [
        ("%s", "view", True),
        ("```json\n%s\n```", "view", True),
        ("<tool_call>\n%s\n</tool_call>", "view", True),
        ("I will look.\n<tools>%s</tools>", "view", False),
        ("It looks like <tool_call>%s</tool_call>", "view", False),
        ("Like this:\n```json\n%s\n```", "view", False),
        ("A call would look like %s", "view", False),
        ("Like this:\n```\n<tool_call>%s</tool_call>\n```", "view", False),
        ("Like this:\n<example>%s</example>", "view", False),
        ("<response>\n%s\n</response>", "view", True),
        ("`%s`", "view", True),
        ("%s", "Tver", False),
    ],
)
def test_a_json_call_counts_only_when_it_is_the_whole_reply(server, client, form, name, is_run):
    server.play(form % json.dumps({"name": name, "arguments": {"path": "a"}}))
    reply = client.complete(HELLO, [Tool.of(view)])
    assert [call.arguments for call in reply.calls] == [{"path": "a"}] * is_run
    assert bool(reply.text) != is_run


def test_a_recited_schema_is_no_call(server, client):
    tool = Tool.of(view)
    server.play(f"<tools>{json.dumps(tool.schema)}</tools>")
    assert client.complete(HELLO, [tool]).calls == []


@pytest.mark.parametrize("text", ["<think>hm</think>Yes", " <think>hm</think>Yes", "</think>Yes"])
def test_think_tags_stay_out_of_the_history(server, client, text):
    server.play(Say(text, reasoning="so</think>"))
    message = client.complete(HELLO).message
    assert (message["content"], message["reasoning"]) == ("Yes", "so")


def test_a_lone_surrogate_does_not_reach_the_server(server, client):
    client.complete([{"role": "user", "content": "a\ud83db"}])
    assert server.told(0) == "a?b"


@pytest.mark.parametrize(
    ("words", "gone"),
    [
        ('"m" does not support thinking', "reasoning_effort"),
        ("Unsupported value: 'temperature'", "temperature"),
        ("Unknown field stream_options", "stream_options"),
        ("'max_tokens' is unsupported.", "max_tokens"),
        ("Bad request", "reasoning_effort"),
    ],
)
def test_an_option_that_is_refused_twice_is_dropped_for_good(server, client, words, gone):
    server.play(*[Raw(400, {"error": {"message": words}})] * 2)
    client.complete(HELLO)
    client.complete(HELLO)
    assert [gone in request for request in server.requests] == [True, True, False, False]
    assert server.requests[0].keys() - server.requests[-1].keys() == {gone}


@pytest.mark.parametrize("guilty", ["reasoning_effort", "temperature", "max_tokens", "top_k"])
def test_an_unexplained_refusal_costs_only_the_guilty_option_for_good(server, guilty):
    server.play(then=itertools.repeat(lambda sent: Raw(400, "No") if guilty in sent else "Yes"))
    client = Client.from_env(options={"top_k": 5})
    assert [client.complete(HELLO).text for _ in range(2)] == ["Yes", "Yes"]
    assert server.requests[0].keys() - server.requests[-1].keys() == {guilty}
    assert guilty == "top_k" or all("top_k" in request for request in server.requests)


def test_the_advice_leaves_out_the_query_which_may_hold_a_key(server):
    with pytest.raises(AgentError, match="OPENAI_BASE_URL") as error:
        Client(f"{server.url}/wrong?key=secret", "m").complete(HELLO)
    assert "secret" not in str(error.value)


@pytest.mark.parametrize("status", [400, 402, 403, 404, 422, 500])
def test_a_stray_refusal_at_the_start_changes_nothing(server, client, status):
    server.play(Raw(status, "temperature"))
    client.complete(HELLO)
    assert server.requests[0] == server.requests[1]


@pytest.mark.parametrize(
    ("refusal", "words"),
    [
        (Raw(402, {"error": "no credit"}), "no credit"),
        (Raw(429, {"error": "you have reached your weekly usage limit"}), "usage limit"),
        (Raw(429, {"error": "Rate limit exceeded: free-models-per-day"}), "per-day"),
        (Raw(403, [{"error": {"message": "subscribe"}}]), "subscribe"),
        (Raw(429, {"error": {"message": "pay", "code": "insufficient_quota"}}), "pay"),
        (Raw(400, {"error": {"message": "No", "metadata": {"raw": "the reason"}}}), "the reason"),
        (Raw(500, {"error": "too little memory"}), "too little memory"),
    ],
)
def test_a_hopeless_start_ends_with_the_servers_words_and_no_advice(server, refusal, words):
    server.play(*[refusal] * 200)
    with pytest.raises(AgentError, match=words) as error:
        Client.from_env(patience=5).complete(HELLO)
    assert "OPENAI_" not in str(error.value) and len(server.requests) < 50


@pytest.mark.parametrize("status", [429, 503])
def test_a_busy_start_is_waited_out(server, status):
    server.play(*[Raw(status)] * 40)
    assert Client.from_env(patience=10).complete(HELLO).text == "Done."


@pytest.mark.parametrize(
    "fault", [Raw(500, "error parsing call: cat django/template/base.py"), Say(finish="abort")]
)
def test_a_request_that_keeps_failing_is_changed_for_that_request_alone(server, client, fault):
    server.play("A", *[fault] * 4)
    for _ in range(3):
        client.complete(HELLO)
    prompts = [server.told(n) for n in range(1, 7)]
    assert prompts[0] == prompts[1] == prompts[-1] == "Hello" and len(set(prompts)) == 4


@pytest.mark.parametrize(
    ("status", "words", "fix"),
    [
        (401, f"bad key {KEY}", "bad key (?!sk-).*OPENAI_API_KEY"),
        (404, "model 'scripted' not found", "not found.*ollama pull scripted"),
        (400, "x does not support tools", "a model that can call tools"),
        (404, "No endpoints found that support tool use", "a model that can call tools"),
        (404, "404 page not found", "OPENAI_BASE_URL.*/v1"),
        (301, "Moved", "OPENAI_BASE_URL"),
    ],
)
def test_a_set_up_mistake_ends_the_run_with_its_fix(server, client, status, words, fix):
    server.play(then=itertools.repeat(Raw(status, {"error": words})))
    with pytest.raises(AgentError, match=fix):
        client.complete(HELLO)
    assert len(server.requests) < 10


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
        Raw(body=event({"refusal": "I cannot."}, "stop")),
        Say("half", finish="content_filter"),
        Say("half", finish=None),
        Say("half", finish="insufficient_system_resource"),
        Say("half", finish="abort"),
        Say("half", finish="server_interrupted"),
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


@pytest.mark.parametrize(
    ("asked", "waited"), [("2", 2), ("86400", 5), ("Fri, 01 Jan 2100 00:00:00 GMT", 5), ("0", 0.25)]
)
def test_retry_after_is_kept_within_bounds(server, client, waits, asked, waited):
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


def test_an_unreachable_server_gets_its_hint_at_once():
    events, url = [], f"http://127.0.0.1:{closed_port()}/v1"
    client = Client(url, "m", patience=2, on_event=lambda kind, data: events.append((kind, data)))
    with pytest.raises(AgentError, match="ollama serve"):
        client.complete(HELLO)
    assert "ollama serve" in next(data for kind, data in events if kind == "notice")


def test_a_url_that_keeps_serving_a_web_page_is_a_set_up_mistake(server):
    server.play(then=itertools.repeat(Raw(body="<!doctype html>")))
    with pytest.raises(AgentError, match="doctype.*OPENAI_BASE_URL"):
        Client.from_env(patience=2).complete(HELLO)


def test_a_blank_reply_is_followed_by_a_pause(server, waits):
    server.play("")
    assert Client.from_env().complete(HELLO).text == "" and sum(waits) > 1


def test_an_answer_may_mention_a_think_tag(server, client):
    server.play("It strips `<think>` tags.")
    assert client.complete(HELLO).text == "It strips `<think>` tags."


def test_signed_reasoning_goes_back_in_whole_blocks(server, client):
    first, second = ({"type": "reasoning.text", "index": index} for index in (0, 1))
    pieces = [first | {"text": "a"}, first | {"text": "b", "signature": None}]
    pieces += [first | {"text": "", "signature": "s"}, second | {"text": "c"}]
    events = [event({"reasoning_details": [piece]}) for piece in pieces]
    server.play(Raw(body=b"".join(events) + event({"content": "Yes"}, "stop")))
    blocks = client.complete(HELLO).message["reasoning_details"]
    assert blocks == [first | {"text": "ab", "signature": "s"}, second | {"text": "c"}]


@pytest.mark.parametrize(
    "words", ["Jinja Exception: unsupported level", "Unexpected reasoning effort high."]
)
def test_a_templates_complaint_drops_the_option_though_it_is_a_500(server, client, words):
    def template(request):
        return Raw(500, {"error": words}) if "reasoning_effort" in request else "Yes"

    server.play(then=itertools.repeat(template))
    assert client.complete(HELLO).text == "Yes" and "temperature" in server.requests[-1]


def test_a_slow_server_is_hung_up_on_only_once(server, after):
    client, allowed = Client.from_env(patience=8), []
    client.http.event_hooks["request"] = [lambda sent: allowed.append(sent.extensions["timeout"])]
    server.play(Say(hang=b""), after(1.5, "Slow"))
    client.complete(HELLO)
    client.complete(HELLO)
    assert allowed[0]["read"] < 1.5 < allowed[-1]["read"]


@pytest.mark.parametrize("position", [0, 1, 2])
def test_a_stall_and_two_errors_at_the_start_do_not_end_the_run(server, position):
    faults = [Raw(500), Raw(500)]
    faults.insert(position, Say(hang=b""))
    server.play(*faults, "Yes")
    assert Client.from_env(patience=8).complete(HELLO).text == "Yes"


@pytest.mark.parametrize("bug", [KeyError, TypeError, httpx.ReadTimeout])
@pytest.mark.parametrize("broken_kind", ["thinking", "text", "reply"])
def test_a_bug_in_the_listener_is_raised_at_once(server, bug, broken_kind):
    def listen(kind, data):
        if kind == broken_kind:
            raise bug("mine")

    server.play(Say("Yes", reasoning="Hm"))
    with pytest.raises(bug, match="mine"):
        Client.from_env(on_event=listen).complete(HELLO)
    assert len(server.requests) == 1


def test_retries_leave_the_callers_messages_alone(server):
    server.routes["/v1/chat/completions"] = lambda request: Raw(503)
    parts = [{"type": "text", "text": "Hello"}]
    with pytest.raises(AgentError):
        Client.from_env(patience=0.5).complete([{"role": "user", "content": parts}])
    assert len(parts) == 1


def test_an_outage_of_400_at_the_start_costs_no_option(server, waits):
    server.play(then=itertools.repeat(lambda request: "Yes" if len(waits) > 2 else Raw(400)))
    client = Client.from_env(options={"seed": 7})
    assert [client.complete(HELLO).text for _ in range(2)] == ["Yes", "Yes"]
    assert all(request.keys() == server.requests[0].keys() for request in server.requests[-2:])


@pytest.mark.parametrize(
    "marks",
    [
        [(0, "a"), (0, "x"), (0, "y"), (1, "b"), (1, "z"), (1, "w")],
        [(0, "a"), (1, None), (2, None), (3, "b"), (4, None), (5, None)],
        [(0, "a"), (1, None), (1, None), (1, "b"), (2, None), (2, None)],
        [(0, "a"), (0, None), (0, None), (1, "b"), (0, None), (0, None)],
    ],
    ids=["new ids", "counting indexes", "indexes off by one", "back to zero"],
)
def test_a_fragment_without_a_name_continues_a_call(server, client, marks):
    pieces = [{"name": "f"}, {"arguments": '{"x"'}, {"arguments": ": 1}"}]
    pieces += [{"name": "g"}, {"arguments": '{"y"'}, {"arguments": ": 2}"}]
    events = [
        event({"tool_calls": [{"index": index, "id": call_id, "function": piece}]})
        for (index, call_id), piece in zip(marks, pieces, strict=True)
    ]
    server.play(Raw(body=b"".join(events) + event(finish="tool_calls")))
    calls = [(call.id, call.name, call.arguments) for call in client.complete(HELLO).calls]
    assert calls == [("a", "f", {"x": 1}), ("b", "g", {"y": 2})]


@pytest.mark.parametrize("is_connection_lost", [False, True])
def test_the_third_dropped_stream_is_a_cut_reply_but_never_twice_in_a_row(is_connection_lost):
    def stream():
        yield whole_call("ls") + whole_call("rm -r b")
        if next(script):
            yield event(finish="tool_calls")
        elif is_connection_lost:
            raise httpx.RemoteProtocolError("peer closed connection")

    script = iter([False] * 9 + [True] + [False] * 3)
    client = Client("http://localhost", "m", patience=5)
    transport = httpx.MockTransport(lambda request: httpx.Response(200, content=stream()))
    client.http = httpx.Client(base_url="http://localhost", transport=transport)
    replies = [client.complete(HELLO) for _ in range(3)]
    assert [(reply.cut, len(reply.calls)) for reply in replies] == [
        (True, 0),
        (False, 2),
        (True, 0),
    ]


def test_tools_and_messages_may_be_the_usual_dicts(server, client):
    schema = Tool.of(view).schema
    usual = {"type": "function", "function": schema}
    server.play(Say(calls=[("view", {"path": "a"})]))
    message = client.complete(HELLO, [usual, schema, Tool.of(view)]).message | {"content": None}
    assert server.requests[0]["tools"] == [usual] * 3
    result = {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": "text"}
    assert client.complete([*HELLO, message, result], [usual]).text == "Done."


@pytest.mark.skipif(not shutil.which("openssl"), reason="it makes the certificate")
def test_a_private_certificate_is_advised_on_and_then_trusted(server, tmp_path, monkeypatch):
    pem = tmp_path / "server.pem"
    make = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=x"
    make += " -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*make.split(), "-keyout", tmp_path / "key", "-out", pem], check=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(pem, tmp_path / "key")
    server.socket = tls.wrap_socket(server.socket, server_side=True)
    url = server.url.replace("http", "https")
    with pytest.raises(AgentError, match="SSL_CERT_FILE") as error:
        Client(url, "m", patience=2).complete(HELLO)
    assert "ollama serve" not in str(error.value)
    monkeypatch.setenv("SSL_CERT_FILE", str(pem))
    assert Client(url, "m", patience=2).complete(HELLO).text == "Done."


def test_plain_http_needs_no_certificate(server, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", "/removed/cacert.pem")
    assert Client.from_env().complete(HELLO).text == "Done."


@pytest.mark.parametrize("repeats_the_name", [False, True])
@pytest.mark.parametrize("ends", [(9, None), (5, 9, 14, None), (None, None)])
def test_arguments_that_come_again_replace_the_earlier_ones(server, client, ends, repeats_the_name):
    def fragment(index, end):
        arguments = json.dumps({"command": f"echo {index}"})[:end]
        name = {"name": "bash"} if repeats_the_name or end == 0 else {}
        piece = {"index": index, "id": f"c{index}", "function": name | {"arguments": arguments}}
        return event({"tool_calls": [piece]})

    pieces = [fragment(index, end) for index in (0, 1) for end in (0, *ends)]
    pieces += [fragment(0, None), fragment(1, None)]  # Both come once more after the last.
    server.play(Raw(body=b"".join([*pieces, event(finish="tool_calls")])))
    reply = client.complete(HELLO)
    assert [call.arguments["command"] for call in reply.calls] == ["echo 0", "echo 1"]
    assert not reply.is_broken


def test_a_redirect_is_named_and_not_followed(server, client):
    server.play(then=itertools.repeat(Raw(307, "x" * 900, {"Location": "/compat/v1"})))
    with pytest.raises(AgentError, match="/compat/v1"):
        client.complete(HELLO)
