import itertools
import json
from functools import partial
from typing import Literal

import pytest
from scripted import Say, call

from agent import Agent, AgentError, Tool


def echo(text: str) -> str:
    """Say it back."""
    return text


def order(
    size: Literal["s", "m"],
    counts: list[int],
    prices: dict[str, float] | None = None,
    label: str = "",
    gift: bool = False,
):
    return json.dumps([size, counts, prices, label, gift])


@pytest.fixture
def agent(client):
    return Agent(client, tools=[echo], system="Be brief.")


def test_calls_run_in_order_and_a_plain_reply_ends_the_run(server, agent):
    server.play(Say(calls=[("echo", {"text": "one"}), ("echo", {"text": "two"})]), "Finished")
    result = agent.run("go")
    assert (result.status, result.answer, result.ok) == ("success", "Finished", True)
    assert server.told(1) == "one\ntwo"


def test_a_second_run_continues_the_conversation(server, agent):
    server.play("A", "B")
    agent.run("first")
    agent.run("second")
    assert [m["content"] for m in agent.messages] == ["Be brief.", "first", "A", "second", "B"]


def test_an_empty_reply_is_no_answer_and_is_not_stored(server, agent):
    server.play(" \n", "Real")
    assert agent.run("go").answer == "Real"
    assert all(message["content"].strip() for message in agent.messages)


def test_the_end_of_cut_reasoning_comes_back_in_a_user_note(server, agent):
    thought = " ".join(f"Case {n} gives {n**3}." for n in range(900)) + " So the cause is"
    server.play(Say(reasoning=thought, finish="length"))
    agent.run("go")
    note = server.requests[1]["messages"][-1]
    assert note["role"] == "user"
    assert note["content"].endswith(thought[-4000:]) and len(note["content"]) < 4500


@pytest.mark.parametrize(
    "thought",
    [
        "Let me retry.\n" * 900,
        "".join(f"Step {n}: Let me retry. I will write the file now.\n" for n in range(300)),
        ("Let me retry. " + " ".join(str(n**3) for n in range(200))) * 8,
    ],
    ids=["short", "counting", "long"],
)
@pytest.mark.parametrize("calls", [[], [("echo", {"text": "x"})]])
def test_looping_reasoning_is_not_fed_back(server, agent, thought, calls):
    server.play(Say(reasoning=thought, calls=calls, finish="length"))
    agent.run("go")
    assert "Let me retry" not in json.dumps(server.requests[1])


def test_a_cut_call_is_neither_run_nor_stored_but_a_whole_one_is(server, agent):
    server.play(
        Say(calls=[("echo", {"text": "whole"}), ("echo", '{"text": "hal')], finish="length")
    )
    agent.run("go")
    assert server.told(1).startswith("whole\n") and len(server.told(1)) > len("whole\n")
    assert "hal" not in json.dumps(server.requests[1]["messages"])


@pytest.mark.parametrize(
    "cycle",
    [
        [Say()],
        [call("echo", text="a"), call("echo", text="b")],
        [Say(reasoning=f"thought {n}", finish="length") for n in range(50)],
    ],
    ids=["empty", "alternating", "cut"],
)
def test_turns_with_nothing_new_draw_a_warning_and_then_end_the_run(server, agent, cycle):
    ticks = itertools.count()
    agent.footer = lambda: f" [{next(ticks)}]"
    server.play(then=itertools.cycle(cycle))
    assert agent.run("go").status == "failed"
    assert 12 <= len(server.requests) <= 14
    assert len(server.told(-1)) > len(server.told(2)) + 20


def test_something_new_resets_the_idle_count(server, agent):
    server.play(*[Say()] * 10, call("echo", text="new"), *[Say()] * 10, "Finished")
    assert agent.run("go").answer == "Finished"


def test_an_objection_sends_the_answer_back(server, agent):
    agent.review = lambda answer: "" if answer == "right" else "Try again."
    server.play("wrong", "right")
    assert agent.run("go").answer == "right"
    assert server.told(1) == "Try again."


def test_max_turns_bounds_a_run(server, client):
    server.play(then=(call("echo", text=str(n)) for n in itertools.count()))
    result = Agent(client, [Tool.of(echo)], max_turns=4).run("go")
    assert (result.status, result.ok, len(server.requests)) == ("failed", False, 4)


def test_what_a_tool_raises_and_an_unknown_tool_become_text(server, client):
    def fail():
        raise OSError("disk on fire")

    server.play(call("fail"), call("grep"))
    Agent(client, [Tool.of(fail)]).run("go")
    assert server.told(1) == "OSError: disk on fire"
    assert "grep" in server.told(2) and "fail" in server.told(2)


def test_plain_functions_stand_beside_tools(server, client):
    server.play(call("echo", text="hi"), call("order", size="s", counts="[1]"))
    assert Agent(client, [echo, Tool.of(order)]).run("go").ok
    assert server.requests[0]["tools"][0]["function"] == Tool.of(echo).schema
    assert server.told(1) == "hi" and json.loads(server.told(2))[:2] == ["s", [1]]


@pytest.mark.parametrize("tool", [Tool.of(echo).schema, "echo", None, partial(echo)])
def test_what_is_no_tool_is_named_before_the_first_request(server, client, tool):
    with pytest.raises(AgentError) as error:
        Agent(client, [echo, tool]).run("go")
    assert repr(tool) in str(error.value) and not server.requests


def test_a_schema_comes_from_type_hints():
    assert Tool.of(echo).schema["description"] == "Say it back."
    assert Tool.of(order).schema["parameters"] == {
        "type": "object",
        "properties": {
            "size": {"type": "string", "enum": ["s", "m"]},
            "counts": {"type": "array", "items": {"type": "integer"}},
            "prices": {"type": "object"},
            "label": {"type": "string"},
            "gift": {"type": "boolean"},
        },
        "required": ["size", "counts"],
    }


def test_a_type_that_json_lacks_is_refused_when_the_tool_is_made():
    def tool(when: complex): ...

    with pytest.raises(TypeError, match="complex"):
        Tool.of(tool)


GOOD = {"size": "s", "counts": [1, 2], "label": "7"}


@pytest.mark.parametrize(
    "arguments",
    [
        {"arguments": GOOD},
        {"input": json.dumps(GOOD)},
        GOOD | {"counts": "[1, 2]"},
        GOOD | {"counts": ["1", 2]},
        GOOD | {"gift": "false", "prices": None},
        GOOD | {"description": "a remark that some models add"},
    ],
)
def test_unambiguous_slips_are_mended(arguments):
    assert json.loads(Tool.of(order).call(arguments)) == ["s", [1, 2], None, "7", False]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({}, "counts"),
        (GOOD | {"size": "xl"}, "xl"),
        (GOOD | {"counts": [1.5]}, "integer"),
        (GOOD | {"cwd": "/"}, "cwd"),
        (GOOD | {"gift": 3}, "boolean"),
    ],
)
def test_other_slips_are_answered_with_their_cause(server, client, arguments, cause):
    server.play(call("order", **arguments))
    Agent(client, [Tool.of(order)]).run("go")
    assert "Error" in server.told(1) and cause in server.told(1)


def test_a_run_goes_on_after_ctrl_c_inside_a_tool(server, client):
    def wait():
        raise KeyboardInterrupt

    agent = Agent(client, [Tool.of(echo), Tool.of(wait)])
    server.play(Say(calls=[("echo", {"text": "one"}), ("wait", {}), ("echo", {"text": "two"})]))
    with pytest.raises(KeyboardInterrupt):
        agent.run("go")
    assert agent.run("go on").ok
    results = [m["content"] for m in server.requests[1]["messages"] if m["role"] == "tool"]
    assert results == ["one", "[interrupted]", "[interrupted]"]


def test_a_saved_conversation_can_be_resumed(server, agent, client):
    agent.run("first")
    Agent(client, system="Be brief.", messages=agent.messages).run("second")
    roles = [message["role"] for message in server.requests[1]["messages"]]
    assert roles == ["system", "user", "assistant", "user"]


@pytest.mark.parametrize("arguments", [r'{"text": "a\sb"}', "{'text': 'a'}", '{"text": "a"', "a"])
@pytest.mark.parametrize("text", ["", "Let me see."])
def test_a_call_that_is_not_json_costs_a_turn(server, agent, arguments, text):
    server.play(Say(text, [("echo", arguments)]), "Finished")
    assert agent.run("go").answer == "Finished" and not agent.client.usage["cut_replies"]
    assert "JSON" in server.told(1)


def test_only_a_call_that_repeats_the_one_before_it_is_dropped(server, client):
    def note(a: int, b: int):
        noted.append(a)

    noted = []
    test, same_test = ("note", {"a": 1, "b": 0}), ("note", {"b": 0, "a": 1})
    server.play(Say(calls=[test, same_test, ("note", {"a": 2, "b": 0}), test]), Say(calls=[test]))
    Agent(client, [Tool.of(note)]).run("go")
    assert noted == [1, 2, 1, 1]


@pytest.mark.parametrize("tag", ["｜DSML｜", "｜｜DSML｜｜ "])
def test_a_call_in_deepseeks_syntax_is_never_the_answer(server, agent, tag):
    leak = f'<{tag}invoke name="echo">'
    server.play(leak, leak, "Finished")
    assert agent.run("go").answer == "Finished"
    assert all(leak not in m["content"] for m in agent.messages if m["role"] == "assistant")


def test_null_means_the_default_if_there_is_one():
    def page(after: int | None, limit: int | None = 10, order: str = "new"):
        return after, limit, order

    nulls = dict.fromkeys(["after", "limit", "order"])
    assert Tool.of(page).call(nulls) == "(None, 10, 'new')"


def test_a_tool_may_be_made_by_hand_from_any_callable():
    tool = Tool(partial(echo), Tool.of(echo).schema)
    assert tool.call({"text": "hi"}) == "hi"
