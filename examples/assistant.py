"""Lesson 4: memory, short-term and long-term, for a research assistant with a persona."""

import itertools
import json
import os
import re
import sys
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from lesson_kit.assistant.memory import Memory
from lesson_kit.common import MAX_TURNS, connect, launch, parser_for, say, show, text
from lesson_kit.search import web_search

from agent import Agent, AgentError, Client, Result, positive

PERSONA = """You are a research assistant: curious, exact and brief. Search before you state a \
fact, name your sources, and say when you do not know. When the user tells you a preference or a \
lasting fact, keep it with remember. Keep findings worth rereading with save_findings."""
SUMMARISE = (
    "Summarise this conversation in under 200 words. Keep names, figures and open questions."
)


class Assistant:
    def __init__(self, client: Client, memory: Memory, notes: Path, summarise_after: int) -> None:
        self.memory, self.notes, self.summarise_after = memory, notes, summarise_after
        tools = (web_search, memory.remember, memory.forget, self.save_findings)
        self.agent = Agent(client, tools, system=PERSONA, max_turns=MAX_TURNS)

    def answer(self, question: str) -> Result:
        if len(json.dumps(self.agent.messages[1:], ensure_ascii=False)) > self.summarise_after:
            self.summarise()
        # Memories ride with the question: rewriting the system prompt would spoil the cache.
        memories = self.memory.preferences() + self.memory.recall(question)
        known = "".join(f"\n- {memory}" for memory in memories)
        return self.agent.run(f"{question}\n\nYou remember:{known}" if known else question)

    def summarise(self) -> None:
        """Swap the conversation for its summary. If none comes, nothing is dropped."""
        talk = "\n".join(f"{m['role']}: {m['content']}" for m in self.agent.messages[1:])
        reply = self.agent.client.complete([{"role": "user", "content": f"{SUMMARISE}\n\n{talk}"}])
        if reply.text and not reply.cut:
            self.agent.messages[1:] = [
                {"role": "user", "content": "What have we said so far?"},
                {"role": "assistant", "content": reply.text},
            ]
            show("notice", "The conversation was turned into a summary.")

    def save_findings(self, title: str, markdown: str) -> str:
        """Save findings, with their sources, to a new file."""
        name = "-".join(re.findall(r"\w+", title.lower()))[:60] or "findings"
        self.notes.mkdir(parents=True, exist_ok=True)
        paths = (self.notes / f"{name}-{number}.md" for number in itertools.count(1))
        path = next(path for path in paths if not path.exists())
        path.write_text(f"# {title}\n\n{markdown}\n", encoding="utf-8")
        return f"Saved to {path}."


def typed_questions() -> Iterator[str]:
    for number in itertools.count(1):
        if sys.stdin.isatty():
            print("you> ", end="", file=sys.stderr, flush=True)
        try:
            line = sys.stdin.buffer.readline().decode("utf-8-sig")
        except UnicodeError:
            raise AgentError(f"Line {number} of the input is not UTF-8; save it so.") from None
        if not line:
            return
        if line.strip():
            yield line.strip()


def main() -> int:
    parser = parser_for(__doc__)
    add = parser.add_argument
    add("task", nargs="?", type=text, help="one question; without it, a chat that Ctrl-D ends")
    add("--memory", type=Path, default=Path("assistant/memory.db"), help="default: %(default)s")
    add("--notes", type=Path, default=Path("assistant/notes"), help="default: %(default)s")
    model = os.getenv("OPENAI_EMBEDDING_MODEL", "")
    add("--embedding-model", default=model, help="recall by meaning (OPENAI_EMBEDDING_MODEL)")
    add("--summarise-after", type=positive, default=12_000, help="characters of chat (12000)")
    flags = parser.parse_args()

    client, all_answered = connect(flags), True
    with closing(Memory(flags.memory, client, flags.embedding_model)) as memory:
        assistant = Assistant(client, memory, flags.notes, flags.summarise_after)
        for question in [flags.task] if flags.task else typed_questions():
            result = assistant.answer(question)
            say(result.answer)
            all_answered &= result.ok
    return 0 if all_answered else 1


if __name__ == "__main__":
    launch(main)
