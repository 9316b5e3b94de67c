"""Lesson 6: a team of agents: researcher, writer, editor. Plain Python decides who speaks next."""

from collections.abc import Callable

from lesson_kit.calculator import calculate
from lesson_kit.common import MAX_TURNS, answer_of, connect, launch, parser_for, say, show
from lesson_kit.search import web_search
from lesson_kit.verdict import VERDICT_FORMAT, read_verdict

from agent import Agent, AgentError, Client

RESEARCHER = """You are the researcher. Search for what the assignment needs, and reply with short \
notes, each fact with its source. If the search fails or finds nothing, say so; invent nothing."""
WRITER = """You are the writer. Write what the assignment asks for, from the notes alone, and \
check its length with count_words. Reply with the whole text and nothing else."""
EDITOR = f"""You are the editor. Pass a draft only if it meets the assignment and the notes \
support every claim. Check its figures with calculate. {VERDICT_FORMAT}"""


def count_words(text: str) -> int:
    """Count the words in a text."""
    return len(text.split())


def member(
    client: Client, name: str, role: str, tool: Callable[..., object]
) -> Callable[[str], str]:
    """Someone to ask. Each has a conversation of its own, and sees only what it is handed."""
    agent = Agent(client, [tool], system=role, max_turns=MAX_TURNS)

    def ask(request: str) -> str:
        show("notice", f"--- {name} ---")
        return answer_of(agent.run(request))

    return ask


def write(assignment: str, client: Client, max_revisions: int) -> tuple[str, bool]:
    """The last draft, and whether the editor passed it."""
    researcher = member(client, "researcher", RESEARCHER, web_search)
    writer = member(client, "writer", WRITER, count_words)
    editor = member(client, "editor", EDITOR, calculate)

    brief = f"Assignment: {assignment}\n\nNotes:\n{researcher(assignment)}"
    draft = writer(brief)
    try:
        verdict = read_verdict(editor(f"{brief}\n\nDraft:\n{draft}"))
        for _ in range(max_revisions):
            if verdict.passed:
                break
            draft = writer(f"The editor sends it back: {verdict.critique}")
            verdict = read_verdict(editor(f"Revised draft:\n{draft}"))
    except AgentError as error:  # a draft that nobody passed is still worth having
        show("notice", f"error: {error}")
        return draft, False
    return draft, verdict.passed


def main() -> int:
    parser = parser_for(__doc__, "what to write, such as '200 words on the Tunguska event'")
    parser.add_argument("--max-revisions", type=int, default=2, help="default: 2")
    flags = parser.parse_args()

    draft, passed = write(flags.task, connect(flags), flags.max_revisions)
    say(draft)
    show("notice", "The editor passed this draft." if passed else "The editor did not pass it.")
    return 0 if passed else 1


if __name__ == "__main__":
    launch(main)
