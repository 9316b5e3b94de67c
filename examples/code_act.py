"""Lesson 2: code as action. The model writes fenced blocks, so it needs no tool calling."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field

from lesson_kit.code_act.flags import add_code_flags, code_client, confirmed_runner
from lesson_kit.code_act.replies import OTHER_WRAPPING, CodeClient, blocks_in
from lesson_kit.code_act.runner import Runner
from lesson_kit.common import MAX_TURNS, answer_of, launch, parser_for, say

from agent import Agent, Result

SYSTEM = """You act by writing code. Each ```python or ```bash block in your reply is run, in \
order, so write none as mere advice. You see only what it prints. Python variables last from \
block to block; bash starts afresh each time. Python has web_search(query) -> str built in. You \
may first think inside <thinking></thinking>; that text is not kept. When the task is done, give \
your answer with no code block."""
RECHECK = "Check once that you did what was asked, with code if needed. Then answer again."
NO_CODE = (
    "No code has run yet. Do the task in a ```python block, or if it needs none, answer again."
)
NOT_A_BLOCK = """Nothing was run. Code runs only between a line ```python or ```bash and a line \
```. If that was your answer, give it again."""
CUT = "Your reply hit the output limit. The blocks shown here ran; nothing after them did."


@dataclass
class Review:
    """To the loop every reply is an answer. This sends one with code back with its results."""

    client: CodeClient
    runner: Runner
    check: Callable[[str], str]
    has_run_code: bool = False
    notes_sent: set[str] = field(default_factory=set)

    def __call__(self, reply: str) -> str:
        if blocks := blocks_in(reply):
            self.has_run_code = True
            self.notes_sent.discard(NOT_A_BLOCK)  # the next slip deserves its note too
            results = [self.run(language, code) for language, code in blocks]
            return "\n\n".join([*results, CUT] if self.client.was_cut else results)
        if OTHER_WRAPPING.search(reply) and self.once(NOT_A_BLOCK):
            self.notes_sent.add(NO_CODE)  # this note says as much
            return NOT_A_BLOCK
        return self.check(reply) or self.once(RECHECK if self.has_run_code else NO_CODE)

    def run(self, language: str, code: str) -> str:
        """The block paired with its result, so that the model cannot mix up which is whose."""
        mask = self.client.hide_key(self.client.api_key)
        if mask != self.client.api_key and mask in code:  # In a file it would replace the real key.
            return f"A block was not run: {mask} only stands for a secret. Leave that alone."
        output = self.runner.python(code) if language == "python" else self.runner.bash(code)
        return f"```{language}\n{code}```\nResult:\n{output or '(nothing printed)'}"

    def once(self, note: str) -> str:
        """The note, unless the model has had it. Then it knows, and its answer stands."""
        if note in self.notes_sent:
            return ""
        self.notes_sent.add(note)
        return note


def code_act(
    task: str,
    client: CodeClient,
    runner: Runner,
    check: Callable[[str], str] = lambda answer: "",
    max_turns: int = MAX_TURNS,
) -> Result:
    """Work on the task in code. `check` may object to an answer."""
    review = Review(client, runner, check)
    return Agent(client, system=SYSTEM, review=review, max_turns=max_turns).run(task)


def main() -> int:
    parser = parser_for(__doc__, "something that code can do")
    add_code_flags(parser)
    flags = parser.parse_args()

    client = code_client(flags)
    with closing(confirmed_runner(flags)) as runner:
        say(answer_of(code_act(flags.task, client, runner)))
    return 0


if __name__ == "__main__":
    launch(main)
