"""The check for the exercise in which the small agent summarises its old turns."""

import re

from lesson_kit.break_it.faults import Fault, long_turns
from lesson_kit.loopback import Response
from lesson_kit.scripted_model import SUMMARY, is_aside

FIRST_LIMIT = 60_000  # Five long turns fit into this many bytes, but not six.
LATER_LIMIT = 20_000  # One fits, but not two. So the older half is too much, and so are two turns.


class ShrinkingServer(Fault):
    """It lowers its limit at the first refusal."""

    def refusal(self, body: bytes) -> Response | None:
        refusal = super().refusal(body)
        if refusal:
            self.max_body = LATER_LIMIT
        return refusal

    def objection(self, bodies: list[bytes], is_done: bool) -> str:
        asides = [body for body in bodies if is_aside(body)]
        # The old turns hold rows of numbers and `echo` commands, so any part of them shows.
        if not any(re.search(rb"\d{4}|echo", aside) for aside in asides):
            return "No summary of the old turns was asked for. Call think(messages) in trim."
        if any(len(aside) > LATER_LIMIT for aside in asides):
            return "The request for the summary was too large. Send only a part of the old turns."
        if not any(SUMMARY.text.encode() in body for body in bodies if not is_aside(body)):
            return "The summary never reached the model. Add it to the task's message."
        return super().objection(bodies, is_done)


def summary_check() -> Fault:
    return ShrinkingServer(
        f"The server refuses a long conversation, and then takes only {LATER_LIMIT:,} bytes.",
        "Each trim must leave fewer turns. A summary in the role `assistant` counts as a turn, "
        "and is summarised again for ever. Add it to the task's message.",
        "Trimmer: it drops old turns, and so needs no request that could fail.",
        long_turns(6),
        max_body=FIRST_LIMIT,
    )
