import json
import shutil
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest
from lesson_kit.assistant.memory import Memory
from scripted import Raw, Say, call

FACTS = ["The user owns a beagle", *(f"Invoice {n} was paid" for n in range(8))]
LEARN = Say(calls=[("remember", {"text": fact}) for fact in FACTS])


def test_a_second_run_recalls_by_words_and_keeps_preferences(server, lesson):
    server.play(LEARN, call("remember", text="Answer in French", kind="preference"))
    lesson("assistant", "Learn this")
    assert lesson("assistant", 'Any "beagles" NOT (cats*?').returncode == 0
    assert server.told(-1).endswith("You remember:\n- Answer in French\n- The user owns a beagle")
    server.play(call("forget", text="Answer in French"))
    lesson("assistant", "English, please")
    for unrelated in ("?", "What is the capital of Peru?"):
        lesson("assistant", unrelated)
        assert "You remember" not in server.told(-1)


def test_recall_by_meaning_embeds_each_fact_once_for_each_model(server, lesson):
    embedded = []

    def embed(request):
        texts = json.loads(request.body)["input"]
        embedded.append(len(texts))
        vectors = [[1, 0] if "dog" in text or "beagle" in text else [0, 1] for text in texts]
        items = [{"index": n, "embedding": vector} for n, vector in enumerate(vectors)]
        del items[0]["index"]  # as Gemini does
        return Raw(body={"data": items[::-1]})

    server.routes["/v1/embeddings"] = embed
    server.play(LEARN)
    lesson("assistant", "Learn this")
    for model in ("one", "one", "two"):
        lesson("assistant", "Which dog?", "--embedding-model", model)
        assert "You remember:\n- The user owns a beagle" in server.told(-1)
    assert embedded == [10, 1, 10]


def test_without_embeddings_it_says_so_and_recalls_by_words(server, lesson):
    server.play(LEARN)
    done = lesson("assistant", "--embedding-model", "gone", input="Learn this\nMy beagle?\n")
    assert "HTTP 404" in done.stderr and "- The user owns a beagle" in server.told(-1)


def test_a_long_chat_turns_into_a_summary(server, lesson):
    server.play("long " * 100, "We spoke of Tver.", "Second answer")
    done = lesson("assistant", "--summarise-after", "300", input="First\n\nSecond\n")
    assert done.stdout.endswith("Second answer\n") and "long long" in server.told(1)
    history = json.dumps(server.requests[2])
    assert "We spoke of Tver." in history and "long long" not in history


def test_findings_are_saved_and_never_overwritten(server, wikipedia, lesson, folder):
    saves = [call("save_findings", title="../Tver", markdown=text) for text in ("one", "two")]
    server.play(call("web_search", query="Tver"), *saves)
    lesson("assistant", "Research Tver", "--notes", "notes")
    assert "Volga" in server.told(1)
    assert {file.name: file.read_text() for file in (folder / "notes").iterdir()} == {
        "tver-1.md": "# ../Tver\n\none\n",
        "tver-2.md": "# ../Tver\n\ntwo\n",
    }


def test_a_store_of_the_first_release_opens_whole(server, lesson, folder):
    """That release wrote the file, with made-up memories. Two have vectors of the model "tiny"."""
    shutil.copy(Path(__file__).with_name("memory-format-1.db"), folder / "old.db")
    embedded = []

    def embed(request):
        embedded.extend(json.loads(request.body)["input"])
        return Raw(body={"data": [{"embedding": [1, 0]}, {"embedding": [1, 1]}]})

    server.routes["/v1/embeddings"] = embed
    lesson("assistant", "Dog?", "--memory", "old.db", "--embedding-model", "tiny")
    assert embedded == ["Dog?", "The user likes tea"]
    assert server.told(0).split("\n- ")[1:] == [
        "Answer in French",
        "The user owns a beagle",
        "The user likes tea",
        "The user lives in Тверь",
    ]
    lesson("assistant", "Тверь?", "--memory", "old.db")
    assert server.told(1).endswith("- Answer in French\n- The user lives in Тверь")


def test_first_starts_at_once_all_work(client, folder):
    together = threading.Barrier(4, timeout=30)

    def start(path, number):
        together.wait()
        with closing(Memory(path, client)) as memory:
            memory.remember(str(number), "preference")

    for path in (folder / f"{attempt}.db" for attempt in range(5)):
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(start, [path] * 4, range(4)))
        with closing(Memory(path, client)) as memory:
            assert sorted(memory.preferences()) == ["0", "1", "2", "3"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "cp1251", "utf-16"])
def test_piped_questions_are_read_as_utf_8_or_refused(server, lesson, folder, encoding):
    (folder / "questions").write_bytes("Где Тверь?\r\n".encode(encoding))
    with open(folder / "questions") as questions:
        done = lesson("assistant", stdin=questions)
    if encoding == "utf-8-sig":
        assert server.requests[0]["messages"][-1]["content"] == "Где Тверь?"
    else:
        assert (done.returncode, server.requests) == (1, []) and "not UTF-8" in done.stderr


@pytest.mark.parametrize("version", [0, 1, 2, None])
def test_a_foreign_or_newer_store_is_refused_and_left_alone(server, lesson, folder, version):
    store = folder / "other.db"
    with closing(sqlite3.connect(store)) as db:
        db.executescript(f"CREATE TABLE mine (x); PRAGMA user_version = {version or 0}")
    if version is None:
        store.write_text("not a database")
    before = store.read_bytes()
    done = lesson("assistant", "Hello", "--memory", "other.db")
    assert done.returncode == 1 and "other.db" in done.stderr and store.read_bytes() == before
