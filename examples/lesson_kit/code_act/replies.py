"""Finds the code in a reply, and leaves the thinking out of it."""

import re
import textwrap
from typing import Any

from agent import Client

FENCE = re.compile(r"^[ \t]*(`{3,})[ \t]*(\w*)[^\n`]*\n(.*?)^[ \t]*\1`*[ \t\r]*$", re.M | re.S)
THINKING = re.compile(r"<thinking>.*?(</thinking>|\Z)", re.S)
OTHER_WRAPPING = re.compile(r'```|~~~|</\w+>|<\|?tool_call|"(arguments|code|command)":')
LANGUAGES = dict.fromkeys(["python", "python3", "py"], "python")
LANGUAGES |= dict.fromkeys(["bash", "sh", "shell"], "bash")


def blocks_in(reply: str) -> list[tuple[str, str]]:
    """The language and the code of each whole block."""
    return [
        (LANGUAGES[language.lower()], textwrap.dedent(code))
        for _, language, code in FENCE.findall(reply)
        if language.lower() in LANGUAGES
    ]


class CodeClient(Client):
    """Tidies each reply before the loop sees it."""

    was_cut = False  # whether the newest reply hit the output limit

    def complete(self, *arguments: Any, **options: Any) -> Any:
        reply = super().complete(*arguments, **options)
        # Thinking has done its work, whether it came in tags or in a field of its own.
        reply.text, reply.reasoning = THINKING.sub("", reply.text).strip(), ""
        calls = {"tool_calls": reply.message["tool_calls"]} if reply.calls else {}
        reply.message = {"role": "assistant", "content": reply.text} | calls
        # The loop would drop a cut reply, although the blocks before the cut are worth running.
        self.was_cut = reply.cut
        if blocks_in(reply.text):
            reply.cut = False
        return reply
