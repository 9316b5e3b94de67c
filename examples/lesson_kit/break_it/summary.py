"""The check for the exercise in which the small agent summarises its old turns."""

import re
from dataclasses import dataclass, field

from lesson_kit.break_it.faults import Fault, long_turns
from lesson_kit.loopback import Response
from lesson_kit.scripted_model import SUMMARY, is_aside

FIRST_LIMIT = 60_000  # bytes: five long turns fit, but not six
LATER_LIMIT = 20_000  # One fits, but not two. So the older half is too much, and so are two turns.


@dataclass
class ShrinkingServer(Fault):
    """It lowers its limit at the first refusal, and remembers what became of the summary."""

    asides: list[bytes] = field(default_factory=list)
    last_request: bytes = b""

    def refusal(self, body: bytes) -> Response | None:
        if is_aside(body):
            self.asides.append(body)
        else:
            self.last_request = body
        refusal = super().refusal(body)
        if refusal:
            self.max_body = LATER_LIMIT
        return refusal

    def objection(self) -> str:
        if not any(re.search(rb"\d{4}|echo", aside) for aside in self.asides):
            return "No summary of the old turns was asked for. Call think(messages) in trim."
        if any(len(aside) > LATER_LIMIT for aside in self.asides):
            return "The request for the summary was too large. Send only a part of the old turns."
        if SUMMARY.text.encode() not in self.last_request:
            return "The summary is not in the last request. Add it to the task's message."
        return ""


def summary_check() -> Fault:
    return ShrinkingServer(
        f"The server refuses a long conversation, and then takes only {LATER_LIMIT:,} bytes.",
        "Each trim must leave fewer turns. A summary in the role `assistant` counts as a turn, "
        "and is summarised again for ever. Add it to the task's message.",
        "Trimmer: it drops old turns, and so needs no request that could fail.",
        long_turns(6),
        max_body=FIRST_LIMIT,
    )
