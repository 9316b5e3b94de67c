"""Lesson 1: ReAct with your own tools, asked zero-shot, or few-shot with a chain of thought."""

from datetime import date

from lesson_kit.calculator import calculate
from lesson_kit.common import MAX_TURNS, answer_of, connect, launch, parser_for, say
from lesson_kit.search import web_search

from agent import Agent

ZERO_SHOT = "Answer the question. Look facts up with web_search and do arithmetic with calculate."
WORKED_EXAMPLES = """

Think step by step, as in these examples.

Question: What is 15% of 240?
Thought: this is only arithmetic.
You call calculate with "240 * 15 / 100" and get 36.0.
Answer: 36 (240 * 15 / 100).

Question: How many years lay between the first powered flight and the first Moon landing?
Thought: I need both years, and then their difference.
You call web_search with "first powered flight" and learn 1903.
You call web_search with "first Moon landing" and learn 1969.
You call calculate with "1969 - 1903" and get 66.
Answer: 66 years (1969 - 1903). Sources: Wright Flyer, Apollo 11."""


def today() -> str:
    """Today's date."""  # the name, the type hints and this line are all that the model sees
    return date.today().isoformat()


def main() -> int:
    parser = parser_for(__doc__, "a question that needs a fact or a sum")
    parser.add_argument("--few-shot", action="store_true", help="show the model worked examples")
    flags = parser.parse_args()

    system = ZERO_SHOT + WORKED_EXAMPLES if flags.few_shot else ZERO_SHOT
    agent = Agent(connect(flags), [calculate, web_search, today], system, max_turns=MAX_TURNS)
    say(answer_of(agent.run(flags.task)))
    return 0


if __name__ == "__main__":
    launch(main)
