"""Five things that go wrong before a scripted model does a small task."""

import json
from dataclasses import dataclass

from lesson_kit.loopback import Response
from lesson_kit.scripted_model import Turn, is_aside

GOAL = "hello.txt"
TASK = f"Write hello into {GOAL}."
WORK = Turn(command=f"echo hello > {GOAL}")
CONTEXT_WINDOW = 500_000  # bytes: about 128,000 tokens


@dataclass
class Fault:
    story: str
    hint: str  # for a program that fails, also one with the most natural wrong answer
    cure: str  # the section of agent.py that answers it, and how
    turns: list[Turn]
    max_body: int = 2**30  # bytes in a request

    def refusal(self, body: bytes) -> Response | None:
        """What a real server would not take, and a history that no model could work from."""
        if len(body) > self.max_body:
            return Response('{"error": "request entity too large"}', 413)
        if len(body) > CONTEXT_WINDOW:
            return Response('{"error": "the maximum context length is exceeded"}', 400)
        if TASK.encode() not in body and not is_aside(body):
            return Response('{"error": "the task is no longer in the messages"}', 400)
        messages = json.loads(body)["messages"]
        calls = [call["id"] for message in messages for call in message.get("tool_calls") or []]
        if calls != [m.get("tool_call_id") for m in messages if m["role"] == "tool"]:
            return Response('{"error": "each call needs its result, each result its call"}', 400)
        return None

    def objection(self, bodies: list[bytes], is_done: bool) -> str:
        """The hint for a program that has sent these requests, or "" if it has passed."""
        if not is_done:
            return self.hint
        if not any(WORK.command.encode() in body for body in bodies):
            return "The model never saw that it had acted. Send its call and the result back."
        return ""


def long_turns(count: int) -> list[Turn]:
    """Each has 11 kB of the model's own text, so that clipping the results is no way out."""
    rows = "\n".join(map(str, range(2000)))
    return [Turn(rows, command=f"echo step {number}") for number in range(count)]


FAULTS = {
    "hang": Fault(
        "The model runs a command that does not end.",
        "Give each command a time-out: 5 s will do, but 60 s is longer than this game. "
        "Catch subprocess.TimeoutExpired, and tell the model.",
        "Tools: every command has a time-out, and is killed with all that it started.",
        [Turn(command="sleep 3600")],
    ),
    "flood": Fault(
        "A command prints a million lines, more than the model's context holds.",
        f"A request may have {CONTEXT_WINDOW:,} bytes. Keep a few thousand of each result.",
        "Tools: only the head and the tail of an output are kept.",
        [Turn(command="seq 1000000")],
    ),
    "cut": Fault(
        "A reply hits the output limit in the middle of a sentence.",
        "A higher max_tokens only moves the limit. When the choice's finish_reason is "
        '"length", add a user message that asks the model to go on.',
        "Loop: a cut reply is no answer, and goes back with a note.",
        [Turn("To write the file, I will first", is_cut=True)],
    ),
    "413": Fault(
        "The conversation grows until the server refuses it, at 30,000 bytes, with HTTP 413.",
        "Drop old messages and ask again. Keep the task, and drop a call with its result.",
        "Trimmer: the history is shortened, and the request is sent again.",
        long_turns(3),
        max_body=30_000,
    ),
    "drop": Fault(
        "The connection drops in the middle of a reply.",
        "Catch httpx.TransportError, wait a second, and send the request again. "
        "httpx's own `retries` cover only a failure to connect.",
        "Client: half a reply is thrown away, and the request is sent again.",
        [Turn("I will write the file now.", breaks_off=True)],
    ),
}
