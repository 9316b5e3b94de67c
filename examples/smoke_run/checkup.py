"""Checks an endpoint before a real task, a line for each question, with the fix for a failure."""

from lesson_kit.common import say
from lesson_kit.ping import PING, PING_TOOLS

from agent import AgentError, Client
from smoke_run.watch import Watch, showing_the_wait

NO_THINKING = """--option reasoning_effort=none (if the server ignores that, \
--option 'chat_template_kwargs={"enable_thinking": false}')"""
ASK_FOR_THOUGHT = {"role": "user", "content": "Is 4,199 a prime? Work it out step by step."}


def line(mark: str, question: str, detail: str = "") -> None:
    say(f"{mark:<5}{question}" + (f": {detail}" if detail else ""))


def check_endpoint(client: Client, tells_context: bool) -> bool:
    """Whether a run can start at all. What would only make it worse is a warning."""
    Watch(tells_context).attach_to(client)
    try:
        with showing_the_wait(client):
            reply = client.complete([PING], PING_TOOLS, max_tokens=256)
    except AgentError as error:
        line("FAIL", "model answers", str(error))  # the client's words say what to do
        return False
    line("ok", "model answers")
    if reply.calls:
        line("ok", "calls tools")
    elif reply.cut and reply.reasoning:
        line("warn", "calls tools", f"it thought for long; try {NO_THINKING}")
    else:
        line("warn", "calls tools", "it takes tools but called none; try a larger model")
    with showing_the_wait(client):
        try:
            mark, detail = check_reasoning(client)
        except AgentError as error:
            mark, detail = "warn", str(error)
    line(mark, "reasoning reaches the prompt", detail)
    return True


def check_reasoning(client: Client) -> tuple[str, str]:
    """Replay one turn with and without reasoning. If it counts, the prompt grows."""
    if not client.complete([ASK_FOR_THOUGHT], max_tokens=16).reasoning:
        return "skip", "no thinking was seen, even on a question that needs some"
    function = {"name": "ping", "arguments": '{"word": "hello"}'}
    call = {"id": "call_1", "type": "function", "function": function}
    result = {"role": "tool", "tool_call_id": "call_1", "content": "hello"}

    def prompt_tokens_with(thought: str) -> int:
        turn = {"role": "assistant", "content": "", "tool_calls": [call], "reasoning": thought}
        return client.complete([PING, turn, result], PING_TOOLS, max_tokens=16).usage["tokens_in"]

    bare, full = prompt_tokens_with(""), prompt_tokens_with("I should call the tool. " * 50)
    if not bare:
        return "skip", "the server reports no token counts"
    if full - bare < 100:
        return "warn", "the model forgets its thoughts; update the server or the template"
    return "ok", f"{bare} prompt tokens without it, {full} with it"
