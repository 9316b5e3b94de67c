"""`trim` alone, on the histories that other people's loops make."""

import copy
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent import TooLarge, trim


def said(role, content):
    return {"role": role, "content": content}


def acting(label, *results, content=None):
    function = {"name": "read", "arguments": json.dumps({"path": f"{label}.txt"})}
    ids = [f"{label}-{n}" for n in range(len(results))]
    calls = [{"id": each, "type": "function", "function": function} for each in ids]
    answers = [
        said("tool", text) | {"tool_call_id": each} for each, text in zip(ids, results, strict=True)
    ]
    return [said("assistant", content) | {"tool_calls": calls}, *answers]


def all_trims(messages, *question):
    """Each history from the given one to the shortest."""
    histories = [messages]
    with pytest.raises(TooLarge):
        for _ in range(50):
            histories.append(trim(histories[-1], *question))
    return histories


texts = st.sampled_from(["", "ok", "long " * 900, [{"type": "text", "text": "part " * 900}]])


@st.composite
def histories(draw):
    messages = draw(st.sampled_from([[], [said("system", "Be brief. " * 99)]])).copy()
    messages += draw(st.sampled_from([[], [said("assistant", "Hello.")]]))
    messages.append(said("user", "The task. " * 99))
    for n in range(draw(st.integers(0, 12))):
        if draw(st.booleans()):
            results = draw(st.lists(texts, min_size=1, max_size=3))
            messages += acting(n, *results, content=draw(st.none() | texts))
        else:
            messages.append(said("assistant", draw(texts)) | {"tool_calls": None})
        if messages[-1]["role"] == "assistant" or draw(st.booleans()):
            messages.append(said("user", draw(st.sampled_from(["Go on.", f"Why {n}? " * 99]))))
    return messages


@given(histories())
def test_each_trim_is_shorter_and_valid_and_keeps_what_matters(messages):
    untouched = copy.deepcopy(messages)
    trims = all_trims(messages)
    sizes = [len(json.dumps(history)) for history in trims]
    assert messages == untouched and sizes == sorted(set(sizes), reverse=True)
    asked = [m for m in messages if m["role"] == "user"]
    for history in trims:
        still_asked = [m for m in history if m["role"] == "user"]
        assert (still_asked[0], still_asked[-1]) == (asked[0], asked[-1])
        assert history[0] == messages[0]
        assert history[-1].get("tool_call_id") == messages[-1].get("tool_call_id")
        calls = [call for m in history for call in m.get("tool_calls") or []]
        results = [m["tool_call_id"] for m in history if m["role"] == "tool"]
        assert [call["id"] for call in calls] == results
        assert all(isinstance(json.loads(call["function"]["arguments"]), dict) for call in calls)


def test_old_turns_go_first_then_the_result_halves_and_the_arguments_go_last():
    task, last = said("user", "Task"), acting("new", "Start " + "x" * 4000)
    _, without_old, *halves, emptied = all_trims([task, *acting("old", "x"), *last])
    assert without_old == [task, *last] and len(halves) > 2
    assert all(history[1] == last[0] for history in halves)
    assert "new.txt" not in json.dumps(emptied) and emptied[-1]["content"].startswith("Start")


@pytest.mark.parametrize("question", [said("user", "Why?"), "Why?"])
def test_a_question_may_be_passed_as_an_equal_message_or_as_its_text(question):
    messages = [said("user", "Task"), said("assistant", "Yes"), said("user", "Why?")]
    messages += [*acting("a", "x"), said("assistant", "Hm"), said("user", "A note")]
    assert said("user", "Why?") in all_trims(messages, question)[-1]


def test_a_question_that_was_asked_often_is_kept_once():
    again = [said("assistant", "Yes"), said("user", "Go on.")]
    assert all_trims([said("user", "Task"), *again * 50])[-1] == [said("user", "Task"), *again]
