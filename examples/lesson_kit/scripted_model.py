"""A stand-in for a model: a server on this machine that plays its turns to any agent."""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from lesson_kit.loopback import Response, serve


@dataclass
class Turn:
    text: str = ""
    command: str = ""  # for bash, the one tool that every agent has
    is_cut: bool = False
    breaks_off: bool = False


ANSWER = Turn("I did it.\nDONE")
SUMMARY = Turn("So far I have only looked around.")


def is_aside(request: bytes) -> bool:
    """A request without tools, such as one for a summary, is no turn of the work."""
    return not json.loads(request).get("tools")


@contextmanager
def playing(
    turns: list[Turn], refuse: Callable[[bytes], Response | None] = lambda body: None
) -> Iterator[dict[str, str]]:
    """Serve the turns, and then an answer. Gives the OPENAI_* variables that lead to them."""
    script = iter(turns)

    def respond(path: str, body: bytes) -> Response:
        if refusal := refuse(body):
            return refusal
        return response_for(SUMMARY if is_aside(body) else next(script, ANSWER), body)

    with serve(respond) as url:
        yield {"OPENAI_BASE_URL": url, "OPENAI_MODEL": "scripted", "OPENAI_API_KEY": ""}


def response_for(turn: Turn, request: bytes) -> Response:
    """Streamed or not, as the agent asks."""
    message: dict[str, Any] = {"role": "assistant", "content": turn.text}
    if turn.command:
        function = {"name": "bash", "arguments": json.dumps({"command": turn.command})}
        call_id = f"call_{os.urandom(4).hex()}"
        message["tool_calls"] = [{"id": call_id, "type": "function", "function": function}]
    finish = "length" if turn.is_cut else "tool_calls" if turn.command else "stop"
    if json.loads(request).get("stream"):
        choices = [{"delta": message}, {"delta": {}, "finish_reason": finish}]
        events = [*(json.dumps({"choices": [choice]}) for choice in choices), "[DONE]"]
        text, kind = "".join(f"data: {event}\n\n" for event in events), "text/event-stream"
    else:
        choice = {"message": message, "finish_reason": finish}
        text, kind = json.dumps({"choices": [choice]}), "application/json"
    return Response(text, content_type=kind, breaks_off=turn.breaks_off)
