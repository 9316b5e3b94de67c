import json
import sqlite3
from contextlib import closing

import pytest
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
        return Raw(body={"data": [{"index": n, "embedding": v} for n, v in enumerate(vectors)]})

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
    assert "We spoke of Tver." in server.told(2) and "long long" not in json.dumps(
        server.requests[2]
    )


def test_findings_are_saved_and_never_overwritten(server, wikipedia, lesson, folder):
    saves = [call("save_findings", title="../Tver", markdown=text) for text in ("one", "two")]
    server.play(call("web_search", query="Tver"), *saves)
    lesson("assistant", "Research Tver", "--notes", "notes")
    assert "Volga" in server.told(1)
    assert {file.name: file.read_text() for file in (folder / "notes").iterdir()} == {
        "tver-1.md": "# ../Tver\n\none\n",
        "tver-2.md": "# ../Tver\n\ntwo\n",
    }


def test_a_format_1_store_opens(server, lesson, folder):
    with closing(sqlite3.connect(folder / "old.db")) as db:
        db.executescript("""
            CREATE VIRTUAL TABLE memories USING fts5(text, kind UNINDEXED, model UNINDEXED,
                vector UNINDEXED, tokenize = 'porter unicode61');
            INSERT INTO memories VALUES ('Likes tea', 'fact', NULL, NULL);
            PRAGMA user_version = 1;""")
    lesson("assistant", "Tea?", "--memory", "old.db")
    assert server.told(0).endswith("- Likes tea")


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
