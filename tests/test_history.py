import json

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from scripted import assert_valid, call

from agent import GAP, Agent, AgentError, Tool, essentials, shrink, size_of

SYSTEM, TASK = {"role": "system", "content": "Be brief."}, {"role": "user", "content": "The task"}


def turn(*sizes, reasoning=100):
    calls = [{"id": str(n), "function": {"arguments": "{}"}} for n in range(len(sizes))]
    reply = {"role": "assistant", "content": "ok", "reasoning": "r" * reasoning}
    results = [
        {"role": "tool", "tool_call_id": str(n), "content": "я" * size}
        for n, size in enumerate(sizes)
    ]
    return [reply | ({"tool_calls": calls} if calls else {}), *results]


def dump(size: int, label: str) -> str:
    return f"{label} " + "x" * size


sizes = st.integers(0, 16_000)
turns = st.one_of(
    st.lists(sizes, max_size=3).map(lambda outputs: turn(*outputs)),
    sizes.map(lambda size: [{"role": "user", "content": "u" * size}]),
)


@given(st.lists(turns, min_size=1, max_size=12), st.floats(0, 0.99), st.data())
def test_shrinking_is_always_valid_and_always_smaller(parts, share, data):
    messages = [SYSTEM, TASK, *(message for part in parts for message in part)]
    question = data.draw(st.sampled_from([m for m in messages if m["role"] == "user"]))
    original, floor = json.dumps(messages), size_of([GAP, *essentials(messages, question)])
    assume(size_of(messages) > floor)
    limit = floor + int((size_of(messages) - floor) * share)
    result = shrink(messages, limit, question)
    assert_valid(result)
    assert size_of(result) <= limit < size_of(messages)
    assert result[:3] == [SYSTEM, TASK, GAP] and any(m is question for m in result)
    assert json.dumps(messages) == original


def test_old_output_goes_first_then_old_turns_then_the_newest_output():
    newest = turn(5000)
    messages = [SYSTEM, TASK, *turn(5000), *turn(5000), *newest]
    thinned = shrink(messages, 25_000, TASK)
    assert len(thinned) == len(messages) + 1 and thinned[-2:] == newest
    assert thinned[3]["reasoning"] == "" and "left out" in thinned[4]["content"]
    assert shrink(messages, 11_000, TASK) == [SYSTEM, TASK, GAP, *newest]
    assert 1000 < len(shrink(messages, 5000, TASK)[-1]["content"]) < 2500


def test_a_learned_limit_is_remembered_and_the_newest_result_is_spared(server, client):
    server.max_body = 40_000
    server.play(*(call("dump", size=3000, label=f"turn-{n}") for n in range(60)))
    assert Agent(client, [Tool.of(dump)]).run("The task").ok
    assert len(server.refused_sizes) == 1
    assert all(dump(3000, f"turn-{n}") in server.told(n + 1) for n in range(60))


def test_the_body_never_passes_four_mebibytes(server, client):
    server.play(*(call("dump", size=16_000, label=str(n)) for n in range(8)))
    agent = Agent(client, [Tool.of(dump)], messages=[TASK, *turn(*[16_000] * 119)])
    assert agent.run("Go on").ok
    assert not server.refused_sizes and GAP in server.requests[-1]["messages"]


def test_every_retry_is_smaller_until_nothing_can_go(server, client):
    server.max_body = 10
    agent = Agent(client, messages=[TASK, *turn(4000), *turn(4000, 4000)])
    with pytest.raises(AgentError, match="Nothing more can be left out"):
        agent.run("Go on")
    assert 1 < len(server.refused_sizes) < 15
    assert server.refused_sizes == sorted(set(server.refused_sizes), reverse=True)
